"""Keep each recomputation inside one block, by saving the tensors between blocks."""

from __future__ import annotations

from torch.fx import Node

from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import cost
from rmm_fx.passes.plan.ledger import Ledger


def anchors(ledger: Ledger, boundaries: list[Node]) -> set[Node]:
    """What must never be recomputed: each boundary, and what backward now computes it from."""
    pinned: set[Node] = set()
    stops = Ledger(ledger.joint, set(ledger.saved), set(), ledger.free)
    for boundary in map(nodes.storage, boundaries):
        sources = _free_sources(stops, boundary)
        if sources and (boundary in ledger.recomputed or _no_larger(sources, boundary)):
            pinned |= sources
        else:
            pinned.add(boundary)
            stops.saved.add(boundary)
    return pinned


def unchained(ledger: Ledger, boundaries: list[Node]) -> Ledger:
    """Inductor may recompute the residual stream from the first block on, by adding up each block's
    output. Saving the boundaries in place of those terms takes no more bytes, and ends the chain.
    """
    stops = Ledger(ledger.joint, set(ledger.saved), set(), ledger.free)
    for boundary in map(nodes.storage, boundaries):
        if not _no_larger(_free_sources(stops, boundary), boundary):
            stops.saved.add(boundary)
    shorter = ledger.using(stops.saved)
    return shorter if shorter.bytes <= ledger.bytes else ledger


def _free_sources(stops: Ledger, boundary: Node) -> frozenset[Node]:
    """The saved tensors that pointwise work turns into `boundary`, if there are such."""
    recipe = None if stops.holds(boundary) else stops.recipe(boundary, cost.is_light)
    return recipe.reads if recipe and recipe.extra <= stops.joint.static else frozenset()


def _no_larger(sources: frozenset[Node], boundary: Node) -> bool:
    # The half allows for a norm's statistics and a dropout mask.
    return 0 < sum(map(nodes.nbytes, sources)) < 1.5 * nodes.nbytes(boundary)
