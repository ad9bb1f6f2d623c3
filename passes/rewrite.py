"""Edit the joint graph as planned, by tracing the estimator into it.

before    out = mm(x, w.T)                     dw = mm(y.T, x)
after     out = mm(x, w.T)                     left, right = factorise(kept, y, rows of x)
          kept = summarise(x)                  dw = mm(left.T, right)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.find import Layer
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.insert import BACKWARD, FORWARD, insert
from rmm_fx.passes.joint import Joint
from rmm_fx.passes.plan import Group, Input, Plan
from rmm_fx.passes.rows import RowProgram, row_program
from rmm_fx.passes.rules import estimator_for
from rmm_fx.sketches.randomness import new_seed
from rmm_fx.sketches.table import IMPORTANCE

_DROPOUTS = {"inductor_seeds", "bernoulli", "rand", "rand_like", "native_dropout"}


def rewrite(joint: Joint, plan: Plan) -> set[Node]:
    """Replace the planned gradients. Returns the new nodes that forward must save."""
    groups = [group for group in plan.groups if group.reason is None]
    if not groups:
        return set()
    seed = _insert_seed(joint, nodes.value(groups[0].layers[0].gradient))
    saved = {seed}
    for stream, group in enumerate(groups):
        saved |= _rewrite_group(joint, plan, group, seed, stream)
    _torch.sort_topologically(joint.graph)
    return saved


def as_rows(matrix: Tensor, transposed: bool) -> Tensor:
    """B x d. Batched experts sit side by side, so that they share one draw of B rows."""
    matrix = matrix.mT if transposed else matrix
    return matrix.transpose(0, 1).flatten(1) if matrix.dim() == 3 else matrix


def weight_gradient(
    layer: Layer, left: Tensor, right: Tensor, offsets: Tensor | None, drawn: Tensor | None = None
) -> Tensor:
    """`left.T @ right` in the form that the graph wants it. `offsets` count rows before a draw."""
    if layer.flipped:
        left, right = right, left
    if offsets is not None:
        if drawn is not None:
            offsets = torch.searchsorted(drawn, offsets.long(), out_int32=True)
        return functional.grouped_mm(left.T, right, offs=offsets)
    if nodes.value(layer.gradient).dim() == 3:
        sides = zip((left, right), layer.shape[::-1] if layer.flipped else layer.shape, strict=True)
        left, right = (side.unflatten(1, (-1, width)).transpose(0, 1) for side, width in sides)
    return left.mT @ right


def _insert_seed(joint: Joint, like: Tensor) -> Node:
    advance = not any(_draws_on(node, like.device) for node in joint.forward)
    data = next(
        n for n in joint.graph.nodes if nodes.is_tensor(n) and nodes.value(n).device == like.device
    )
    start = next(node for node in joint.graph.nodes if node.op != "placeholder")
    (seed,) = insert(lambda t: [new_seed([t], advance)], [data], start, FORWARD)
    return seed


def _draws_on(node: Node, device: torch.device) -> bool:
    name = operator_name(node)
    if name not in _DROPOUTS or "generator" in node.kwargs:
        return False
    active = name != "native_dropout" or (bool(node.args[2]) and node.args[1] not in (0, 1))
    return active and _torch.flatten(nodes.value(node))[0][0].device == device


def _rewrite_group(joint: Joint, plan: Plan, group: Group, seed: Node, stream: int) -> set[Node]:
    first, settings = group.layers[0], group.settings
    x, like = first.activation, nodes.value(first.gradient)
    estimator = estimator_for(settings)
    last_gradient = joint.sorted(layer.gradient for layer in group.layers)[-1]
    # Where backward has the whole input, saving a summary too would only add bytes.
    early = group.input is Input.REPLACED or (
        group.input is Input.REBUILT and settings.sketch == IMPORTANCE
    )
    kept = insert(
        lambda matrix, seed: estimator.summarise(as_rows(matrix, x.transposed), seed, stream),
        [x.node, seed],
        first.forward.next if early else last_gradient,
        FORWARD if early else BACKWARD,
    )
    plain = not x.transposed and like.dim() == 2
    program = (
        row_program(x.node, plan.saved, joint.order)
        if early and plain
        else RowProgram(x.node, (), (x.node,))
    )

    def gradients(kept: Any, ys: Any, leaves: Any, seed: Tensor, offsets: Any) -> Any:
        ys = [
            as_rows(y, layer.output_grad.transposed)
            for y, layer in zip(ys, group.layers, strict=True)
        ]
        leaves = leaves if program.steps else [as_rows(leaves[0], x.transposed)]
        factors = estimator.factorise(
            kept, ys, lambda drawn: program.run(leaves, drawn), seed, stream
        )
        ends = offsets[0] if offsets else None
        results = []
        for index, layer in enumerate(group.layers):
            gradient = weight_gradient(
                layer, factors.lefts[index], factors.right, ends, factors.drawn
            )
            results.append(_shaped_like(gradient, nodes.value(layer.gradient)))
            if factors.column_sums is not None:
                wanted = map(nodes.value, layer.bias_gradients)
                results += [
                    factors.column_sums[index].to(w.dtype).reshape([1] * (w.dim() - 1) + [-1])
                    for w in wanted
                ]
        return results

    ys = [layer.output_grad.node for layer in group.layers]
    inputs = [kept, ys, list(program.leaves), seed, [first.offsets] if first.offsets else []]
    results = insert(gradients, inputs, last_gradient, BACKWARD)
    sums = len(results) > len(group.layers)
    replaced = [n for layer in group.layers for n in (layer.gradient, *layer.bias_gradients * sums)]
    for old, new in zip(replaced, results, strict=True):
        old.replace_all_uses_with(new)
    return set(kept.values()) if early else set()


def _shaped_like(gradient: Tensor, wanted: Tensor) -> Tensor:
    """Put back the zeros of a matmul that Inductor padded."""
    if nodes.same_sizes(gradient.shape, wanted.shape):
        return gradient
    missing = [new - old for new, old in zip(wanted.shape, gradient.shape, strict=True)]
    return functional.pad(gradient, [size for gap in reversed(missing) for size in (0, gap)])
