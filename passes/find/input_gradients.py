"""Find each linear layer's input-gradient matmul, `dx = mm(y, w)`, whether or not `w` is frozen."""

from __future__ import annotations

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint


def find_input_gradients(joint: Joint) -> list[Node]:
    def is_one(node: Node) -> bool:
        y, weight = nodes.matrices(node)
        value = nodes.value(y)
        plain = value.dtype.is_floating_point and nodes.is_precise(y) and len(node.args) == 2
        known = not _torch.depends_on_data(value) and 0 not in nodes.shape(weight)
        # The rows of a transposed matrix are slow to gather, and are rarely a batch's.
        by_rows = _torch.known(value.stride(1) == 1)
        return y in joint.backward and weight in joint.weights and plain and known and by_rows

    return [n for n in joint.sorted(joint.backward) if operator_name(n) == "mm" and is_one(n)]
