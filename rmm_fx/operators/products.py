"""Products of 16-bit matrices with a result in fp32, by the quickest way that a device has."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from rmm_fx.sketches.sums import widen

# Where a matmul cannot add to a wider matrix, it goes through a buffer of about this many entries.
_BUFFER_ENTRIES = 2**22


def unbounded_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in fp32 if they are in fp16, whose range the result may leave."""
    if left.dtype != torch.float16:
        return left @ right
    if _has_wide_matmul(left.device, left.dtype, adding=False):
        return torch.mm(left, right, out_dtype=torch.float32)
    return widen(left) @ widen(right)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to a sum in fp32 or wider, in place. None starts a sum."""
    if left.element_size() > 2:
        return left @ right if total is None else total.addmm_(left, right)
    if _has_wide_matmul(left.device, left.dtype, adding=True):
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    rows = max(_BUFFER_ENTRIES // right.shape[1], 1)
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += unbounded_product(factor, right)
    return total


@functools.cache
def _has_wide_matmul(device: torch.device, dtype: torch.dtype, adding: bool) -> bool:
    """It depends on the card, on the vendor's library and on torch's version, so it is tried."""
    if device.type != "cuda":
        return False
    factor = torch.zeros(8, 8, dtype=dtype, device=device)
    try:
        total = torch.mm(factor, factor, out_dtype=torch.float32)
        if adding:
            torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True
