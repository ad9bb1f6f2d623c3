"""The size of a row: its root mean square, for entries anywhere in their type's range.

A size is never larger than the row's largest entry. But squares in fp32 overflow for entries above
1e19, and vanish below 1e-23. So the quick norms are checked, and a row whose norm is in doubt is
read again and scaled before it is squared.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rmm_fx.sketches.opaque import with_kernel
from rmm_fx.sketches.sums import row_norms, widen

_ROWS_AT_ONCE = 1024


def least_trusted(dtype: torch.dtype) -> float:
    """Above this norm, squares that vanished cannot have mattered. It is 6e-15 in fp32."""
    return torch.finfo(dtype).tiny ** (3 / 8)


def row_sizes(x: Tensor) -> Tensor:
    # The norms are taken outside the operator, so that Inductor fuses them with what makes `x`.
    return checked_sizes(x, row_norms(x))


def peaks(x: Tensor) -> Tensor:
    return widen(x.abs().amax(1))


def fused_sizes(x: Tensor) -> Tensor:
    """In one pass that Inductor can fuse. A row whose norm is in doubt gets its largest entry."""
    norms = row_norms(x)
    return torch.where(_in_doubt(norms), peaks(x), norms / torch.sym_sqrt(x.shape[1]))


def _in_doubt(norms: Tensor) -> Tensor:
    return (norms < least_trusted(norms.dtype)) | norms.isinf()


def scaled_sizes(x: Tensor) -> Tensor:
    """Always right, but it takes several passes and a copy: for small matrices."""
    x = widen(x)
    peak = x.abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / peak).square().mean(1).sqrt() * peak[:, 0]


def sizes_from(x: Tensor, norms: Tensor, partners: Tensor | None = None) -> Tensor:
    """The sizes, given `row_norms(x)`.

    `partners` are the sizes of the rows that these will multiply. They tell when a norm of zero
    can be believed, which spares a padded batch a second read of its padding.
    """
    sizes = norms / math.sqrt(x.shape[1])
    doubtful = _in_doubt(norms)
    if x.device.type != "cpu":
        # Picking rows out would stall the device. The largest entry is near enough to draw by.
        return torch.where(doubtful, torch.linalg.vector_norm(x, math.inf, dim=1), sizes)
    if not doubtful.any():
        return sizes
    if partners is not None:
        limits = torch.finfo(norms.dtype)
        largest_term = torch.where(doubtful, 0, sizes * partners).max()
        doubtful &= (norms > 0) | (math.sqrt(limits.tiny) * partners >= limits.eps * largest_term)
    for rows in doubtful.nonzero()[:, 0].split(_ROWS_AT_ONCE):
        sizes[rows] = scaled_sizes(x[rows])
    return sizes


@with_kernel(fake=lambda x, norms: norms.new_empty(norms.shape))
def checked_sizes(x: Tensor, norms: Tensor) -> Tensor:
    return sizes_from(x, norms)


def residual_sizes(x: Tensor, sizes: Tensor, summary: dict[str, Tensor]) -> Tensor:
    """The row sizes of `R`, which is what the centre and the directions leave of `X`."""
    # In these units the entries are near 1, and safe to square.
    units = sizes.clamp(min=torch.finfo(sizes.dtype).tiny)[:, None]
    if "centre" in summary:
        units = torch.maximum(units, summary["centre"].abs().amax())
        x = x - summary["centre"]
    whole = (x / units).square().mean(1)
    left = whole - (summary["coordinates"] / units).square().sum(1) / x.shape[1]
    # The difference can cancel to nothing while the rounded residual is not zero.
    return (torch.maximum(left, 1e-2 * whole) + 1e-12).sqrt() * units[:, 0]
