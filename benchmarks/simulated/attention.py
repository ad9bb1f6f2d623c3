"""The fused attention that an H100 would run, and its FLOPs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def choose_fused_kernels() -> torch.library.Library:
    """With no driver torch falls back, silently, on attention that holds every score in memory."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _fused, "AutogradCUDA")
    return library


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
    # cuDNN serves the 16-bit types. The kernel for fp32 broadcasts neither masks nor heads.
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
    if query.dtype == torch.float32:
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def is_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product")


def flops(name: str, arguments: Mapping[str, Any]) -> int:
    """Forward takes two products over the keys, and backward five. A causal mask skips half."""
    products = 5 if name.endswith("backward") else 2
    full = products * 2 * arguments["query"].numel() * arguments["key"].shape[2]
    return full // 2 if arguments.get("is_causal") else full
