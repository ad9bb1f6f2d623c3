"""Sizes and tables as text."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def merge_blocks(
    rows: Iterable[tuple[tuple[str, ...], int, tuple[str, ...]]],
) -> list[tuple[str, ...]]:
    """Each row is cells that start with a name, bytes, and more cells. Rows that differ only in the
    number of their block become one, as `layers.{0-2,5}.mlp`, and their bytes add up.
    """
    alike: dict[tuple[Any, ...], list[tuple[str, int]]] = defaultdict(list)
    for (name, *before), count, after in rows:
        start, number, end = [*re.split(r"(?<![^.])([0-9]+)(?![^.])", name, maxsplit=1), "", ""][:3]
        alike[start, end, tuple(before), after].append((number, count))
    merged = []
    for (start, end, before, after), entries in alike.items():
        numbers, total = [number for number, _ in entries], sum(count for _, count in entries)
        name = start + (numbers[0] if len(set(numbers)) == 1 else _ranges(numbers)) + end
        merged.append((name, *before, format_bytes(total) if total else "", *after))
    return merged


def _ranges(numbers: Iterable[str]) -> str:
    ordered = enumerate(sorted({int(number) for number in numbers if number}))
    runs = [[n for _, n in run] for _, run in itertools.groupby(ordered, lambda at: at[1] - at[0])]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"
