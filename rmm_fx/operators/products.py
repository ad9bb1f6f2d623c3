"""A head's matmuls. In 16 bits they reach fp32 results by the quickest way that a device has."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rmm_fx.sketches.sums import widen

# Where a matmul cannot add to a wider matrix, it goes through a buffer of about this many entries.
_BUFFER_ENTRIES = 2**22


def summed_linears(xs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`sum_k xs[k] @ weights[k].T + bias`, in one buffer."""
    total = torch.nn.functional.linear(xs[0], weights[0], bias)
    for x, weight in zip(xs[1:], weights[1:], strict=True):
        total.addmm_(x, weight.T)
    return total


def unbounded_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in fp32 if they are in fp16, whose range the result may leave."""
    if left.dtype != torch.float16:
        return left @ right
    if _has_wide_matmul(left.device, left.dtype, adding=False):
        return torch.mm(left, right, out_dtype=torch.float32)
    return widen(left) @ widen(right)


class ProductSum:
    """A sum of products in fp32 or wider, whose result has the type `dtype`.

    A result in 16 bits lends its memory to the first half of the sum. So the two together take no
    more than the sum alone.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self._result, self._started = like.new_empty(like.shape, dtype=dtype), False
        self._parts = [self._result]
        if dtype.itemsize < 4:
            half, width = len(like) // 2, like.shape[1]
            lent = self._result.view(-1)[: 2 * half * width].view(torch.float32).view(half, width)
            self._parts = [lent, lent.new_empty(len(like) - half, width)]

    def add(self, left: Tensor, right: Tensor) -> None:
        for part, factor in zip(self._parts, left.split([*map(len, self._parts)]), strict=True):
            _add_product(part, factor, right, keep=self._started)
        self._started = True

    def result(self) -> Tensor:
        if len(self._parts) > 1:
            lent, other = self._parts
            self._result[: len(lent)] = lent.to(self._result.dtype)
            self._result[len(lent) :] = other
        return self._result


def _add_product(total: Tensor, left: Tensor, right: Tensor, keep: bool) -> None:
    """Unless it is to `keep` them, `total` has no values yet."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(keep))
    elif total.dtype == torch.float32 and _has_wide_matmul(left.device, left.dtype, adding=True):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(keep), out=total)
    else:
        rows = max(_BUFFER_ENTRIES // right.shape[1], 1)
        for part, factor in zip(total.split(rows), left.split(rows), strict=True):
            (part.add_ if keep else part.copy_)(unbounded_product(factor, right))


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
