"""What the user asks of one layer."""

from __future__ import annotations

from dataclasses import dataclass

from rmm_fx.sketches.table import AUTO

# The ratio of a sketch that is named without one.
NAMED_RATIO = 4


@dataclass(frozen=True)
class Settings:
    """The keys of a rule. This is only a request: `passes.choose` turns it into a decision."""

    sketch: str = AUTO
    # One of these two is None.
    ratio: float | None = None
    max_noise: float | None = 0.05
    min_rows: int = 64
    center: bool = True
    rank: int = 0
    bits: int | None = None
