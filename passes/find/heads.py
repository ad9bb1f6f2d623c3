"""Find the operators that take a head in chunks, in the joint graph."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.operators.chunks import scratch_bytes
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint

OPERATOR = "rmm_fx::head_in_chunks"
# The results of the operator that come before the gradients.
_FIRST_GRADIENT = 2


@dataclass(frozen=True)
class ChunkedHead:
    node: Node
    rows: int
    # The fewest rows that a chunk may have.
    least_rows: int
    fixed_bytes: int
    row_bytes: int
    # The operator's results that are gradients of parameters.
    weight_gradients: frozenset[Node]

    @property
    def unchunked_bytes(self) -> int:
        """The logits, which Inductor would save."""
        return self.rows * self.row_bytes

    def scratch(self, chunk_rows: int) -> int:
        return self.fixed_bytes + self.row_bytes * min(chunk_rows, self.rows)


def find_chunked_heads(joint: Joint) -> list[ChunkedHead]:
    return [_head(n) for n in joint.graph.nodes if operator_name(n) == OPERATOR]


def _head(node: Node) -> ChunkedHead:
    hiddens, weights, wanted = (_torch.argument(node, n) for n in ("hiddens", "weights", "wanted"))
    of_weights = _FIRST_GRADIENT + sum(wanted[: len(hiddens)])
    return ChunkedHead(
        node,
        nodes.shape(hiddens[0])[0],
        _torch.argument(node, "chunk_rows"),
        *scratch_bytes(nodes.value(hiddens[0]), [*map(nodes.value, weights)], wanted[len(hiddens)]),
        frozenset(user for user in node.users if user.args[1] not in range(of_weights)),
    )
