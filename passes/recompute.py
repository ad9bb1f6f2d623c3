"""Trade time for memory: stop saving the tensors that are cheapest, per byte, to compute again."""

from __future__ import annotations

import heapq
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes import cost, machine
from rmm_fx.passes.blocks import anchors
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.ledger import Ledger, Recipe
from rmm_fx.report import Recomputed

# With no budget, this share of the time that sketching saves goes to recomputation.
SPARE_TIME = 0.08
# A tensor is not worth a kernel below this share of the average one: by default, and for a budget.
_NEGLIGIBLE, _NEGLIGIBLE_FOR_BUDGET = 1 / 16, 1 / 256
# What follows the last block is read first in backward, so dropping it hardly lowers the peak.
_TAIL_PENALTY = 100


@dataclass(frozen=True)
class _Move:
    recipe: Recipe
    freed: int
    time: float

    @property
    def price(self) -> float:
        return self.time / self.freed


def recompute(
    ledger: Ledger, boundaries: list[Node], most_bytes: float | None, time_saved: float
) -> list[Recomputed]:
    """Drop tensors from the ledger until `most_bytes` are left, or with None, while it is cheap."""
    pinned = anchors(ledger, boundaries)
    order = ledger.joint.order
    candidates = ledger.saved - ledger.joint.static
    excess = 0 if most_bytes is None else ledger.bytes - most_bytes
    spare = SPARE_TIME * time_saved
    share = _NEGLIGIBLE if most_bytes is None else _NEGLIGIBLE_FOR_BUDGET
    smallest = share * ledger.bytes / max(len(candidates), 1)
    tail = max((order.get(node, 0) for node in boundaries), default=len(order))

    # Equal prices go to the earliest block, whose tensors stay in memory the longest.
    queue = [(0.0, order[node], node) for node in ledger.joint.sorted(candidates)]
    dropped = []
    while queue and (spare > 0 or excess > 0):
        quoted, position, node = heapq.heappop(queue)
        if node not in ledger.saved or node in pinned or nodes.nbytes(node) < smallest:
            continue
        move = _best_move(ledger, node, pinned, heavy=excess > 0)
        if move is None:
            continue
        price = move.price * (_TAIL_PENALTY if position > tail else 1)
        if price > quoted:
            heapq.heappush(queue, (price, position, node))
        elif (move.time <= spare and position <= tail) or excess > 0:
            ledger.follow(move.recipe)
            excess, spare = excess - move.freed, spare - move.time
            for extra in ledger.joint.sorted(move.recipe.extra):
                heapq.heappush(queue, (0.0, order[extra], extra))
            dropped.append((position, _describe(node, move)))
    return [description for _, description in sorted(dropped, key=lambda item: item[0])]


def _best_move(ledger: Ledger, node: Node, pinned: set[Node], heavy: bool) -> _Move | None:
    def light(step: Node) -> bool:
        return step not in pinned and cost.is_light(step)

    def anything(step: Node) -> bool:
        return light(step) or (step not in pinned and cost.heavy_time(step) is not None)

    moves = []
    for allowed in (light, anything) if heavy else (light,):
        if (recipe := ledger.recipe(node, allowed)) is None:
            continue
        freed = sum(map(nodes.nbytes, ledger.freed_by(recipe))) - recipe.extra_bytes
        moved = nodes.nbytes(node) + sum(map(nodes.nbytes, recipe.reads))
        if freed > 0:
            time = recipe.heavy_time + machine.machine_for(nodes.value(node)).moving(moved)
            moves.append(_Move(recipe, freed, time))
    return min(moves, key=lambda move: move.price, default=None)


def _describe(node: Node, move: _Move) -> Recomputed:
    steps = sorted(
        move.recipe.steps, key=lambda step: (cost.heavy_time(step) or 0, step is node, step.name)
    )
    paths = nodes.module_paths(steps[-1])
    return Recomputed(paths[-1] if paths else "", operator_name(steps[-1]).strip("_"), move.freed)
