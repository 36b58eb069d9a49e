#!/usr/bin/python3
"""Shows the device, then runs stock perftest pairs over it."""

import sys
from pathlib import Path

import tables
import tools
from tools import Load

LATENCY = Load(8, 100_000, is_latency=True)
BANDWIDTH = Load(65536, 20_000, is_latency=False)


def main(build: Path) -> None:
    print("$ uroce run -- ibv_devinfo")
    print(tools.output_of([str(build / "bin/uroce"), "run", "--", "ibv_devinfo"]), flush=True)
    rows = [["Stock perftest, two processes", "Latency, 8 B", "Bandwidth, 64 KiB"]]
    for verb in ("write", "send", "read"):
        figures = [tables.figure_text(tools.perftest(build, f"ib_{verb}_{kind}", load), load)
                   for kind, load in (("lat", LATENCY), ("bw", BANDWIDTH))]
        rows.append([f"ib_{verb}_lat, ib_{verb}_bw", *figures])
    print(tables.markdown(rows), end="")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except tools.BenchError as error:
        sys.exit(f"demo: {error}")
