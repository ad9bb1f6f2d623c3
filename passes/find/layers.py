"""Find each linear layer's weight-gradient matmul.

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
from rmm_fx.passes.find.linearity import biases, parameters_fed
from rmm_fx.passes.find.matrices import Matrix, uncast, unwrap
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint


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
    feeds, exact = parameters_fed(joint), biases(joint)
    inner = nodes.upstream_of([call for group in calls.values() for call in group], joint.graph)
    sizes = {index: nodes.nbytes(node) for node, index in joint.trainable.items()}
    layers, matched = [], set()
    for node in reversed(joint.graph.nodes):
        if operator_name(node) not in ("mm", "bmm", "_grouped_mm") or not feeds.get(node):
            continue
        # Learned queries and a hypernetwork's output look like weights, with biases behind them.
        if not exact.isdisjoint(feeds[node]):
            continue
        left, right = nodes.matrices(node)
        flipped = right in joint.backward
        if flipped == (left in joint.backward):
            continue
        y, x = unwrap(left).T, unwrap(right)
        if flipped:
            y, x = x, y
        candidates = [
            (call, activation)
            for call, (activation, weights) in calls.get(uncast(x, lossy=True), {}).items()
            if feeds[node] <= weights
        ]
        if not candidates:
            continue
        call, activation = next((c for c in candidates if c[0] not in matched), candidates[0])
        if uncast(activation) != uncast(x):
            # A custom function quantises the input in one pass only. The gradient is backward's.
            activation = x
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
            x, weight = (unwrap(left), right) if right in joint.weights else (unwrap(right).T, left)
            calls[uncast(x, lossy=True)][node] = x, joint.weights[weight]
    return calls


def _column_sums(y: Matrix, feeds: dict[Node, frozenset[int]]) -> tuple[Node, ...]:
    if y.transposed or len(nodes.shape(y.node)) != 2:
        return ()
    return tuple(
        user
        for user in y.node.users
        if operator_name(user) == "sum" and user.args[1:2] == ([0],) and feeds.get(user)
    )
