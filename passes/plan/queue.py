"""The priced queue: each activation's best move, cheapest first."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterable, Sequence

from torch.fx import Node

from rmm_fx.passes.plan.decisions import Move
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.offers import Offer

# What follows the last block is read first in backward, so dropping it hardly lowers the peak.
_TAIL_PENALTY = 100


def best_move(table: Iterable[Offer], draft: Draft, activation: Node) -> Move | None:
    moves = [move for offer in table for move in offer(draft, activation)]
    return min(moves, key=lambda move: (move.fidelity, move.price), default=None)


class Queue:
    """Moves are priced again as others are made, since those change what a recipe can read."""

    def __init__(self, table: Sequence[Offer], draft: Draft, smallest: float, tail: int) -> None:
        """It skips tensors of under `smallest` bytes. `tail` is where the last block ends."""
        self.draft, self.made = draft, list[Move]()
        self._table, self._smallest, self._tail = table, max(smallest, 1), tail
        self._refused: frozenset[Node] = frozenset()
        # Equal prices go to the earliest block, whose tensors stay in memory the longest.
        self._heap = sorted(map(self._unpriced, draft.activations()))

    def pop(self) -> Move | None:
        draft = self.draft
        while self._heap:
            quoted, position, node = heapq.heappop(self._heap)
            if node in draft.pinned or node in self._refused:
                continue
            if draft.bytes_of(node) < self._smallest:
                continue
            if (move := best_move(self._table, draft, node)) is None:
                continue
            price = move.price * (_TAIL_PENALTY if position > self._tail else 1)
            if price <= quoted:
                return move
            heapq.heappush(self._heap, (price, position, node))
        return None

    def make(self, move: Move) -> None:
        self.draft.make(move)
        self.made.append(move)
        for extra in move.treatment.recipe.extra - self.draft.joint.static:
            heapq.heappush(self._heap, self._unpriced(extra))

    def refuse(self, moves: Iterable[Move]) -> None:
        """These moves' activations get no more offers."""
        self._refused |= {move.activation for move in moves}

    def fork(self) -> Queue:
        """A queue with a draft of its own, to try moves on."""
        other = copy.copy(self)
        other.draft, other.made, other._heap = self.draft.fork(), [*self.made], [*self._heap]
        return other

    def _unpriced(self, node: Node) -> tuple[float, int, Node]:
        return 0.0, self.draft.joint.order[node], node
