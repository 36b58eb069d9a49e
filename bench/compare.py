#!/usr/bin/python3
"""Measures stock perftest over uroce beside UCX's shared memory and a bare floor. docs/performance.md has the method."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tools
from tools import Load

SMALL_LATENCY = Load(8, 1_000_000, is_latency=True)
SMALL_STREAM = Load(8, 5_000_000, is_latency=False)
LARGE_STREAM = Load(65536, 200_000, is_latency=False)


@dataclass(frozen=True)
class Comparison:
    program: str
    ucx_test: str
    load: Load
    target: float | None = None
    memory: str = "auto"

    def title(self) -> str:
        return f"`{self.program}`, {tools.size_text(self.load.size)}" + (", copied" if self.memory == "copy" else "")

    def verdict(self, ratio: float) -> str:
        if self.target is None:
            return ""
        met = ratio <= self.target if self.load.is_latency else ratio >= self.target
        return f"{'at most' if self.load.is_latency else 'at least'} {self.target}: {'met' if met else 'MISSED'}"


COMPARISONS = [
    Comparison("ib_write_lat", "ucp_put_lat", SMALL_LATENCY, 2.5),
    Comparison("ib_send_lat", "tag_lat", SMALL_LATENCY, 1.5),
    Comparison("ib_write_bw", "ucp_put_bw", LARGE_STREAM, 0.8),
    Comparison("ib_send_bw", "tag_bw", LARGE_STREAM, 1.5),
    Comparison("ib_write_bw", "ucp_put_bw", SMALL_STREAM),
    Comparison("ib_send_bw", "tag_bw", SMALL_STREAM),
    Comparison("ib_send_lat", "tag_lat", SMALL_LATENCY, memory="copy"),
    Comparison("ib_send_bw", "tag_bw", LARGE_STREAM, memory="copy"),
]


def measure(build: Path, chosen: list[Comparison], rounds: int) -> list[list[str]]:
    samples: dict[Comparison, list[tuple[float, float, float]]] = {comparison: [] for comparison in chosen}
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for comparison in chosen:
            load = comparison.load
            ours = tools.perftest(build, comparison.program, load, comparison.memory)
            samples[comparison].append((ours, tools.ucx(comparison.ucx_test, load), tools.floor(build, load)))
    rows = [["perftest over uroce", "Ours", "UCX test", "UCX", "Floor", "Ours / UCX", "Target"]]
    for comparison, measured in samples.items():
        ours_text, ucx, floor = (tools.figure_text(median(column), comparison.load) for column in zip(*measured))
        ratio = median(sample[0] / sample[1] for sample in measured)
        rows.append([comparison.title(), ours_text, f"`{comparison.ucx_test}`", ucx, floor, f"{ratio:.2f}",
                     comparison.verdict(ratio)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", metavar="REGEX", help="choose rows by their first column")
    options = parser.parse_args()
    chosen = [comparison for comparison in COMPARISONS if re.search(options.only, comparison.title())]
    if not chosen or options.rounds < 1:
        parser.error("there is nothing to measure")
    try:
        tools.print_table(measure(options.build, chosen, options.rounds))
    except tools.BenchError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
