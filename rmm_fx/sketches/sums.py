"""Sums over a matrix, in a precision that neither overflows nor rounds them away."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the precision that sums are taken in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def row_squares(x: Tensor) -> Tensor:
    """The squared norm of each row."""
    return widen(torch.linalg.vector_norm(x, dim=1, dtype=_roomy(x))).square()


def column_sums(x: Tensor) -> Tensor:
    return widen(x.sum(0, dtype=_roomy(x)))


def _roomy(x: Tensor) -> torch.dtype:
    # torch sums bf16 in fp32 anyway, and asking it to would first copy the whole tensor.
    return torch.float32 if x.dtype == torch.float16 else x.dtype
