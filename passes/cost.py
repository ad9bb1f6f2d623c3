"""Rough times, in seconds. Only their ratios matter: they rank choices and are never reported."""

from __future__ import annotations

import math

from torch.fx import Node

from rmm_fx._torch import flatten, operator_name
from rmm_fx.passes import machine as machines
from rmm_fx.passes.graph import nodes

_COPIES = {
    *("getitem", "clone", "cat", "constant_pad_nd", "index", "gather", "embedding"),
    *("full", "iota", "arange", "scalar_tensor", "repeat"),
}
_REDUCTIONS = {
    *("sum", "mean", "var_mean", "amax", "any", "prepare_softmax_online"),
    *("_softmax", "native_layer_norm"),
}


def is_light(node: Node) -> bool:
    """Deterministic, and fused by Inductor into whatever reads it."""
    return (
        nodes.is_view(node)
        or nodes.is_pointwise(node)
        or operator_name(node) in _COPIES | _REDUCTIONS
    )


def heavy_time(node: Node) -> float | None:
    """The time of a matmul, convolution or attention; None for any other operator."""
    name = operator_name(node)
    if name in nodes.MATMULS:
        depth = nodes.shape(nodes.matrices(node)[0])[-1]
    elif name == "convolution":
        depth = math.prod(nodes.shape(flatten(node.args)[0][1])[1:])
    elif name.startswith("_scaled_dot_product") and "backward" not in name:
        # Two products over the keys, at about half a matmul's speed.
        depth = 4 * nodes.shape(flatten(node.args)[0][1])[-2]
    elif name == "rmm_fx::project":
        depth = 512
    else:
        return None
    like = node if nodes.is_tensor(node) else nodes.source(node)
    machine = machines.machine_for(nodes.value(like))
    return 2 * math.prod(nodes.shape(like)) * depth / machine.flops + machine.moving(
        nodes.nbytes(like)
    )
