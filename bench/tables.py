"""Figures as text, and tables of them in Markdown."""

import re
from collections.abc import Callable
from typing import TypeVar

from tools import ROOT, BenchError, Load

PAGE = ROOT / "docs/performance.md"

Rows = list[list[str]]  # The first is the heading.
Sample = TypeVar("Sample")


def size_text(size: int) -> str:
    for unit, name in (2**30, "GiB"), (2**20, "MiB"), (1024, "KiB"):
        if size >= unit:
            return f"{size / unit:.3g} {name}"
    return f"{size} B"


def three_digits(value: float) -> str:
    return f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:.0f}"


def figure_text(value: float, load: Load) -> str:
    if load.is_latency:
        return f"{three_digits(value)} µs"
    if load.size < 1024:
        return f"{three_digits(value * 2**20 / load.size / 1e6)} M/s"
    return f"{three_digits(value * 2**20 / 1e9)} GB/s"


def median_by(key: Callable[[Sample], float], samples: list[Sample]) -> Sample:
    """So that all of a row's figures come from one round."""
    return sorted(samples, key=key)[len(samples) // 2]


def markdown(rows: Rows) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    return "".join("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |\n"
                   for row in [rows[0], ["-" * width for width in widths], *rows[1:]])


def write_to_page(heading: str, rows: Rows) -> None:
    """Replaces the first table after the heading. The page describes one build, so a baseline's columns stay out."""
    rows = [[cell for cell, title in zip(row, rows[0]) if not title.startswith("Baseline")] for row in rows]
    page = PAGE.read_text(encoding="utf-8")
    found = re.search(rf"^#+ {re.escape(heading)}\n(?:[^|#\n].*\n|\n)*((?:\|.*\n)+)", page, re.MULTILINE)
    if found is None:
        raise BenchError(f"{PAGE} has no table under the heading {heading!r}")
    PAGE.write_text(page[:found.start(1)] + markdown(rows) + page[found.end(1):], encoding="utf-8")
