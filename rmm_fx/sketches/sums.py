"""Sums over a matrix, in a precision that neither overflows nor rounds them away."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the precision that sums are taken in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def row_norms(x: Tensor) -> Tensor:
    """In one pass, and wrong where the squares leave fp32's range: `sizes` mends that."""
    return widen(torch.linalg.vector_norm(x, dim=1, dtype=_roomy(x)))


def column_sums(x: Tensor) -> Tensor:
    return widen(x.sum(0, dtype=_roomy(x)))


def _roomy(x: Tensor) -> torch.dtype:
    # A CPU sums bf16 in fp32 anyway, and asking it to would first copy the whole tensor.
    if x.dtype == torch.bfloat16 and x.device.type == "cpu":
        return x.dtype
    return torch.promote_types(x.dtype, torch.float32)
