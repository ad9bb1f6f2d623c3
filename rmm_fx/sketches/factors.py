"""The two short matrices whose product estimates a weight gradient, and their precision."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx.sketches.sums import row_squares


@dataclass(frozen=True)
class Factors:
    """`lefts[j].T @ right` estimates the gradient of layer j."""

    lefts: list[Tensor]
    right: Tensor
    column_sums: list[Tensor] | None = None
    drawn: Tensor | None = None


def cast_for_matmul(
    lefts: list[Tensor],
    right: Tensor,
    dtype: torch.dtype,
    sizes: tuple[Tensor, Tensor] | None = None,
) -> tuple[list[Tensor], Tensor]:
    """`sizes` are the row norms of both sides, if known.

    In fp16 a large row first passes some of its size to its partner, which keeps their product.
    """
    if dtype == torch.float16:
        if sizes is None:
            sizes = (
                torch.stack([row_squares(left) for left in lefts]).sum(0).sqrt(),
                row_squares(right).sqrt(),
            )
        tilt = ((sizes[0] + 1) / (sizes[1] + 1)).sqrt()[:, None]
        lefts, right = [left / tilt for left in lefts], right * tilt
    return [left.to(dtype) for left in lefts], right.to(dtype)
