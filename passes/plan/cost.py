"""Rough times, in seconds. Only their ratios matter: they rank choices and are never reported."""

from __future__ import annotations

import math

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import flatten, operator_name
from rmm_fx.passes import machine
from rmm_fx.passes.graph import nodes

_COPIES = {
    *("getitem", "clone", "cat", "constant_pad_nd", "index", "gather", "embedding"),
    *("full", "iota", "arange", "scalar_tensor", "repeat"),
}
_FUSED_RANDOM = {"inductor_random", "inductor_lookup_seed", "native_dropout"}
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


def is_fused(node: Node) -> bool:
    """Whether Inductor computes it inside the kernels that read it, with no buffer of its own."""
    name = operator_name(node)
    return nodes.is_pointwise(node) or name in _COPIES or name in _FUSED_RANDOM


def can_repeat(node: Node) -> bool:
    """Whether backward may run a matmul, convolution or attention again."""
    # Under CUDA graphs, torch can repeat attention's dropout only from a generator of its own,
    # which `manual_seed` does not reach.
    unrepeatable = nodes.makes_random_numbers(node) and _torch.captures_cuda_graphs()
    return heavy_time(node) is not None and not unrepeatable


def heavy_time(node: Node) -> float | None:
    """The time of a matmul, convolution or attention; None for any other operator."""
    name = operator_name(node)
    attention = name.startswith("_scaled_dot_product") and "backward" not in name
    if not (attention or name in nodes.MATMULS or name == "convolution"):
        return None
    like = nodes.source(node) if attention else node
    if attention:
        # Two products over the keys, at about half a matmul's speed.
        depth = 4 * nodes.shape(flatten(node.args)[0][1])[-2]
    elif name == "convolution":
        depth = math.prod(nodes.shape(flatten(node.args)[0][1])[1:])
    else:
        depth = nodes.shape(nodes.matrices(node)[0])[-1]
    device = machine.machine_for(nodes.value(like))
    flops = 2 * math.prod(nodes.shape(like)) * depth
    return flops / device.flops + device.moving(nodes.nbytes(like))
