"""Triton kernels that read whole rows: their sizes, their centre and their column sums."""

# No `from __future__ import annotations` here: Triton reads `tl.constexpr` from the annotations.
import torch
import triton
import triton.language as tl

from rmm_fx.sketches import basis, sizes

TILE_ROWS = tl.constexpr(32)
CHECKED_ROWS = tl.constexpr(32)
CENTRE_COLUMNS = tl.constexpr(64)
_TILE_COLUMNS = tl.constexpr(256)
_CENTRE_ROWS = tl.constexpr(basis.CENTRE_ROWS)
_STEP = tl.constexpr(basis.SUBSAMPLE_STEP)
_LEAST_TRUSTED = tl.constexpr(sizes.least_trusted(torch.float32))
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
# A scale between these has a reciprocal in fp32's normal range.
_LEAST_SCALE, _MOST_SCALE = tl.constexpr(2.0**-120), tl.constexpr(2.0**120)


@triton.jit
def sizes_of(
    starts: tl.tensor,
    wanted: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The sizes of the `wanted` rows that begin at the pointers `starts`, in one pass.

    Each row is scaled by its largest entry so far. Unless `sums` is None, column sums go there.
    """
    scale = tl.full(starts.shape, _LEAST_SCALE, tl.float32)
    total = tl.zeros(starts.shape, tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        inside = wanted[:, None] & (column < width)[None, :]
        offset = column.to(tl.int64) * stride
        values = tl.load(starts[:, None] + offset[None, :], inside, 0.0).to(tl.float32)
        larger = tl.maximum(scale, tl.minimum(tl.max(tl.abs(values), 1), _MOST_SCALE))
        inverse = 1 / larger
        shrink, scaled = scale * inverse, values * inverse[:, None]
        total = total * shrink * shrink + tl.sum(scaled * scaled, 1)
        scale = larger
        if sums is not None:
            tl.store(sums + column, tl.sum(values, 0), column < width)
    return scale * tl.sqrt(total / tl.maximum(width, 1))


@triton.jit(do_not_specialize=["rows"])
def check_sizes(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    norms: tl.tensor,
    result: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64) * CHECKED_ROWS + tl.arange(0, CHECKED_ROWS)
    norm = tl.load(norms + row, row < rows, 1.0)
    size = norm / tl.sqrt(width * 1.0)
    doubtful = (norm < _LEAST_TRUSTED) | (norm > _LARGEST)
    if tl.max(doubtful.to(tl.int32)) > 0:
        again = sizes_of(x + row * row_stride, doubtful, width, column_stride, None, _TILE_COLUMNS)
        size = tl.where(doubtful, again, size)
    tl.store(result + row, size, row < rows)


@triton.jit(do_not_specialize=["rows"])
def weighted_mean(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    known_sizes: tl.tensor,
    result: tl.tensor,
) -> None:
    row = (tl.arange(0, _CENTRE_ROWS).to(tl.int64) * _STEP + 1) % rows
    starts = x + row * row_stride
    if known_sizes is None:
        size = sizes_of(starts, row < rows, width, column_stride, None, _TILE_COLUMNS // 2)
    else:
        size = tl.load(known_sizes + row)
    weight = tl.where(size > 0, tl.min(tl.where(size > 0, size, _LARGEST)) / size, 0.0)
    weight /= tl.maximum(tl.sum(weight), 1.0)
    column = tl.program_id(0).to(tl.int64) * CENTRE_COLUMNS + tl.arange(0, CENTRE_COLUMNS)
    inside = column < width
    values = tl.load(starts[:, None] + column[None, :] * column_stride, inside[None, :], 0.0)
    tl.store(result + column, tl.sum(values.to(tl.float32) * weight[:, None], 0), inside)


@triton.jit(do_not_specialize=["rows"])
def moments(
    y0: tl.tensor,
    row_stride0: tl.tensor,
    column_stride0: tl.tensor,
    width0: tl.tensor,
    y1: tl.tensor,
    row_stride1: tl.tensor,
    column_stride1: tl.tensor,
    width1: tl.tensor,
    y2: tl.tensor,
    row_stride2: tl.tensor,
    column_stride2: tl.tensor,
    width2: tl.tensor,
    rows: tl.tensor,
    all_widths: tl.tensor,
    y_sizes: tl.tensor,
    tile_sums: tl.tensor,
) -> None:
    """One read of each of up to three gradients: row sizes, and column sums of each tile."""
    # Last rows first: they were written last, so they are the ones still in the cache.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    layer = tl.program_id(1)
    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    wanted, sums = row < rows, tile_sums + tile * all_widths
    if layer == 0:
        size = sizes_of(y0 + row * row_stride0, wanted, width0, column_stride0, sums, _TILE_COLUMNS)
    elif layer == 1:
        sums += width0
        size = sizes_of(y1 + row * row_stride1, wanted, width1, column_stride1, sums, _TILE_COLUMNS)
    else:
        sums += width0 + width1
        size = sizes_of(y2 + row * row_stride2, wanted, width2, column_stride2, sums, _TILE_COLUMNS)
    tl.store(y_sizes + layer.to(tl.int64) * rows + row, size, wanted)
