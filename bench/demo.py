#!/usr/bin/python3
"""Shows the device, then runs stock perftest over it as a threaded program."""

import sys
from pathlib import Path

import tables
import tools
from tools import Load, Subject

LATENCY = Load(8, 50_000, is_latency=True)
BANDWIDTH = Load(65536, 21_000, is_latency=False)


def main(build: Path) -> None:
    print("$ uroce run -- ibv_devinfo")
    print(tools.output_of([str(build / "bin/uroce"), "run", "--", "ibv_devinfo"]), flush=True)
    subjects = [Subject(build, build / "bench", is_mapped) for is_mapped in (False, True)]
    rows = [["Stock perftest, with a second thread", "By default", "Mapped (--memory share)"]]
    for kind, load in ("lat", LATENCY), ("bw", BANDWIDTH):
        for program in (f"ib_{verb}_{kind}" for verb in ("send", "write", "read")):
            rows.append([f"{program}, {tables.size_text(load.size)}",
                         *(tables.figure_text(tools.perftest(subject, program, load), load) for subject in subjects)])
    print(tables.markdown(rows), end="")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]).resolve())
    except tools.BenchError as error:
        sys.exit(f"demo: {error}")
