#!/usr/bin/python3
"""Measures uroce, and writes the tables and the plot of docs/performance.md, which has the method."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import compare
import plot
import scale
import tables
import tools


@dataclass(frozen=True)
class Table:
    heading: str
    content: list[compare.Comparison] | Callable[[Path, int], tables.Rows]
    two_hosts: str | None = None  # Options for scripts/two-hosts.

    def measurement(self, row: str) -> Callable[[Path, int], tables.Rows] | None:
        if not isinstance(self.content, list):
            return None if row else self.content
        chosen = [comparison for comparison in self.content if re.search(row, comparison.title())]
        return partial(compare.side_by_side, comparisons=chosen) if chosen else None


TABLES = [
    Table("One host", compare.ONE_HOST),
    Table("The copied tier", compare.COPIED),
    Table("Unflattering cases", compare.UNFLATTERING),
    Table("MPI", compare.mpi),
    Table("Connections", compare.connections),
    Table("Two hosts, MTU 9000", compare.WIRE, "--mtu 9000"),
    Table("Two hosts, MTU 1500", compare.WIRE_STREAMS, "--mtu 1500"),
    Table("Two hosts, 1% of RoCE packets lost", compare.LOSSY_WIRE, "--mtu 9000 --loss 1"),
    Table("Many senders", scale.many_senders, "--mtu 9000"),
    Table("Against rxe", compare.against_rxe),
    Table("Scale", scale.one_host),
    Table("Threads, starting and idling", scale.threads_and_rest),
    Table("Instructions", scale.instructions),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100, 2), metavar="ODD")
    parser.add_argument("--table", default="", metavar="REGEX", help="choose tables by their heading, or Plot")
    parser.add_argument("--row", default="", metavar="REGEX",
                        help="choose rows of the perftest tables by their first column, and only print them")
    options = parser.parse_args()
    for table in TABLES:
        measure = table.measurement(options.row)
        if measure is None or not re.search(options.table, table.heading):
            continue
        if table.two_hosts is not None and not tools.on_two_hosts():
            again = [sys.executable, "-B", *sys.argv, "--table", f"^{table.heading}$"]
            subprocess.run([str(tools.ROOT / "scripts/two-hosts"), *table.two_hosts.split(), *again], check=True)
            continue
        rows = measure(options.build, options.rounds)
        print(f"\n{table.heading}\n\n{tables.markdown(rows)}", end="", flush=True)
        if not options.row:
            tables.write_to_page(table.heading, rows)
    if re.search(options.table, "Plot") and not options.row:
        plot.draw(options.build)
        print(f"\nThe plot is in {plot.PICTURE}")


if __name__ == "__main__":
    try:
        main()
    except (tools.BenchError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
