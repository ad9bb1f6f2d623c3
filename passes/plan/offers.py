"""The treatments' offers. A new treatment adds its own here, and edits nothing else in `plan`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.fx import Node

from rmm_fx.passes.plan import recompute, rounding, summarise
from rmm_fx.passes.plan.decisions import Move
from rmm_fx.passes.plan.draft import Draft

Offer = Callable[[Draft, Node], Iterable[Move]]

# What the policy asks for. The best of these is made for each activation, whatever its price.
ASKED: tuple[Offer, ...] = (recompute.for_layers, summarise.for_layers)
# Made, cheapest first, with a share of the time that sketching saves.
FOR_SPARE_TIME: tuple[Offer, ...] = (recompute.by_light_steps,)
# Made, cheapest first, until the budget is met.
FOR_BUDGET: tuple[Offer, ...] = (*FOR_SPARE_TIME, recompute.by_any_steps)
# All of these are made, on whatever the others leave saved. Each sees the whole draft.
LAST: tuple[Callable[[Draft], Iterable[Move]], ...] = (rounding.floats, rounding.masks)
