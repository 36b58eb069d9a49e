#!/usr/bin/python3
"""Measures stock perftest over uroce beside its peers. docs/performance.md has the method."""

import argparse
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tools
from tools import Load


@dataclass(frozen=True)
class Comparison:
    program: str
    load: Load
    peer: str  # A test of ucx_perftest, or iperf3.
    target: float | None = None
    memory: str = "auto"

    def title(self) -> str:
        return f"`{self.program}`, {tools.size_text(self.load.size)}" + (", copied" if self.memory == "copy" else "")

    def verdict(self, ratio: float) -> str:
        if self.target is None:
            return ""
        met = ratio <= self.target if self.load.is_latency else ratio >= self.target
        return f"{'at most' if self.load.is_latency else 'at least'} {self.target}: {'met' if met else 'MISSED'}"


@dataclass(frozen=True)
class Table:
    two_hosts: list[str] | None  # Options for scripts/two-hosts.
    comparisons: list[Comparison]


@dataclass(frozen=True)
class Sample:
    ours: float
    peer: float
    floor: float


PING = Load(8, 1_000_000, is_latency=True)
SMALL_STREAM = Load(8, 5_000_000, is_latency=False)
STREAM = Load(65536, 200_000, is_latency=False)
WIRE_PING = Load(8, 50_000, is_latency=True)
WIRE_STREAM = Load(65536, 21_000, is_latency=False)

# Each with how many times faster than TCP it should be.
MPI_TARGETS = {Load(8, 100_000, is_latency=True): 5.0, Load(2**20, 2000, is_latency=True): 1.5}

TABLES = {
    "One host": Table(None, [
        Comparison("ib_write_lat", PING, "ucp_put_lat", 2.5),
        Comparison("ib_send_lat", PING, "tag_lat", 1.5),
        Comparison("ib_write_bw", STREAM, "ucp_put_bw", 0.8),
        Comparison("ib_send_bw", STREAM, "tag_bw", 1.5),
        Comparison("ib_write_bw", SMALL_STREAM, "ucp_put_bw"),
        Comparison("ib_send_bw", SMALL_STREAM, "tag_bw"),
        Comparison("ib_send_lat", Load(8, 200_000, is_latency=True), "tag_lat", memory="copy"),
        Comparison("ib_send_bw", Load(65536, 50_000, is_latency=False), "tag_bw", memory="copy"),
    ]),
    "Two hosts, MTU 9000": Table(["--mtu", "9000"], [
        Comparison("ib_write_bw", WIRE_STREAM, "iperf3", 0.7),
        Comparison("ib_write_bw", WIRE_STREAM, "ucp_put_bw", 1.5),
        Comparison("ib_send_lat", WIRE_PING, "tag_lat", 1.3),
    ]),
    "Two hosts, MTU 1500": Table(["--mtu", "1500"], [
        Comparison("ib_write_bw", WIRE_STREAM, "iperf3"),
    ]),
    "Two hosts, MTU 9000, 1% of RoCE packets lost": Table(["--mtu", "9000", "--loss", "1"], [
        Comparison("ib_write_bw", Load(65536, 4000, is_latency=False), "iperf3"),
    ]),
}


def take_sample(build: Path, comparison: Comparison) -> Sample:
    """A virtual machine's CPUs move between near and far cores. Figures from before and after do not compare."""
    def distance() -> float:
        return tools.floor(build, Load(8, 50_000, is_latency=True))

    load = comparison.load
    for _ in range(4):
        distances = [distance()]
        ours = tools.perftest(build, comparison.program, load, comparison.memory)
        distances.append(distance())
        peer = tools.iperf3() if comparison.peer == "iperf3" else tools.ucx(comparison.peer, load)
        distances.append(distance())
        if max(distances) < 1.5 * min(distances):
            break
    return Sample(ours, peer, tools.floor(build, load))


def measure(build: Path, chosen: list[Comparison], rounds: int) -> list[list[str]]:
    samples: dict[Comparison, list[Sample]] = {comparison: [] for comparison in chosen}
    for _ in range(rounds):
        for comparison in chosen:
            samples[comparison].append(take_sample(build, comparison))
    rows = [["perftest over uroce", "Ours", "Against", "Theirs", "Shared-memory floor", "Ratio", "Target"]]
    for comparison, measured in samples.items():
        # All of a row's figures come from the round with the median ratio.
        middle = sorted(measured, key=lambda sample: sample.ours / sample.peer)[len(measured) // 2]
        ours, peer, floor = (tools.figure_text(value, comparison.load)
                             for value in (middle.ours, middle.peer, middle.floor))
        ratio = middle.ours / middle.peer
        rows.append([comparison.title(), ours, f"`{comparison.peer}`", peer, floor, f"{ratio:.2f}",
                     comparison.verdict(ratio)])
    return [row[:4] + row[5:] for row in rows] if tools.on_two_hosts() else rows


def measure_connections(build: Path, rounds: int) -> list[list[str]]:
    samples = [tools.connections(build) for _ in range(rounds)]
    ours, tcp = sorted(samples, key=lambda sample: sample[0] / sample[1])[rounds // 2]
    return [["Connect and disconnect, one host", "Ours", "TCP on loopback", "Ratio", "Target"],
            ["librdmacm, with a QP each", f"{ours:.0f}/s", f"{tcp:.0f}/s", f"{ours / tcp:.2f}",
             f"at least 2000/s: {'met' if ours >= 2000 else 'MISSED'}"]]


def measure_mpi(build: Path, rounds: int) -> list[list[str]]:
    rows = [["MPI ping-pong, one host", "Ours", "UCX over TCP", "UCX over shared memory", "TCP / ours", "Target"]]
    for load, target in MPI_TARGETS.items():
        samples = [[tools.mpi_pingpong(build, load, transports) for transports in ("rc_v,ud_v", "tcp", "sm")]
                   for _ in range(rounds)]
        middle = sorted(samples, key=lambda sample: sample[1] / sample[0])[rounds // 2]
        ratio = middle[1] / middle[0]
        rows.append([tools.size_text(load.size), *(tools.figure_text(value, load) for value in middle), f"{ratio:.2f}",
                     f"at least {target}: {'met' if ratio >= target else 'MISSED'}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100, 2), metavar="ODD")
    parser.add_argument("--table", default="", metavar="REGEX", help="choose tables by their heading")
    parser.add_argument("--row", default="", metavar="REGEX", help="choose rows by their first column")
    options = parser.parse_args()
    for heading, measure_table in ("Connections", measure_connections), ("MPI", measure_mpi):
        if re.search(options.table, heading) and not options.row and not tools.on_two_hosts():
            print(f"\n{heading}\n", flush=True)
            tools.print_table(measure_table(options.build, options.rounds))
    for heading, table in TABLES.items():
        chosen = [comparison for comparison in table.comparisons if re.search(options.row, comparison.title())]
        if not chosen or not re.search(options.table, heading):
            continue
        if table.two_hosts is None or tools.on_two_hosts():
            print(f"\n{heading}\n", flush=True)
            tools.print_table(measure(options.build, chosen, options.rounds))
            sys.stdout.flush()
        else:
            two_hosts = Path(__file__).parent.parent / "scripts/two-hosts"
            again = [sys.executable, "-B", *sys.argv, "--table", f"^{heading}$"]
            subprocess.run([str(two_hosts), *table.two_hosts, *again], check=True)


if __name__ == "__main__":
    try:
        main()
    except (tools.BenchError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
