"""The operands of a matmul, seen through transposes, padding and casts."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes


@dataclass(frozen=True)
class Matrix:
    """A node, or its transpose."""

    node: Node
    transposed: bool = False

    @property
    def T(self) -> Matrix:
        return Matrix(self.node, not self.transposed)

    @property
    def rows(self) -> int:
        """Symbolic where the batch size varies."""
        return nodes.value(self.node).shape[-1 if self.transposed else -2]

    @property
    def width(self) -> int:
        return nodes.shape(self.node)[-2 if self.transposed else -1]


def unwrap(node: Node) -> Matrix:
    """Look through transposes, idle views, and the zeros that Inductor pads a matmul with."""
    transposed = False
    while True:
        name = operator_name(node)
        if _is_transpose(node):
            transposed = not transposed
        elif name == "cat" and (unpadded := _before_padding(node)):
            node = unpadded
            continue
        elif not (nodes.is_reshape(node) or name == "expand") or not nodes.same_sizes(
            nodes.value(node).shape, nodes.value(nodes.source(node)).shape
        ):
            return Matrix(node, transposed)
        node = nodes.source(node)


def uncast(matrix: Matrix, lossy: bool = False) -> Matrix:
    """Autocast may cast an activation again in backward. `lossy` looks through quantisation too."""
    while operator_name(matrix.node) in nodes.CASTS and (lossy or nodes.is_cast(matrix.node)):
        inner = unwrap(nodes.source(matrix.node))
        matrix = inner.T if matrix.transposed else inner
    return matrix


def _is_transpose(node: Node) -> bool:
    name = operator_name(node)
    if name not in ("t", "permute", "transpose") or (rank := len(nodes.shape(node))) < 2:
        return False
    dims = _torch.flatten(node.args[1:])[0]
    order = [dim % rank for dim in dims]
    swapped = [rank - 1, rank - 2]
    return (
        name == "t"
        or order == [*range(rank - 2), *swapped]
        or (name == "transpose" and set(order) == set(swapped))
    )


def _before_padding(cat: Node) -> Node | None:
    first, *rest = _torch.flatten(cat.args[0])[0]
    zeros = len(rest) == 1 and operator_name(rest[0]) == "full" and rest[0].args[1] == 0
    # Alignment adds fewer than 16 rows or columns.
    added = zeros and max(a - b for a, b in zip(nodes.shape(cat), nodes.shape(first), strict=True))
    return first if 0 < added < 16 else None
