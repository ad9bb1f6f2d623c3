"""Recompute only the drawn rows of an activation, by moving the gather ahead of pointwise work.

before    x = gelu(h) * u;  x[drawn]
after     gelu(h[drawn]) * u[drawn]
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes


@dataclass(frozen=True)
class RowProgram:
    """The `steps`, in order, that make `result` from `leaves`. Each step has all the rows."""

    result: Node
    steps: tuple[Node, ...]
    leaves: tuple[Node, ...]

    def run(self, values: Sequence[Tensor], drawn: Tensor | slice) -> Tensor:
        """The drawn rows of the result, given the whole of each leaf."""
        whole = dict(zip(self.leaves, values, strict=True))
        rows: dict[Node, Tensor] = {}
        for step in self.steps:

            def argument(node: Node, step: Node = step) -> Tensor:
                return rows[node] if node in rows else _gather(whole[node], step, drawn)

            if nodes.is_reshape(step) or operator_name(step) == "clone":
                rows[step] = argument(nodes.source(step), nodes.source(step))
            else:
                assert callable(step.target)
                args, kwargs = fx.map_arg((step.args, step.kwargs), argument)
                rows[step] = step.target(*args, **kwargs)
        return rows[self.result] if self.steps else whole[self.result][drawn]


def row_program(result: Node, available: Collection[Node]) -> RowProgram:
    """Walk back from a B x d node through row-wise steps, and stop at `available` nodes."""
    steps, leaves, waiting = set(), set(), [(result, True)]
    while waiting:
        node, full = waiting.pop()
        if not full or node in available or not _is_row_wise(node):
            leaves.add(node)
        elif node not in steps:
            steps.add(node)
            if nodes.is_reshape(node):
                waiting.append((nodes.source(node), True))
            else:
                waiting += [(n, _same_rows(n, node)) for n in node.all_input_nodes]
    if steps & leaves:
        return RowProgram(result, (), (result,))
    return RowProgram(result, *(tuple(sorted(part)) for part in (steps, leaves)))


def _is_row_wise(node: Node) -> bool:
    if nodes.is_reshape(node):
        inner, outer = nodes.value(nodes.source(node)), nodes.value(node)
        return inner.dim() >= 2 and _torch.known(inner.shape[-1] == outer.shape[-1])
    tensors = nodes.is_tensor(node) and all(map(nodes.is_tensor, node.all_input_nodes))
    return tensors and nodes.is_pointwise(node) and _has_whole_rows(node)


def _has_whole_rows(node: Node) -> bool:
    """Each argument has all the rows, or the same values in every row."""
    return all(
        _same_rows(argument, node)
        or all(_torch.known(size == 1) for size in nodes.value(argument).shape[:-1])
        for argument in node.all_input_nodes
    )


def _same_rows(a: Node, b: Node) -> bool:
    return nodes.same_sizes(nodes.value(a).shape[:-1], nodes.value(b).shape[:-1])


def _gather(leaf: Tensor, like: Node, drawn: Tensor | slice) -> Tensor:
    if leaf.dim() == 0:
        return leaf
    flat = leaf.reshape(-1, leaf.shape[-1])
    return flat[drawn] if nodes.same_sizes(leaf.shape[:-1], nodes.value(like).shape[:-1]) else flat
