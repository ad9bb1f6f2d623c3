"""Make the plan: take the treatments' moves, best first, and never let a budget raise the peak."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx.passes.find.heads import ChunkedHead
from rmm_fx.passes.find.roundable import Roundable
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import offers
from rmm_fx.passes.plan.anchors import anchors, unchained
from rmm_fx.passes.plan.decisions import Copy, Move, Peak, Plan, Save, Treatment
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.plan.ledger import Ledger
from rmm_fx.passes.plan.queue import Queue, best_move
from rmm_fx.passes.plan.timeline import Timeline
from rmm_fx.sketches.live_rows import Payoff

# With no budget, this share of the time that sketching saves goes to further moves.
SPARE_TIME = 0.08
# What a noise limit saves is not known in advance. This is a share of the exact gradients' time.
SPARE_TIME_UNDER_A_LIMIT = 0.06
# A tensor is not worth a kernel below this share of the average one: by default, and for a budget.
_NEGLIGIBLE, _NEGLIGIBLE_FOR_BUDGET = 1 / 16, 1 / 256
# The peak is predicted after each round of moves, which frees this share of the saved bytes. So a
# deep model takes no more predictions than a shallow one.
_ROUND = 1 / 32
# A round may raise the peak if it and the next ones, this many in all, do not.
_ROUNDS_AHEAD = 4


@dataclass(frozen=True)
class Budget:
    saved_bytes: float
    # How many graphs like this one the rest of the model amounts to.
    other_graphs: float


def plan(
    baseline: Ledger,
    groups: Sequence[Group],
    searches: Mapping[Node, Payoff],
    heads: Sequence[ChunkedHead],
    roundable: Roundable,
    boundaries: list[Node],
    budget: Budget | None,
) -> Plan:
    """`baseline` is what backward uses under Inductor."""
    draft = Draft(unchained(baseline, boundaries), groups, searches, roundable)
    timeline, order = Timeline(draft.joint, heads), draft.joint.order
    asked = []
    for node in draft.joint.sorted(draft.ledger.saved - draft.ledger.free):
        if node in draft.ledger.saved and (move := best_move(offers.ASKED, draft, node)):
            draft.make(move)
            asked.append(move)

    draft.pinned = anchors(draft.ledger, boundaries)
    average = draft.bytes / max(len(draft.activations()), 1)
    tail = max((order[node] for node in boundaries), default=len(order))
    priced = _use_spare_time(Queue(offers.FOR_SPARE_TIME, draft, _NEGLIGIBLE * average, tail), tail)
    if budget is not None:
        queue = Queue(offers.FOR_BUDGET, draft, _NEGLIGIBLE_FOR_BUDGET * average, tail)
        queue = _meet(budget, queue, timeline)
        draft, priced = queue.draft, priced + queue.made
    untouched = timeline.peak(Draft(baseline, (), {}, Roundable()))
    return _finished(draft, asked, priced, timeline, untouched)


def _use_spare_time(queue: Queue, tail: int) -> list[Move]:
    draft = queue.draft
    spare = sum(
        SPARE_TIME_UNDER_A_LIMIT * group.exact_seconds
        if group.choice.limited
        else SPARE_TIME * group.seconds_saved(draft.gradient(group))
        for group in draft.groups
    )
    while spare > 0 and (move := queue.pop()):
        if move.seconds <= spare and draft.joint.order[move.activation] <= tail:
            queue.make(move)
            spare -= move.seconds
    return queue.made


def _meet(budget: Budget, queue: Queue, timeline: Timeline) -> Queue:
    """The drafts come in one order whatever the budget, which only says where to stop, and none has
    a higher predicted peak than the one before it.
    """

    def outcome(draft: Draft) -> tuple[float, int]:
        final, _ = _completed(draft)
        peak = timeline.peak(final)
        return peak.highest + budget.other_graphs * peak.saved, final.bytes

    lowest, saved = outcome(queue.draft)
    while saved > budget.saved_bytes:
        trial = queue.fork()
        if not (first := _make_a_round(trial)):
            break
        rounds = 1
        while (found := outcome(trial.draft))[0] > lowest and rounds < _ROUNDS_AHEAD:
            rounds = rounds + 1 if _make_a_round(trial) else _ROUNDS_AHEAD
        if found[0] <= lowest:
            queue, (lowest, saved) = trial, found
        else:
            queue.refuse(first)
    return queue


def _make_a_round(queue: Queue) -> list[Move]:
    start, enough = len(queue.made), (1 - _ROUND) * queue.draft.bytes
    while queue.draft.bytes > enough and (move := queue.pop()):
        queue.make(move)
    return queue.made[start:]


def _completed(draft: Draft) -> tuple[Draft, list[Move]]:
    """A copy with the last moves made, and those moves."""
    final, made = draft.tidied(), list[Move]()
    for offer in offers.LAST:
        if moves := list(offer(final)):
            for move in moves:
                final.make(move)
            final, made = final.tidied(), made + moves
    return final, made


def _finished(
    draft: Draft, asked: list[Move], priced: list[Move], timeline: Timeline, baseline: Peak
) -> Plan:
    draft, last = _completed(draft)
    joint, ledger = draft.joint, draft.ledger
    copied = (ledger.saved & joint.static) - ledger.free
    treatments: dict[Node, Treatment] = {node: Save() for node in ledger.saved} | draft.treatments
    treatments |= {node: Copy(stored_bytes=nodes.nbytes(node)) for node in copied}
    return Plan(
        {group: draft.gradient(group) for group in draft.groups},
        draft.searches,
        timeline.chunk_rows(draft),
        {node: treatments[node] for node in joint.sorted(treatments)},
        frozenset(ledger.saved - copied),
        frozenset(ledger.recomputed),
        frozenset(n for n in ledger.saved & draft.readers.keys() if draft.derived_from(n)),
        tuple(asked),
        tuple(priced),
        tuple(last),
        draft.bytes,
        timeline.peak(draft),
        baseline,
    )
