"""The types that a plan is made of."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from rmm_fx.operators.rounding import Packing
from rmm_fx.passes.choose import Gradient
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.plan.ledger import Recipe
from rmm_fx.report import Memory
from rmm_fx.sketches.estimator import Estimator
from rmm_fx.sketches.live_rows import Payoff


@dataclass(frozen=True)
class Treatment:
    """What becomes of an activation between forward and backward.

    The planner reads these fields alone. The subclass selects the rewrite.
    """

    # The forward nodes that backward runs again, and what else forward must save.
    recipe: Recipe = field(default_factory=Recipe)
    # The bytes of the new tensors that forward saves.
    stored_bytes: int = 0
    # The groups whose summaries are among those tensors, each with its estimator.
    summaries: Mapping[Group, Estimator] = field(default_factory=dict)
    # Whether the rewrite gives backward the activation back from those tensors.
    restores: bool = False
    # Whether it needs random numbers of its own.
    draws: bool = False


class Save(Treatment):
    """Forward saves it as it is."""


class Copy(Treatment):
    """Forward saves a copy of a parameter or buffer, which may change before backward."""


class Recompute(Treatment):
    """Backward computes it again: all of it, or only the rows that are drawn."""


class Summarise(Treatment):
    """Forward saves sketches in its place, and backward never sees it."""


@dataclass(frozen=True, kw_only=True)
class Round(Treatment):
    """Forward saves it in fewer bits. For a mask, that loses nothing."""

    packing: Packing


class Fidelity(enum.IntEnum):
    """What a move does to the gradients, best first."""

    EXACT = enum.auto()
    UNBIASED = enum.auto()
    CLOSE = enum.auto()


@dataclass(frozen=True)
class Move:
    """An offer to give an activation another treatment."""

    activation: Node
    treatment: Treatment
    bytes_freed: int
    seconds: float
    fidelity: Fidelity = Fidelity.EXACT

    @property
    def price(self) -> float:
        return self.seconds / self.bytes_freed


@dataclass(frozen=True)
class Peak:
    """The most bytes alive in each pass of one graph, above what was allocated before forward."""

    forward: Memory
    backward: Memory
    # What forward leaves for backward, and what backward leaves for the optimizer.
    saved: int
    gradients: int

    @property
    def highest(self) -> int:
        return max(self.forward.total, self.backward.total)


@dataclass(frozen=True)
class Plan:
    """All that is decided for a joint graph. It is final before the first edit."""

    gradients: Mapping[Group, Gradient]
    # The input-gradient matmuls that search for rows with no gradient, and leave them out.
    searches: Mapping[Node, Payoff]
    # The rows that each chunked head takes at a time.
    chunks: Mapping[Node, int]
    treatments: Mapping[Node, Treatment]
    # The nodes that backward reads as they are, and those that it runs again.
    saved: frozenset[Node]
    recomputed: frozenset[Node]
    # The saved nodes that only weight gradients read.
    saved_for_layers: frozenset[Node]
    # The moves that the policy asked for, and those made to use spare time or to meet a budget.
    asked: tuple[Move, ...]
    priced: tuple[Move, ...]
    # The moves that change the form of what is left.
    last: tuple[Move, ...]
    saved_bytes: int
    peak: Peak
    # If nothing were done but to chunk the heads.
    baseline_peak: Peak
