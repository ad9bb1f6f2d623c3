"""Triton versions of `sampling.moments` and `sampling.draw`: the same arguments and results."""

# No `from __future__ import annotations` here: Triton reads `tl.constexpr` from the annotations.
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from rmm_fx.sketches import sampling

TILE_ROWS = 32
TILE_COLUMNS = 256
DRAW_BLOCK = 4096
DRAW_WARPS = 16


@triton.jit
def _tile_moments(
    y: tl.tensor,
    squares: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    tile: tl.tensor,
) -> None:
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros([ROWS], tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        inside = (row < rows)[:, None] & (column < width)[None, :]
        values = tl.load(y + row[:, None] * width + column[None, :], inside, 0.0).to(tl.float32)
        total += tl.sum(values * values, 1)
        tl.store(sums + column, tl.sum(values, 0), column < width)
    tl.store(squares + row, total, row < rows)


@triton.jit
def _moments(
    y0: tl.tensor,
    y1: tl.tensor,
    y2: tl.tensor,
    squares: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    D0: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Last rows first: they were written last, so they are the ones still in the cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    sums += tile.to(tl.int64) * (D0 + D1 + D2)
    if tl.program_id(1) == 0:
        _tile_moments(y0, squares, sums, rows, D0, ROWS, COLUMNS, tile)
    elif tl.program_id(1) == 1:
        _tile_moments(y1, squares + rows, sums + D0, rows, D1, ROWS, COLUMNS, tile)
    else:
        _tile_moments(y2, squares + 2 * rows, sums + D0 + D1, rows, D2, ROWS, COLUMNS, tile)


@triton_op("rmm_fx::triton_moments", mutates_args=())
def moments(output_grads: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One launch, and one read of each of up to three gradients."""
    ys = [y.contiguous() for y in output_grads]
    rows, absent = ys[0].shape[0], 3 - len(ys)
    widths = [int(y.shape[1]) for y in ys]
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    squares = ys[0].new_empty((len(ys), rows), dtype=torch.float32)
    sums = ys[0].new_empty((tiles, sum(widths)), dtype=torch.float32)
    wrap_triton(_moments)[(tiles, len(ys))](
        *ys, *ys[:1] * absent, squares, sums, rows, *widths, *[0] * absent, TILE_ROWS, TILE_COLUMNS
    )
    return squares, sums.sum(0)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    word = ((word ^ (word >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return word ^ (word >> 15)


@triton.jit
def _sum(
    values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SQUARED: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        part = tl.load(values + at, at < count, 0.0)
        total += part * part if SQUARED else part
    return tl.sum(total)


@triton.jit
def _draw(
    x_sizes: tl.tensor,
    centre: tl.tensor,
    y_squares: tl.tensor,
    seed: tl.tensor,
    scores: tl.tensor,
    drawn: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    slots: tl.tensor,
    counter: tl.tensor,  # not `stream`, which Inductor's launcher has too
    WIDTH: tl.constexpr,
    LAYERS: tl.constexpr,
    CENTRE_SHARE: tl.constexpr,
    HEADROOM: tl.constexpr,
    NEWTON_STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)
    floor = 0.0
    if WIDTH > 0:
        floor = CENTRE_SHARE * _sum(centre, WIDTH, BLOCK, True) / WIDTH
    # A single layer's scale cancels against c.
    total0, total1, total2 = 1.0, 0.0, 0.0
    if LAYERS > 1:
        total0 = _sum(y_squares, rows, BLOCK, False)
        total1 = _sum(y_squares + rows, rows, BLOCK, False)
    if LAYERS > 2:
        total2 = _sum(y_squares + 2 * rows, rows, BLOCK, False)

    mass = tl.zeros([BLOCK], tl.float32)
    count = tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + lane
        inside = row < rows
        share = tl.load(y_squares + row, inside, 0.0)
        if LAYERS > 1:
            share /= tl.where(total0 > 0, total0, 1.0)
            share += tl.load(y_squares + rows + row, inside, 0.0) / tl.where(
                total1 > 0, total1, 1.0
            )
        if LAYERS > 2:
            third = tl.load(y_squares + 2 * rows + row, inside, 0.0)
            share += third / tl.where(total2 > 0, total2, 1.0)
        size = tl.load(x_sizes + row, inside, 0.0)
        score = tl.sqrt(size * size + floor) * tl.sqrt(share)
        tl.store(scores + row, score, inside)
        mass += score
        count += (score > 0).to(tl.int32)
    tl.debug_barrier()
    everything = tl.sum(count) <= k
    total = tl.sum(mass)
    poison = 0.0 * (total0 + total1 + total2 + total)

    target = k * HEADROOM
    c = target / total
    for _ in range(NEWTON_STEPS):
        mass = tl.zeros([BLOCK], tl.float32)
        count = tl.zeros([BLOCK], tl.int32)
        for start in range(0, rows, BLOCK):
            score = tl.load(scores + start + lane, start + lane < rows, 0.0)
            mass += tl.where(score * c >= 1, 0.0, score)
            count += (score * c >= 1).to(tl.int32)
        better = (target - tl.sum(count)) / tl.sum(mass)
        c = tl.where(better > c, better, c)

    key = tl.load(seed)
    low = _mix(key & 0xFFFFFFFF)
    high = _mix(((key >> 32) + low) & 0xFFFFFFFF)
    # Counted from here, a span holds a mark exactly when it crosses a multiple of 2**32.
    end = 0xFFFFFFFF - _mix((_mix((counter + low) & 0xFFFFFFFF) + high) & 0xFFFFFFFF)
    for start in range(0, rows, BLOCK):
        row = start + lane
        score = tl.load(scores + row, row < rows, 0.0)
        probability = tl.where(everything | (score * c >= 1), 1.0, score * c)
        span = tl.where(probability > 0, probability * 4294967296.0, 0.0).to(tl.int64)
        span = tl.where(score > 0, tl.maximum(span, 1), 0)
        ends = end + tl.cumsum(span, 0)
        slot = ((ends - span) >> 32).to(tl.int32)
        hit = ((ends >> 32).to(tl.int32) > slot) & (slot < k)
        tl.store(drawn + slot, row, hit)
        tl.store(weights + slot, 4294967296.0 / span.to(tl.float32) + poison, hit)
        end += tl.sum(span)
    for start in range(tl.minimum(end >> 32, k).to(tl.int32), slots, BLOCK):
        tl.store(drawn + start + lane, rows - 1, start + lane < slots)
        tl.store(weights + start + lane, poison, start + lane < slots)


_tuned_draw = triton.autotune([triton.Config({"BLOCK": DRAW_BLOCK}, num_warps=DRAW_WARPS)], key=[])(
    _draw
)


@triton_op("rmm_fx::triton_draw", mutates_args=())
def draw(
    x_sizes: Tensor,
    centre: Tensor | None,
    y_squares: Tensor,
    k: int,
    spare: int,
    seed: Tensor,
    stream: int,
) -> tuple[Tensor, Tensor]:
    """One launch of one program, which is all that B scores need."""
    drawn, weights = seed.new_empty(k + spare), x_sizes.new_empty(k + spare)
    wrap_triton(_tuned_draw)[(1,)](
        x_sizes.contiguous(),
        x_sizes if centre is None else centre.contiguous(),
        y_squares,
        seed,
        x_sizes.new_empty(x_sizes.shape),
        drawn,
        weights,
        x_sizes.shape[0],
        k,
        k + spare,
        stream,
        0 if centre is None else int(centre.numel()),
        int(y_squares.shape[0]),
        sampling.CENTRE_SHARE,
        sampling.HEADROOM,
        sampling.NEWTON_STEPS,
    )
    return drawn, weights
