"""Which activations the policy allows in fewer bits.

A rule names layers. An activation follows the rule of the first layer that it feeds, or of the
last layer if it feeds none.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.find.heads import OPERATOR
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.inputs import Inputs
from rmm_fx.passes.graph.joint import Joint


@dataclass(frozen=True)
class Roundable:
    # The fewest bits for each activation that may be rounded at all.
    bits: Mapping[Node, int] = field(default_factory=dict)
    before_a_layer: frozenset[Node] = frozenset()


def find_roundable(joint: Joint, inputs: Inputs) -> Roundable:
    if not (inputs.bits or any(inputs.bits_by_weight.values())):
        return Roundable()
    primals = [n for n in joint.graph.find_nodes(op="placeholder") if not _torch.is_tangent(n)]
    index_of = dict(zip(primals, _torch.input_indices(primals), strict=True))
    layers = _layers(joint, index_of, inputs)
    first: dict[Node, Node] = {}
    for node in reversed(joint.sorted(joint.forward)):
        fed = [user if user in layers else first.get(user) for user in node.users]
        if any(fed):
            first[node] = min(filter(None, fed), key=joint.order.__getitem__)

    # An input with no gradient, such as a table of positions, is the caller's, who still holds it.
    gradients = zip(
        _torch.gradient_indices(joint.graph.output_node(), joint.forward_outputs),
        joint.outputs[joint.forward_outputs :],
        strict=True,
    )
    differentiated = {index for index, gradient in gradients if gradient is not None}
    last = layers[joint.sorted(layers)[-1]] if layers else inputs.bits
    bits = {
        node: layers[first[node]] if node in first else last
        for node in joint.forward - joint.weights.keys() - joint.static
        if nodes.is_tensor(node) and (node not in index_of or index_of[node] in differentiated)
        if not _is_a_gradient(node)
    }
    return Roundable({node: count for node, count in bits.items() if count}, frozenset(first))


def _is_a_gradient(node: Node) -> bool:
    """A chunked head forms its gradients in forward."""
    return operator_name(node) == "getitem" and operator_name(nodes.source(node)) == OPERATOR


def _layers(
    joint: Joint, index_of: Mapping[Node, int | None], inputs: Inputs
) -> dict[Node, int | None]:
    """The convolutions, and the matmuls of an activation with a weight, with their `bits`."""
    by_weight: Mapping[Any, int | None] = inputs.bits_by_weight
    ruled = {node: by_weight[index] for node, index in index_of.items() if index in by_weight}
    layers = {}
    for node in joint.sorted(joint.forward):
        sources = [argument for argument in node.all_input_nodes if argument in ruled]
        if node in joint.weights and sources:
            ruled[node] = ruled[sources[0]]
        elif operator_name(node) == "convolution":
            layers[node] = ruled.get(node.all_input_nodes[1], inputs.bits)
        elif operator_name(node) in nodes.MATMULS:
            for weight in joint.weights.keys() & nodes.matrices(node):
                layers[node] = ruled.get(weight, inputs.bits)
    return layers
