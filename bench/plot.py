"""Latency and bandwidth against message size, on one host."""

from collections.abc import Callable

import tools
from tables import PAGE, size_text
from tools import Load, Subject

SIZES = [8, 64, 512, 4096, 32768, 262_144, 2**21]
PICTURE = PAGE.with_suffix(".svg")


def load_of(size: int, is_latency: bool) -> Load:
    """A tenth of a second, or less."""
    return Load(size, max(200, 2**28 // (size + 4096)), is_latency)


def curves(subjects: list[Subject]) -> dict[tuple[str, str], Callable[[Load], float]]:
    """By label and line style."""
    def ours(subject: Subject, verb: str) -> Callable[[Load], float]:
        return lambda load: tools.perftest(subject, f"ib_{verb}_{'lat' if load.is_latency else 'bw'}", load)

    lines = {(f"{verb.upper()}, {subject.label.lower()}", colour + (".:" if subject.is_mapped else "o-")):
             ours(subject, verb) for subject in subjects for verb, colour in (("write", "C0"), ("send", "C1"))}
    lines["UCX tag, shared memory", "C2x--"] = lambda load: tools.ucx("tag_lat" if load.is_latency else "tag_bw", load)
    lines["process_vm_writev", "k--"] = lambda load: tools.floor(subjects[0].programs, "process_vm_writev", load)
    return lines


def draw(subjects: list[Subject]) -> None:
    from matplotlib import figure, rcParams  # type: ignore[import]  # Slow to load, and it has no stubs.

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "uroce"})
    picture = figure.Figure(figsize=(11, 4.2), layout="constrained")
    for axes, is_latency in zip(picture.subplots(1, 2), (True, False)):
        unit = 1 if is_latency else 2**20 / 1e9
        for (label, style), measure in curves(subjects).items():
            values = [measure(load_of(size, is_latency)) for size in SIZES]
            axes.loglog(SIZES, [value * unit for value in values], style, label=label, markersize=4)
        axes.set_ylabel("Half a round trip, µs" if is_latency else "Bandwidth, GB/s")
        axes.set_xticks(SIZES, map(size_text, SIZES))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    picture.axes[0].legend()
    picture.savefig(PICTURE, metadata={"Date": None, "Creator": None})
