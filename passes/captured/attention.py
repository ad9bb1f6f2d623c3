"""On the meta device, give attention the fused form that it has on any real one.

torch writes it out there as two matmuls and a softmax, whose scores would dwarf the rest of a plan.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from rmm_fx import _torch


def fuse_attention_on_meta(module: fx.GraphModule) -> None:
    for inner in filter(lambda child: isinstance(child, fx.GraphModule), module.modules()):
        for node in inner.graph.nodes:  # type: ignore[union-attr]
            if node.target is functional.scaled_dot_product_attention:
                result = _torch.example_value(node)
                node.target = _fused if result.is_meta and result.dim() == 4 else node.target
        inner.recompile()  # type: ignore[operator]


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if query.shape[-1] != value.shape[-1] or getattr(attn_mask, "requires_grad", False):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return flash(query, key, value, dropout_p, is_causal, attn_mask=mask)[0]
