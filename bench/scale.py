"""What many QPs, regions, processes and threads cost, and how many instructions a call takes."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tools
from tables import Rows, size_text
from tools import Subject

Figures = dict[str, float]


@dataclass(frozen=True)
class Growth:
    title: str
    command: tuple[str, str]
    amounts: tuple[int, int]
    lines: list[tuple[str, str, str]]  # A title, the figure's name, and its format.
    amount_text: Callable[[int], str] = "{:,}".format


FOOTPRINT = [("Resident, each", "kib_each", "{:.1f} KiB"), ("More descriptors, in all", "descriptors", "{:.0f}"),
             ("More mappings, in all", "mappings", "{:.0f}")]
GROWTHS = [
    Growth("Connected QPs of depth 64, on one CQ", ("scale", "qps"), (1000, 10_000), [
        ("Creating and connecting, each", "microseconds_each", "{:.0f} µs"),
        *FOOTPRINT,
        ("A busy QP's time, against its time alone", "message_ratio", "{:.2f}"),
        ("An empty poll's time, likewise", "poll_ratio", "{:.2f}")]),
    Growth("Regions, with 1,024 descriptors allowed", ("scale", "regions"), (10_000, 100_000), [
        ("Registering, each", "microseconds_each", "{:.1f} µs"),
        *FOOTPRINT,
        ("A WRITE from one of them, and its poll", "write_nanoseconds", "{:.0f} ns")]),
    Growth("Registering and deregistering in a loop", ("scale", "loop"), (65536, 655_360), [
        ("A round", "microseconds", "{:.1f} µs")], size_text),
    Growth("Registering untouched memory", ("scale", "untouched"), (2**33 // 10, 2**33), [
        ("Time", "milliseconds", "{:.1f} ms"),
        ("Becomes resident", "kib_each", "{:.0f} KiB")], size_text),
    Growth("Processes, connected all to all", ("crowd", "mesh"), (6, 64), [
        ("Starting and connecting all", "connect_milliseconds", "{:.0f} ms"),
        ("Descriptors, each", "descriptors", "{:.0f}"),
        ("SENDs a second, with two barriers a round", "messages_a_second", "{:,.0f}")]),
]


def medians(rounds: int, command: Callable[[], list[str]]) -> Figures:
    samples = [tools.named_figures(command()) for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


def growth_table(growths: list[Growth], subjects: list[Subject], rounds: int) -> Rows:
    rows = [["", *(f"{subject.label}{suffix}" for subject in subjects for suffix in ("", ", ten times"))]]
    for growth in growths:
        cases = [(subject, amount) for subject in subjects for amount in growth.amounts]
        columns = [medians(rounds, lambda: tools.own_program(subject, *growth.command, amount))
                   for subject, amount in cases]
        rows.append([f"**{growth.title}**", *(f"**{growth.amount_text(amount)}**" for _, amount in cases)])
        rows += [[title, *(form.format(column[name]) for column in columns)] for title, name, form in growth.lines]
    return rows


def threads_and_rest(subjects: list[Subject], rounds: int) -> Rows:
    def threads(subject: Subject) -> str:
        return f"{medians(rounds, lambda: tools.own_program(subject, 'scale', 'threads', 2))['ratio']:.2f}"

    def start(subject: Subject) -> str:
        command = [*subject.run(), str(subject.programs / "scale"), "open"]
        return f"{medians(rounds, lambda: [*command, str(time.monotonic_ns())])['milliseconds']:.1f} ms"

    def idle(subject: Subject, transport: str) -> str:
        command = tools.own_program(subject, "scale", "idle", 2, options=("--transport", transport))
        figures = tools.named_figures(command)
        return f"{figures['wakes']:.0f} wake-ups, {figures['microseconds']:.0f} µs of CPU"

    return [["", *(subject.label for subject in subjects)],
            ["Two threads on their own QPs and CQs, against one", *map(threads, subjects)],
            ["From `uroce run` to an open device", *map(start, subjects)],
            *([f"Idle for 2 s after traffic, `--transport {transport}`",
               *(idle(subject, transport) for subject in subjects)] for transport in ("auto", "wire"))]


def count_instructions(subject: Subject) -> Figures:
    calls = 1000
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        tools.output_of([*subject.run(), "valgrind", "-q", "--tool=callgrind", "--collect-atstart=no",
                         f"--callgrind-out-file={folder}/dump", str(subject.programs / "instructions"), str(calls)])
        for dump in sorted(Path(folder).glob("dump.*"), key=lambda path: int(path.suffix[1:])):
            name, total = re.findall(r"(?m)^(?:desc: Trigger: Client Request|summary): (.*)", dump.read_text())
            counts[name] = int(total) / calls
    counting = counts.pop("nothing")
    return {name: count - counting for name, count in counts.items()}


def instructions(subjects: list[Subject], _rounds: int) -> Rows:
    """The counts do not vary, so one round is enough."""
    columns = [count_instructions(subject) for subject in subjects]
    return [["8 bytes, within one process", *(subject.label for subject in subjects)],
            *([name, *(f"{column[name]:.0f}" for column in columns)] for name in columns[0])]
