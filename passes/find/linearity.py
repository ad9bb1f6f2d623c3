"""Where a noisy gradient may flow, so that each weight's stays unbiased and the rest stay exact."""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint

# Operators that keep an unbiased gradient unbiased.
_LINEAR = (
    nodes.VIEWS
    | nodes.CASTS
    | {
        *("getitem", "clone", "copy", "add", "sub", "neg", "sum", "cat", "constant_pad_nd"),
        *("slice_scatter", "select_scatter", "index_put", "_weight_norm_interface_backward"),
        "_c10d_functional::wait_tensor",
    }
)
_LINEAR_IN_ONE = {"mul", "div", "where", "mm", "bmm"}
_REDUCING = {"_c10d_functional::all_reduce", "_c10d_functional::reduce_scatter_tensor"}


def parameters_fed(joint: Joint) -> dict[Node, frozenset[int]]:
    """For each node that flows only into parameters' gradients, and only linearly, those."""
    trainable = frozenset(joint.trainable.values())
    output = joint.graph.output_node()
    direct: dict[Node | None, set[int | None]] = defaultdict(set)
    indices = _torch.gradient_indices(output, joint.forward_outputs)
    for node, index in zip(joint.outputs[joint.forward_outputs :], indices, strict=True):
        direct[node].add(index)
    feeds: dict[Node, frozenset[int]] = {}
    for node in reversed(joint.graph.nodes):
        users = [user for user in node.users if user is not output and nodes.holds_tensors(user)]
        if (
            node in joint.backward
            and direct[node] <= trainable
            and all(user in feeds and _is_linear(user, joint) for user in users)
        ):
            feeds[node] = (trainable & direct[node]).union(*(feeds[user] for user in users))
    return feeds


def biases(joint: Joint) -> set[int]:
    """The trainable vectors that forward adds to something."""

    def is_added(node: Node) -> bool:
        return any(
            operator_name(user) in ("add", "sub", "addmm", "baddbmm", "native_layer_norm")
            or ((nodes.is_view(user) or nodes.is_cast(user)) and is_added(user))
            for user in node.users
            if user in joint.forward
        )

    vectors = [n for n in joint.trainable if nodes.is_tensor(n) and len(nodes.shape(n)) < 2]
    return {joint.trainable[node] for node in vectors if is_added(node)}


def _is_linear(node: Node, joint: Joint) -> bool:
    name = operator_name(node)
    if (nodes.is_tensor(node) and not nodes.is_precise(node)) or nodes.reinterprets(node):
        return False
    if name in _REDUCING:
        return node.args[1] in ("sum", "avg")
    if name not in _LINEAR_IN_ONE:
        return name in _LINEAR
    if name == "where":
        return node.args[0] in joint.weights
    tensors = [arg for arg in node.args if isinstance(arg, Node) and nodes.is_tensor(arg)]
    gradients = [argument for argument in tensors if argument in joint.backward]
    by_weights = all(argument in joint.weights for argument in tensors if argument not in gradients)
    if name == "div" and (node.kwargs.get("rounding_mode") or node.args[0] not in gradients):
        return False
    return len(gradients) == 1 and by_weights
