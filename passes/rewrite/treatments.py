"""Edit the joint graph as planned: each activation's treatment, then each sketched gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.find.matrices import unwrap
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.inputs import Inputs
from rmm_fx.passes.graph.insert import BACKWARD, FORWARD, insert
from rmm_fx.passes.graph.joint import Joint, analyse
from rmm_fx.passes.plan.decisions import Copy, Plan, Recompute, Round, Save, Summarise, Treatment
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.rewrite.gradients import insert_summary, replace_gradients, skip_dead_rows
from rmm_fx.passes.rewrite.restore import read_restored
from rmm_fx.passes.rewrite.seeds import Draws, insert_seeds
from rmm_fx.sketches.randomness import first_words


@dataclass(frozen=True)
class Stored:
    """The new nodes that forward must save for one activation."""

    tensors: tuple[Node, ...] = ()
    summaries: Mapping[Group, dict[str, Node]] = field(default_factory=dict)
    # What backward is to read in the activation's place.
    restored: Node | None = None


def rewrite(joint: Joint, plan: Plan, inputs: Inputs) -> set[Node]:
    """Returns the new nodes that forward must save."""
    sketched = {g: e for g, e in plan.gradients.items() if not isinstance(e, Exact)}
    at_random = [node for node, treatment in plan.treatments.items() if treatment.draws]
    draws = insert_seeds(joint, [*sketched, *at_random], plan.recomputed)
    saved, restored = {draw.saved for draw in draws.values()}, dict[Node, Node]()
    summaries: dict[Group, dict[str, Node]] = {}
    for activation, treatment in plan.treatments.items():
        stored = REWRITES[type(treatment)](joint, activation, treatment, draws)
        summaries |= stored.summaries
        restored |= {activation: stored.restored} if stored.restored else {}
        saved.update(stored.tensors, *(summary.values() for summary in stored.summaries.values()))

    # A tensor that backward computes whole for other reasons is gathered, not computed again.
    whole = plan.saved | restored.keys() | {move.activation for move in plan.priced}
    # A wide input is used up before its gradient is made. Or Inductor would compute it in the same
    # kernel as the gradients of what it is made from, and hold them all at once.
    go_first: dict[Node, Node] = {}
    for group, estimator in sketched.items():
        labels = [inputs.trainable[layer.weight].label or layer.weight for layer in group.layers]
        summary = summaries.get(group)
        gradients = replace_gradients(joint, group, estimator, summary, draws[group], whole, labels)
        layer = group.layers[0]
        if len(gradients) == 1 and layer.shape[1] > layer.shape[0]:
            go_first[layer.output_grad.node] = gradients[0]
    for matmul, payoff in plan.searches.items():
        skip_dead_rows(matmul, payoff, go_first.get(unwrap(nodes.source(matmul)).node))
    for head, rows in plan.chunks.items():
        head.update_arg(len(head.args) - 1, rows)
    _torch.sort_topologically(joint.graph)
    if restored:
        read_restored(
            analyse(joint.module, joint.forward_outputs, inputs), restored, plan.saved | saved
        )
        _torch.sort_topologically(joint.graph)
    joint.graph.eliminate_dead_code()
    return saved


def _save_summaries(joint: Joint, activation: Node, treatment: Treatment, draws: Draws) -> Stored:
    """What is saved whole or recomputed needs no other edit: the cut sees to it."""
    summaries = {
        group: insert_summary(
            group,
            estimator,
            draws[group].in_forward,
            draws[group].stream,
            group.layers[0].forward.next,
            FORWARD,
        )
        for group, estimator in treatment.summaries.items()
    }
    return Stored(summaries=summaries)


def _save_copy(joint: Joint, source: Node, *_: Any) -> Stored:
    readers = [user for user in source.users if user.op != "output" and user not in joint.backward]
    (copy,) = insert(lambda tensor: [tensor.clone()], [source], min(readers), FORWARD)
    source.replace_all_uses_with(copy, readers.__contains__)
    return Stored((copy,))


def _save_rounded(joint: Joint, activation: Node, treatment: Round, draws: Draws) -> Stored:
    packing, draw = treatment.packing, draws.get(activation)
    start = next(node for node in joint.graph.nodes if node.op != "placeholder")
    before, words = max(activation.next, start), []
    if draw:
        words = insert(
            lambda x, seed: [first_words(seed, sum(packing.matrix_shape(x)))],
            [activation, draw.in_forward],
            before,
            FORWARD,
        )
    stored = insert(
        lambda x, words=None: packing.pack(x, words, draw.stream if draw else 0),
        [activation, *words],
        before,
        FORWARD,
    )
    (restored,) = insert(
        lambda parts, like: [packing.unpack(parts, like)], [stored, activation], before, BACKWARD
    )
    return Stored(tuple(stored), restored=restored)


Rewrite = Callable[[Joint, Node, Any, Draws], Stored]

# A new treatment adds its rewrite here.
REWRITES: dict[type[Treatment], Rewrite] = {
    Save: _save_summaries,
    Recompute: _save_summaries,
    Summarise: _save_summaries,
    Copy: _save_copy,
    Round: _save_rounded,
}
