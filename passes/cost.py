"""Rough times, in seconds. Only their ratios matter: they rank choices and are never reported."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from rmm_fx._torch import flatten, operator_name
from rmm_fx.passes import nodes

_COPIES = {
    *("getitem", "clone", "cat", "constant_pad_nd", "index", "gather", "embedding"),
    *("full", "iota", "arange", "scalar_tensor", "repeat"),
}
_REDUCTIONS = {
    *("sum", "mean", "var_mean", "amax", "any", "prepare_softmax_online"),
    *("_softmax", "native_layer_norm"),
}


@dataclass(frozen=True)
class Machine:
    flops: float
    bandwidth: float
    launch: float

    def moving(self, count: float, launches: float = 1) -> float:
        return count / self.bandwidth + launches * self.launch


def machine_for(tensor: torch.Tensor) -> Machine:
    narrow = tensor.element_size() < 4
    if tensor.device.type == "cpu":
        return Machine(600e9 if narrow else 150e9, 15e9, 0)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Machine(600e12 if narrow else 300e12 if tf32 else 50e12, 2.5e12, 5e-6)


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
    machine = machine_for(nodes.value(like))
    return 2 * math.prod(nodes.shape(like)) * depth / machine.flops + machine.moving(
        nodes.nbytes(like)
    )
