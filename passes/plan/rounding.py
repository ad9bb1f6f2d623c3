"""Moves that save a tensor in fewer bits: a mask in one, and a float in as few as `bits` allows.

They are offered last. What a tensor can bear depends on all that backward computes from it.
"""

from __future__ import annotations

from collections.abc import Iterator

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
    for node in draft.joint.sorted(draft.ledger.saved & allowed.keys()):
        bits = max(needs[node].bits, allowed[node])
        if bits != precision.ALL and nodes.value(node).is_floating_point():
            recipe = Recipe(extra=needs[node].masks)
            yield from _offer(node, int(bits), recipe, Fidelity.CLOSE)


def masks(draft: Draft) -> Iterator[Move]:
    for node in draft.joint.sorted(draft.ledger.saved):
        # Whoever passed a mask in still holds it.
        if nodes.value(node).dtype == torch.bool and node.op == "call_function":
            asked = node in draft.roundable.bits or node not in draft.joint.forward
            large = payoff.is_worth_packing(nodes.value(node))
            if large or (asked and draft.roundable.bits):
                yield from _offer(node, 1, Recipe(), Fidelity.EXACT)


def _offer(node: Node, bits: int, recipe: Recipe, fidelity: Fidelity) -> Iterator[Move]:
    like = nodes.value(node)
    if like.dim() < 2 or like.layout != torch.strided or _torch.depends_on_data(like):
        return
    packing, size = Packing.of(like, bits), nodes.nbytes(node)
    (rows, width), stored = packing.matrix_shape(like), packing.stored_bytes(like)
    # Where the row count varies, a short batch must not decide.
    enough = not isinstance(rows, int) or (rows >= SAMPLE_ROWS and 3 * stored < 2 * size)
    if enough and _torch.hint(width) >= _LEAST_COLUMNS:
        treatment = Round(recipe, stored, restores=True, draws=bits == 4, packing=packing)
        seconds = machine.machine_for(like).moving(size)
        yield Move(node, treatment, size - stored, seconds, fidelity)
