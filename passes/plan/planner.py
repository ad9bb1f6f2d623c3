"""Make the plan: take the treatments' moves, best first, and never let the peak rise."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch.fx import Node

from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import offers
from rmm_fx.passes.plan.anchors import anchors, unchained
from rmm_fx.passes.plan.decisions import Copy, Move, Plan, Save, Treatment
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.plan.ledger import Ledger
from rmm_fx.passes.plan.offers import Offer
from rmm_fx.passes.plan.timeline import Timeline

# With no budget, this share of the time that sketching saves goes to further moves.
SPARE_TIME = 0.08
# A tensor is not worth a kernel below this share of the average one: by default, and for a budget.
_NEGLIGIBLE, _NEGLIGIBLE_FOR_BUDGET = 1 / 16, 1 / 256
# What follows the last block is read first in backward, so dropping it hardly lowers the peak.
_TAIL_PENALTY = 100


def plan(
    baseline: Ledger, groups: Sequence[Group], boundaries: list[Node], most_bytes: float | None
) -> Plan:
    """`baseline` is what backward uses under Inductor. `most_bytes` is the budget, if there is one.

    The moves come in one order whatever the budget, which only says where to stop. So a lower
    budget never has a higher predicted peak.
    """
    draft = Draft(unchained(baseline, boundaries), groups)
    order = draft.joint.order
    asked = []
    for activation in draft.joint.sorted(draft.ledger.saved - draft.ledger.free):
        if activation in draft.ledger.saved and (move := _best(offers.ASKED, draft, activation)):
            draft.make(move)
            asked.append(move)

    draft.pinned = anchors(draft.ledger, boundaries)
    average = draft.bytes / max(len(_candidates(draft)), 1)
    tail = max((order[node] for node in boundaries), default=len(order))
    timeline, priced = Timeline(draft), []

    spare = SPARE_TIME * sum(group.seconds_saved(draft.gradient(group)) for group in groups)
    for move in _by_price(
        offers.FOR_SPARE_TIME, draft, _NEGLIGIBLE * average, tail, lambda: spare > 0
    ):
        if move.seconds <= spare and order[move.activation] <= tail:
            draft.make(move)
            priced.append(move)
            spare -= move.seconds

    def over_budget() -> bool:
        return most_bytes is not None and draft.bytes > most_bytes

    smallest = _NEGLIGIBLE_FOR_BUDGET * average
    for move in _by_price(offers.FOR_BUDGET, draft, smallest, tail, over_budget):
        draft.make(move)
        priced.append(move)
    return _finished(draft, asked, priced, timeline)


def _best(table: Iterable[Offer], draft: Draft, activation: Node) -> Move | None:
    moves = [move for offer in table for move in offer(draft, activation)]
    return min(moves, key=lambda move: (move.fidelity, move.price), default=None)


def _candidates(draft: Draft) -> set[Node]:
    return (draft.ledger.saved | draft.treatments.keys()) - draft.joint.static


def _by_price(
    table: Sequence[Offer], draft: Draft, smallest: float, tail: int, wanted: Callable[[], bool]
) -> Iterator[Move]:
    """Each activation's best move, cheapest first, priced again as the caller makes others."""
    order = draft.joint.order
    # Equal prices go to the earliest block, whose tensors stay in memory the longest.
    queue = [(0.0, order[node], node) for node in draft.joint.sorted(_candidates(draft))]
    while queue and wanted():
        quoted, position, node = heapq.heappop(queue)
        if node in draft.pinned or draft.bytes_of(node) < max(smallest, 1):
            continue
        if (move := _best(table, draft, node)) is None:
            continue
        price = move.price * (_TAIL_PENALTY if position > tail else 1)
        if price > quoted:
            heapq.heappush(queue, (price, position, node))
            continue
        yield move
        for extra in (move.treatment.recipe.extra & draft.ledger.saved) - draft.joint.static:
            heapq.heappush(queue, (0.0, order[extra], extra))


def _finished(draft: Draft, asked: list[Move], priced: list[Move], timeline: Timeline) -> Plan:
    joint, ledger = draft.joint, draft.final_ledger()
    copied = (ledger.saved & joint.static) - ledger.free
    treatments: dict[Node, Treatment] = {node: Save() for node in ledger.saved} | draft.treatments
    treatments |= {node: Copy(stored_bytes=nodes.nbytes(node)) for node in copied}
    return Plan(
        {group: draft.gradient(group) for group in draft.groups},
        {node: treatments[node] for node in joint.sorted(treatments)},
        frozenset(ledger.saved - copied),
        frozenset(ledger.recomputed),
        frozenset(n for n in ledger.saved & draft.readers.keys() if draft.derived_from(n)),
        tuple(asked),
        tuple(priced),
        draft.bytes - draft.ledger.bytes + ledger.bytes,
        timeline.peak(),
    )
