"""Find each linear layer's weight-gradient matmul. Nothing here edits the graph.

    forward     out = mm(x, w)        w comes from parameters alone, x does not
    backward    dw = mm(y.T, x)       y comes from a tangent; dw flows linearly into w's gradient

Either product may be transposed, batched, grouped or padded.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.joint import Joint

# Operators that keep an unbiased gradient unbiased.
_LINEAR = (
    nodes.VIEWS
    | nodes.CASTS
    | {
        *("getitem", "clone", "copy", "add", "sub", "neg", "sum", "cat", "constant_pad_nd"),
        *("slice_scatter", "select_scatter", "index_put", "_weight_norm_interface_backward"),
        *(
            f"_c10d_functional::{name}"
            for name in ("wait_tensor", "all_reduce", "reduce_scatter_tensor")
        ),
    }
)
_LINEAR_IN_ONE = {"mul", "div", "where", "mm", "bmm"}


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


@dataclass(frozen=True)
class Layer:
    """One call of a linear layer. `activation` and `output_grad` have a row for each token."""

    forward: Node
    gradient: Node
    activation: Matrix
    output_grad: Matrix
    # The compiled function's input that is, or makes up most of, the weight.
    weight: int
    # Whether the graph wants `X^T Y` and not `Y^T X`.
    flipped: bool
    # Nodes that hold `Y^T 1`.
    bias_gradients: tuple[Node, ...]
    # Whether no other linear layer reads what this one gives.
    last: bool

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""
        return self.output_grad.width, self.activation.width

    @property
    def experts(self) -> int:
        """How many weights a batched matmul applies, each to rows of its own."""
        return nodes.shape(self.gradient)[0] if operator_name(self.gradient) == "bmm" else 1

    @property
    def offsets(self) -> Node | None:
        """Where each expert's rows end, for a grouped matmul."""
        if operator_name(self.gradient) != "_grouped_mm":
            return None
        return next(node for node in self.gradient.all_input_nodes if len(nodes.shape(node)) == 1)

    @property
    def flops(self) -> int:
        rows = _torch.hint(self.activation.rows) * self.experts
        return 2 * rows * self.activation.width * self.output_grad.width

    @property
    def path(self) -> str:
        return next(reversed(nodes.module_paths(self.forward)), "")


def find_layers(joint: Joint) -> list[Layer]:
    """The layers with a trainable weight, in the order that forward runs them."""
    calls = _forward_calls(joint)
    feeds = _weights_fed(joint)
    inner = nodes.upstream_of([call for group in calls.values() for call in group], joint.graph)
    sizes = {index: nodes.nbytes(node) for node in joint.static for index in joint.weights[node]}
    layers, matched = [], set()
    for node in reversed(joint.graph.nodes):
        if operator_name(node) not in ("mm", "bmm", "_grouped_mm") or not feeds.get(node):
            continue
        left, right = nodes.matrices(node)
        flipped = right in joint.backward
        if flipped == (left in joint.backward):
            continue
        y, x = _unwrap(left).T, _unwrap(right)
        if flipped:
            y, x = x, y
        candidates = [
            (call, activation)
            for call, (activation, weights) in calls.get(_uncast(x), {}).items()
            if feeds[node] <= weights
        ]
        if not candidates:
            continue
        call, activation = next((c for c in candidates if c[0] not in matched), candidates[0])
        if not _same_rows(activation, y):
            continue
        matched.add(call)
        weight = max(sorted(feeds[node]), key=sizes.__getitem__)
        sums = _column_sums(y, feeds)
        layers.append(Layer(call, node, activation, y, weight, flipped, sums, call not in inner))
    return sorted(layers, key=lambda layer: joint.order[layer.forward])


def _same_rows(x: Matrix, y: Matrix) -> bool:
    """Zeros that the model itself put on one side can pass for Inductor's padding."""
    sizes = [[*nodes.value(side.node).shape[:-2], side.rows] for side in (x, y)]
    return all(_torch.hint(a) == _torch.hint(b) for a, b in zip(*sizes, strict=True))


def _forward_calls(joint: Joint) -> dict[Matrix, dict[Node, tuple[Matrix, frozenset[int]]]]:
    """Matmuls of an activation with a weight, trainable or not, by the activation before casts."""
    calls: dict[Matrix, dict[Node, tuple[Matrix, frozenset[int]]]] = defaultdict(dict)
    for node in joint.graph.nodes:
        if operator_name(node) not in nodes.MATMULS or node in joint.backward:
            continue
        left, right = nodes.matrices(node)
        if (left in joint.weights) != (right in joint.weights):
            x, weight = (
                (_unwrap(left), right) if right in joint.weights else (_unwrap(right).T, left)
            )
            calls[_uncast(x)][node] = x, joint.weights[weight]
    return calls


def _weights_fed(joint: Joint) -> dict[Node, frozenset[int]]:
    """For each node that flows only into weights' gradients, and only linearly, those weights."""
    trainable = frozenset().union(*(joint.weights[node] for node in joint.static))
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


def _is_linear(node: Node, joint: Joint) -> bool:
    tensors = [
        argument
        for argument in node.args
        if isinstance(argument, Node) and nodes.is_tensor(argument)
    ]
    gradients = [argument for argument in tensors if argument in joint.backward]
    name = operator_name(node)
    if name not in _LINEAR_IN_ONE:
        return name in _LINEAR
    if name == "where":
        return node.args[0] in joint.weights
    by_weights = all(argument in joint.weights for argument in tensors if argument not in gradients)
    return len(gradients) == 1 and by_weights and (name != "div" or gradients[0] is node.args[0])


def _column_sums(y: Matrix, feeds: dict[Node, frozenset[int]]) -> tuple[Node, ...]:
    if y.transposed or len(nodes.shape(y.node)) != 2:
        return ()
    return tuple(
        user
        for user in y.node.users
        if operator_name(user) == "sum" and user.args[1:2] == ([0],) and feeds.get(user)
    )


def _unwrap(node: Node) -> Matrix:
    """Look through transposes, idle views, and the zeros that Inductor pads a matmul with."""
    transposed = False
    while True:
        name = operator_name(node)
        if _is_transpose(node):
            transposed = not transposed
        elif name == "cat" and (unpadded := _before_padding(node)):
            node = unpadded
            continue
        elif name not in nodes.RESHAPES | {"expand"} or not nodes.same_sizes(
            nodes.value(node).shape, nodes.value(nodes.source(node)).shape
        ):
            return Matrix(node, transposed)
        node = nodes.source(node)


def _uncast(matrix: Matrix) -> Matrix:
    """Autocast may cast an activation again in backward."""
    while operator_name(matrix.node) in nodes.CASTS:
        inner = _unwrap(nodes.source(matrix.node))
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
