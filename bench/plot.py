"""Latency and bandwidth against message size, on one host."""

from collections.abc import Callable
from pathlib import Path

import tools
from tables import PAGE, size_text
from tools import Load, Manner

SIZES = [8, 64, 512, 4096, 32768, 262_144, 2**21]
PICTURE = PAGE.with_suffix(".svg")


def load_of(size: int, is_latency: bool) -> Load:
    """About a tenth of a second."""
    return Load(size, max(200, 2**29 // (size + 4096)), is_latency)


def curves(build: Path) -> dict[tuple[str, str], Callable[[Load], float]]:
    """By label and line style."""
    def ours(verb: str, manner: Manner = Manner.PLAIN) -> Callable[[Load], float]:
        return lambda load: tools.perftest(build, f"ib_{verb}_{'lat' if load.is_latency else 'bw'}", load, manner)

    def ucx(test: str) -> Callable[[Load], float]:
        return lambda load: tools.ucx(f"{test}_{'lat' if load.is_latency else 'bw'}", load)

    return {("uroce WRITE", "C0o-"): ours("write"), ("uroce SEND", "C1o-"): ours("send"),
            ("uroce SEND, copied tier", "C3o-"): ours("send", Manner.COPIED), ("UCX put", "C0x--"): ucx("ucp_put"),
            ("UCX tag", "C1x--"): ucx("tag"), ("bare shared memory", "k:"): lambda load: tools.floor(build, load)}


def draw(build: Path) -> None:
    from matplotlib import figure, rcParams  # type: ignore[import]  # Slow to load, and it has no stubs.

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "uroce"})
    picture = figure.Figure(figsize=(11, 4.2), layout="constrained")
    for axes, is_latency in zip(picture.subplots(1, 2), (True, False)):
        unit = 1 if is_latency else 2**20 / 1e9
        for (label, style), measure in curves(build).items():
            values = [measure(load_of(size, is_latency)) for size in SIZES]
            axes.loglog(SIZES, [value * unit for value in values], style, label=label, markersize=4)
        axes.set_ylabel("Half a round trip, µs" if is_latency else "Bandwidth, GB/s")
        axes.set_xticks(SIZES, map(size_text, SIZES))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    picture.axes[0].legend()
    picture.savefig(PICTURE, metadata={"Date": None, "Creator": None})
