"""What the user asks of one layer."""

from __future__ import annotations

from dataclasses import dataclass

from rmm_fx.sketches.table import AUTO


@dataclass(frozen=True)
class Settings:
    """The keys of a rule. This is only a request: `passes.choose` turns it into a decision."""

    sketch: str = AUTO
    ratio: float = 4
    min_rows: int = 64
    center: bool = True
    rank: int = 0
