"""Moves that stop saving an activation, because backward can compute it again."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes import machine
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import cost
from rmm_fx.passes.plan.decisions import Move, Recompute
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.ledger import Recipe
from rmm_fx.report import Reason


def for_layers(draft: Draft, activation: Node) -> Iterator[Move]:
    """An input that only weight gradients read, if pointwise work gives it back."""
    groups = draft.readers.get(activation)
    if not groups or draft.other_uses(activation):
        return
    size, device = nodes.nbytes(activation), machine.machine_for(nodes.value(activation))
    gradients = {group: group.choice.with_input for group in groups}
    too_small = {Exact(Reason.NO_GAIN), Exact(Reason.NARROW)}.issuperset(gradients.values())
    if too_small and size < 2 * device.launch * device.bandwidth:
        return

    recipe = draft.ledger.recipe(activation, cost.is_light)
    # Attention written out as matmuls ends in a small product of two activations.
    products = {node for node in (recipe.extra if recipe else ()) if _is_attention(node, draft)}
    if products:
        deeper = draft.ledger.recipe(activation, lambda n: cost.is_light(n) or n in products)
        if deeper and deeper.heavy_time <= sum(g.seconds_saved(gradients[g]) for g in groups):
            recipe = deeper
    if recipe is None or 2 * recipe.extra_bytes > size or not size:
        return

    # With a summary from forward, backward need compute only the rows that it draws.
    summaries = {g: e for g, e in gradients.items() if not isinstance(e, Exact) and e.reads_rows}
    summaries = {group: e for group, e in summaries.items() if group.summary_bytes(e)}
    stored = sum(group.summary_bytes(estimator) for group, estimator in summaries.items())
    if stored >= size - recipe.extra_bytes:
        summaries, stored = {}, 0
    freed = size - recipe.extra_bytes - stored
    yield Move(activation, Recompute(recipe, stored, summaries), freed, _time(activation, recipe))


def by_light_steps(draft: Draft, activation: Node) -> Iterator[Move]:
    return _by_steps(draft, activation, heavy=False)


def by_any_steps(draft: Draft, activation: Node) -> Iterator[Move]:
    """Matmuls, convolutions and attention too."""
    return _by_steps(draft, activation, heavy=True)


def _by_steps(draft: Draft, activation: Node, heavy: bool) -> Iterator[Move]:
    def allowed(step: Node) -> bool:
        return step not in draft.pinned and (
            cost.is_light(step) or (heavy and cost.can_repeat(step))
        )

    ledger, now = draft.ledger, draft.treatments.get(activation)
    if isinstance(now, Recompute) and activation not in ledger.saved:
        return
    recipe = Recipe() if activation in ledger.recomputed else ledger.recipe(activation, allowed)
    if recipe is not None:
        others = draft.results_of(recipe.steps) - {activation}
        freed = draft.bytes_of(activation) + sum(map(nodes.nbytes, others)) - recipe.extra_bytes
        if freed > 0:
            yield Move(activation, Recompute(recipe), freed, _time(activation, recipe))


def _time(activation: Node, recipe: Recipe) -> float:
    moved = nodes.nbytes(activation) + sum(map(nodes.nbytes, recipe.reads))
    return recipe.heavy_time + machine.machine_for(nodes.value(activation)).moving(moved)


def _is_attention(node: Node, draft: Draft) -> bool:
    weights = draft.joint.weights
    return operator_name(node) == "bmm" and not any(m in weights for m in nodes.matrices(node))
