"""The two short matrices whose product estimates a weight gradient, and their precision."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx.sketches.sums import row_norms


@dataclass(frozen=True)
class Factors:
    """`lefts[j].T @ right` estimates the gradient of layer j."""

    lefts: list[Tensor]
    right: Tensor
    column_sums: list[Tensor] | None = None
    drawn: Tensor | None = None

    @property
    def gradients(self) -> list[Tensor]:
        return [left.T @ self.right for left in self.lefts]


@dataclass(frozen=True)
class Products:
    """Each layer's estimate, from factors that never leave an operator."""

    gradients: list[Tensor]
    column_sums: None = None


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
            each = torch.stack([row_norms(left) for left in lefts], 1)
            sizes = row_norms(each), row_norms(right)
        tilt = ((sizes[0] + 1) / (sizes[1] + 1)).sqrt()[:, None]
        lefts, right = [left / tilt for left in lefts], right * tilt
    return [left.to(dtype) for left in lefts], right.to(dtype)
