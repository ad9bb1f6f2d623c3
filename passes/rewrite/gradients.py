"""Replace a group's weight gradients, by tracing its estimator into the joint graph.

before    out = mm(x, w.T)                dw = mm(y.T, x)
after     out = mm(x, w.T)                left, right = factorise(summary, y, rows of x)
          summary = summarise(x)          dw = mm(left.T, right)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from rmm_fx.passes.find.layers import Layer
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.insert import BACKWARD, insert
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.rewrite.rows import RowProgram, row_program
from rmm_fx.passes.rewrite.seeds import Draw
from rmm_fx.sketches.estimator import Estimator
from rmm_fx.sketches.factors import Factors, Products
from rmm_fx.sketches.live_rows import Payoff, input_gradient
from rmm_fx.sketches.sizes import peaks


def as_rows(matrix: Tensor, transposed: bool) -> Tensor:
    """B x d. Batched experts sit side by side, so that they share one draw of B rows."""
    matrix = matrix.mT if transposed else matrix
    return matrix.transpose(0, 1).flatten(1) if matrix.dim() == 3 else matrix


def weight_gradient(
    layer: Layer, factors: Factors | Products, index: int, offsets: Tensor | None
) -> Tensor:
    """One layer's estimate in the form that the graph wants it. `offsets` count all the rows."""
    if isinstance(factors, Products):
        product = factors.gradients[index]
        product = product.T.contiguous() if layer.flipped else product
        # An einsum makes a batched matmul of one weight.
        return product[None] if nodes.value(layer.gradient).dim() == 3 else product
    left, right, drawn = factors.lefts[index], factors.right, factors.drawn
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


def insert_summary(
    group: Group, estimator: Estimator, seed: Node, stream: int, before: Node, meta: dict[str, Any]
) -> dict[str, Node]:
    x = group.layers[0].activation
    return insert(
        lambda matrix, seed: estimator.summarise(as_rows(matrix, x.transposed), seed, stream),
        [x.node, seed],
        before,
        meta,
    )


def replace_gradients(
    joint: Joint,
    group: Group,
    estimator: Estimator,
    summary: dict[str, Node] | None,
    draw: Draw,
    whole: Collection[Node],
    labels: Sequence[int],
) -> list[Node]:
    """Returns the new gradients.

    `summary` is forward's, if it saved one. Backward has all rows of the `whole` nodes.
    """
    first = group.layers[0]
    x, last = first.activation, joint.sorted(layer.gradient for layer in group.layers)[-1]
    program = RowProgram(x.node, (), (x.node,))
    if summary is None:
        summary = insert_summary(group, estimator, draw.in_backward, draw.stream, last, BACKWARD)
    elif summary and not x.transposed and nodes.value(first.gradient).dim() == 2:
        program = row_program(x.node, whole)

    def gradients(summary: Any, ys: Any, leaves: Any, seed: Tensor, offsets: Any) -> Any:
        ys = [
            as_rows(y, layer.output_grad.transposed)
            for y, layer in zip(ys, group.layers, strict=True)
        ]
        leaves = leaves if program.steps else [as_rows(leaves[0], x.transposed)]
        factors = estimator.factorise(
            summary, ys, lambda drawn: program.run(leaves, drawn), seed, draw.stream, labels
        )
        ends = offsets[0] if offsets else None
        results = []
        for index, layer in enumerate(group.layers):
            gradient = weight_gradient(layer, factors, index, ends)
            results.append(_shaped_like(gradient, nodes.value(layer.gradient)))
            if factors.column_sums is not None:
                wanted = map(nodes.value, layer.bias_gradients)
                results += [
                    factors.column_sums[index].to(w.dtype).reshape([1] * (w.dim() - 1) + [-1])
                    for w in wanted
                ]
        return results

    ys = [layer.output_grad.node for layer in group.layers]
    offsets = [first.offsets] if first.offsets else []
    inputs = [summary, ys, list(program.leaves), draw.in_backward, offsets]
    results = insert(gradients, inputs, last, BACKWARD)
    sums = len(results) > len(group.layers)
    replaced = [n for layer in group.layers for n in (layer.gradient, *layer.bias_gradients * sums)]
    for old, new in zip(replaced, results, strict=True):
        old.replace_all_uses_with(new)
    return [results[replaced.index(layer.gradient)] for layer in group.layers]


def skip_dead_rows(matmul: Node, payoff: Payoff, after: Node | None) -> None:
    """Have an input gradient leave out the rows that have no gradient."""
    (result,) = insert(
        lambda y, weight, *first: [input_gradient(y, weight, peaks(y), *payoff, *first)],
        [*nodes.matrices(matmul), *filter(None, [after])],
        matmul,
        BACKWARD,
    )
    matmul.replace_all_uses_with(result)


def _shaped_like(gradient: Tensor, wanted: Tensor) -> Tensor:
    """Put back the zeros of a matmul that Inductor padded."""
    if nodes.same_sizes(gradient.shape, wanted.shape):
        return gradient
    missing = [new - old for new, old in zip(wanted.shape, gradient.shape, strict=True)]
    return functional.pad(gradient, [size for gap in reversed(missing) for size in (0, gap)])
