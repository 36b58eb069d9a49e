"""What many QPs, regions, processes and threads cost, and how many instructions a call takes."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tools
from tables import Rows, at_least, at_most, median_by, size_text

Figures = dict[str, float]


def medians(rounds: int, measure: Callable[[], Figures]) -> Figures:
    samples = [measure() for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


def one_host(build: Path, rounds: int) -> Rows:
    rows = [["", "Usual", "Ten times that", "Target"]]
    pair: list[Figures] = []

    def measure(title: str, program: str, what: str, amounts: tuple[int, int],
                text: Callable[[int], str] = "{:,}".format) -> None:
        pair[:] = [medians(rounds, lambda: tools.named_figures(build, program, what, amount)) for amount in amounts]
        rows.append([f"**{title}**", *(f"**{text(amount)}**" for amount in amounts), ""])

    def show(title: str, name: str, form: str, limit: float | None = None, judged: int = 1) -> None:
        rows.append([title, *(form.format(figures[name]) for figures in pair),
                     "" if limit is None else at_most(limit, pair[judged][name])])

    measure("Connected QPs of depth 64, on one CQ", "scale", "qps", (1000, 10_000))
    show("Resident, each", "kib_each", "{:.1f} KiB", 16)
    show("Creating and connecting, each", "microseconds_each", "{:.0f} µs")
    show("More descriptors, in all", "descriptors", "{:.0f}", 0)
    show("More mappings, in all", "mappings", "{:.0f}")
    show("A busy QP's time, against its time alone", "message_ratio", "{:.2f}", 1.1)
    show("An empty poll's time, likewise", "poll_ratio", "{:.2f}", 1.1)
    measure("Regions, with 1,024 descriptors allowed", "scale", "regions", (10_000, 100_000))
    show("Registering, each", "microseconds_each", "{:.0f} µs")
    show("Resident, each", "kib_each", "{:.1f} KiB")
    show("More descriptors, in all", "descriptors", "{:.0f}", 0)
    show("More mappings, in all", "mappings", "{:.0f}")
    show("A WRITE from one of them, and its poll", "write_nanoseconds", "{:.0f} ns")
    measure("Registering and deregistering in a loop", "scale", "loop", (65536, 655_360), size_text)
    show("A round", "microseconds", "{:.1f} µs", 20, judged=0)
    measure("Registering untouched memory", "scale", "untouched", (2**33 // 10, 2**33), size_text)
    show("Time", "milliseconds", "{:.0f} ms", 100)
    show("Becomes resident", "kib_each", "{:.0f} KiB")
    measure("Processes, connected all to all", "crowd", "mesh", (6, 64))
    show("Starting and connecting all", "connect_milliseconds", "{:.0f} ms")
    show("Descriptors, each", "descriptors", "{:.0f}")
    show("SENDs a second, with two barriers a round", "messages_a_second", "{:,.0f}")
    return rows


def threads_and_rest(build: Path, rounds: int) -> Rows:
    threads = medians(rounds, lambda: tools.named_figures(build, "scale", "threads", 2))["ratio"]
    start = medians(rounds, lambda: tools.named_figures(build, "scale", "open", time.monotonic_ns()))["milliseconds"]
    rows = [["", "Ours", "Target"],
            ["Two threads on their own QPs and CQs, against one", f"{threads:.2f}", at_least(1.7, threads)],
            ["From `uroce run` to an open device", f"{start:.1f} ms", at_most(20, start)]]
    for transport in "auto", "wire":
        idle = tools.named_figures(build, "scale", "idle", 2, "--transport", transport)
        rows.append([f"Idle for 2 s after traffic, `--transport {transport}`",
                     f"{idle['wakes']:.0f} wake-ups, {idle['microseconds']:.0f} µs of CPU",
                     at_most(0, idle["wakes"] + idle["microseconds"])])
    return rows


def many_senders(build: Path, rounds: int) -> Rows:
    samples = [[tools.named_figures(build, "crowd", "incast", senders)["bytes_a_second"] for senders in (1, 16)]
               for _ in range(rounds)]
    one, sixteen = median_by(lambda sample: sample[1] / sample[0], samples)
    return [["Into one receiver", "One sender", "16 senders", "Ratio", "Target"],
            ["WRITEs of 64 KiB, in all", f"{one / 1e9:.2f} GB/s", f"{sixteen / 1e9:.2f} GB/s", f"{sixteen / one:.2f}",
             at_least(0.5, sixteen / one)]]


def instructions(build: Path, _rounds: int) -> Rows:
    """The counts do not vary, so one round is enough."""
    calls = 1000
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        tools.output_of([*tools.uroce_run(build), "valgrind", "-q", "--tool=callgrind", "--collect-atstart=no",
                         f"--callgrind-out-file={folder}/dump", str(build / "bench/instructions"), str(calls)])
        for dump in sorted(Path(folder).glob("dump.*"), key=lambda path: int(path.suffix[1:])):
            name, total = re.findall(r"(?m)^(?:desc: Trigger: Client Request|summary): (.*)", dump.read_text())
            counts[name] = int(total) / calls
    counting = counts.pop("nothing")
    return [["8 bytes, shared tier", "Instructions"],
            *([name, f"{count - counting:.0f}"] for name, count in counts.items())]
