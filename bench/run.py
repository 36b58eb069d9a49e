#!/usr/bin/python3
"""Measures uroce, and writes the tables and the plot of docs/performance.md, which has the method."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import compare
import plot
import scale
import tables
import tools
from tables import Rows
from tools import Subject

PLOT = "Plot"
TWO_USERS = "Between two users"


@dataclass(frozen=True)
class Table:
    heading: str
    measure: Callable[..., Rows]  # Takes the chosen items, if the table has any, then the subjects and the rounds.
    items: Sequence[Any] = ()  # Each has a title.
    rounds: int = 3
    has_mapped: bool = True
    two_hosts: str = ""  # Options for scripts/two-hosts.

    def measurement(self, row: str) -> Callable[[list[Subject], int], Rows] | None:
        if not self.items:
            return self.measure if re.search(row, self.heading) else None
        chosen = [item for item in self.items if re.search(row, item.title.replace("`", ""))]
        return partial(self.measure, chosen) if chosen else None


def machine(_subjects: list[Subject], _rounds: int) -> Rows:
    def version(package: str) -> str:
        return re.split("[-+~]", tools.output_of(["dpkg-query", "-W", "-f", "${Version}", package]))[0]

    models = re.findall(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return [["CPU", "Linux", "perftest", "UCX", "Open MPI"],
            [f"{os.cpu_count()} × {models[0] if models else platform.machine()}", platform.release().split("-")[0],
             *map(version, ("perftest", "ucx-utils", "openmpi-bin"))]]


def on_wire(heading: str, comparisons: list[compare.Comparison], options: str) -> Table:
    return Table(heading, compare.side_by_side, comparisons, has_mapped=False, two_hosts=options)


TABLES = [
    Table("Small messages", compare.side_by_side, compare.SMALL, rounds=5),
    Table("Large messages", compare.side_by_side, compare.LARGE),
    Table("Sleeping on events", compare.side_by_side, compare.EVENTS),
    Table("MPI", compare.side_by_side, compare.MPI),
    Table("Other cases", compare.side_by_side, compare.OTHERS),
    Table("SRD", compare.side_by_side, compare.SRD, rounds=5, has_mapped=False),
    Table("Through rings", compare.rings, has_mapped=False),
    Table("Rings against calls", compare.side_by_side, compare.RING_STREAMS, has_mapped=False),
    Table("Looking for races", compare.side_by_side, compare.CHECKS, rounds=5, has_mapped=False),
    Table("Scale", scale.growth_table, scale.GROWTHS, rounds=1),
    Table("Threads, starting and idling", scale.threads_and_rest, has_mapped=False),
    Table("Instructions", scale.instructions, has_mapped=False),
    on_wire("MTU 9000", compare.WIRE_9000, "--mtu 9000"),
    on_wire("MTU 1500", compare.WIRE_1500, "--mtu 1500"),
    Table("Slow rounds", compare.slow_rounds, has_mapped=False, two_hosts="--mtu 9000"),
    on_wire("1% of RoCE packets lost", compare.LOSSY_WIRE, "--mtu 9000 --loss 1"),
    Table(TWO_USERS, compare.side_by_side, compare.TWO_USERS, has_mapped=False),
    Table("Against rxe", compare.against_rxe, has_mapped=False),
    Table("Machine", machine),
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--list", action="store_true", help="print the headings and the rows")
    parser.add_argument("--table", default="", metavar="REGEX", help=f"choose tables by their heading, or {PLOT}")
    parser.add_argument("--row", default="", metavar="REGEX",
                        help="choose rows, take one round and change no file; those between hosts need --table too")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="COUNT")
    parser.add_argument("--no-mapped", action="store_true", help="leave out mapped memory, and change no file")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="also measure DIR/bin/uroce, and print it beside")
    parser.add_argument("--inside", help=argparse.SUPPRESS)  # The heading for which this namespace was made.
    return parser.parse_args()


def subjects_of(options: argparse.Namespace, has_mapped: bool) -> list[Subject]:
    builds = [build.resolve() for build in (options.build, options.baseline) if build is not None]
    memories = (False, True) if has_mapped and not options.no_mapped else (False,)
    return [Subject(build, builds[0] / "bench", is_mapped, is_baseline=index > 0)
            for index, build in enumerate(builds) for is_mapped in memories]


def run_table(table: Table, options: argparse.Namespace) -> None:
    began = time.monotonic()
    measure = table.measurement(options.row)
    assert measure is not None
    rows = measure(subjects_of(options, table.has_mapped), options.rounds or (1 if options.row else table.rounds))
    print(f"\n{table.heading} ({time.monotonic() - began:.0f} s)\n\n{tables.markdown(rows)}", end="", flush=True)
    if not options.row and not options.no_mapped:
        tables.write_to_page(table.heading, rows)


def run_in_namespace(heading: str, two_hosts: str = "") -> None:
    """perftest, UCX and mpirun listen on every interface, so even one host is a network namespace."""
    network = [str(tools.ROOT / "scripts/two-hosts"), *(two_hosts.split() or ["env", "-u", "HOST_B"])]
    if heading == TWO_USERS:  # A user namespace has only one user.
        network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    again = [sys.executable, "-B", *sys.argv, "--inside", heading]
    if subprocess.run([*network, *again], check=False).returncode != 0:
        raise tools.BenchError(f"stopped at {heading!r}")


def run_chosen(options: argparse.Namespace) -> None:
    chosen = [table for table in TABLES if re.search(options.table, table.heading) and table.measurement(options.row)
              and not (options.row and not options.table and table.two_hosts)]
    with_plot = re.search(options.table, PLOT) and not options.row and not options.no_mapped
    if not chosen and not with_plot:
        raise tools.BenchError("nothing matches; see --list")
    for table in chosen:
        if table.measure is compare.against_rxe:  # The guest has a network of its own.
            run_table(table, options)
        elif table.heading == TWO_USERS and not tools.can_change_user():
            print(f"\n{TWO_USERS}: left out, since only the real root can act as other users")
        else:
            run_in_namespace(table.heading, table.two_hosts)
    if with_plot:
        run_in_namespace(PLOT)


def main() -> None:
    options = parse_options()
    if options.list:
        for table in TABLES:
            print(table.heading, *(item.title.replace("`", "") for item in table.items), sep="\n    ")
    elif options.inside == PLOT:
        plot.draw([subject for subject in subjects_of(options, has_mapped=True) if not subject.is_baseline])
        print(f"\nThe plot is in {plot.PICTURE}")
    elif options.inside:
        run_table(next(table for table in TABLES if table.heading == options.inside), options)
    else:
        run_chosen(options)


if __name__ == "__main__":
    try:
        main()
    except tools.BenchError as error:
        sys.exit(f"bench: {error}")
