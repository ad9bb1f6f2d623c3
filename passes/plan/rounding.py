"""Moves that save a tensor in fewer bits: a mask in one, and a float in as few as `bits` allows.

They are offered last. What a tensor can bear depends on all that backward computes from it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.operators.rounding import SAMPLE_ROWS, Packing
from rmm_fx.passes import machine, payoff
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import precision
from rmm_fx.passes.plan.decisions import Fidelity, Move, Round
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.ledger import Recipe

# Fewer columns are a row's statistics.
_LEAST_COLUMNS = 8


def floats(draft: Draft) -> Iterator[Move]:
    allowed = draft.roundable.bits
    needs = precision.needs(draft.ledger, draft.roundable.before_a_layer) if allowed else {}
    for node in _restorable(draft, allowed):
        bits = max(needs[node].bits, allowed[node])
        if bits != precision.ALL and nodes.value(node).is_floating_point():
            recipe = Recipe(extra=needs[node].masks)
            yield from _offer(node, int(bits), recipe, Fidelity.CLOSE)


def masks(draft: Draft) -> Iterator[Move]:
    joint = draft.joint
    found = {node for node in draft.ledger.saved if nodes.value(node).dtype == torch.bool}
    # The caller holds the masks that it passes in or gets back.
    found -= {nodes.storage(node) for node in joint.outputs[: joint.forward_outputs] if node}
    for node in _restorable(draft, {node for node in found if node.op == "call_function"}):
        if draft.roundable.bits or payoff.is_worth_packing(nodes.value(node)):
            yield from _offer(node, 1, Recipe(), Fidelity.EXACT)


def _restorable(draft: Draft, candidates: Collection[Node]) -> list[Node]:
    """The saved candidates that no recomputed random operator depends on.

    What backward computes from a restored tensor is a new node, and would draw other numbers.
    """
    ledger, barred = draft.ledger, set[Node]()
    waiting = list(filter(nodes.makes_random_numbers, ledger.recomputed)) if candidates else []
    while waiting:
        inputs = set(waiting.pop().all_input_nodes) - barred
        barred |= inputs
        waiting += inputs & ledger.recomputed
    return draft.joint.sorted(ledger.saved.intersection(candidates) - barred)


def _offer(node: Node, bits: int, recipe: Recipe, fidelity: Fidelity) -> Iterator[Move]:
    like = nodes.value(node)
    if like.dim() < 2 or like.layout != torch.strided or _torch.depends_on_data(like):
        return
    packing, size = Packing.of(like, bits), nodes.nbytes(node)
    if not size:
        return
    (rows, width), stored = packing.matrix_shape(like), packing.stored_bytes(like)
    # Where the row count varies, a short batch must not decide.
    enough = not isinstance(rows, int) or (rows >= SAMPLE_ROWS and 3 * stored < 2 * size)
    if enough and _torch.hint(width) >= _LEAST_COLUMNS:
        treatment = Round(recipe, stored, restores=True, draws=bits == 4, packing=packing)
        seconds = machine.machine_for(like).moving(size)
        yield Move(node, treatment, size - stored, seconds, fidelity)
