"""The Triton kernel that draws the rows. It follows `sampling.sample` step by step."""

# No `from __future__ import annotations` here: Triton reads `tl.constexpr` from the annotations.
import triton
import triton.language as tl

from rmm_fx.sketches import randomness, sampling
from rmm_fx.sketches.row_kernels import TILE_ROWS, sizes_of

WARPS = 16
SUMMED_COLUMNS = tl.constexpr(128)
_SUMMED_TILES = tl.constexpr(32)
_BLOCK = tl.constexpr(2048)
_CENTRE_SHARE = tl.constexpr(sampling.CENTRE_SHARE)
_HEADROOM = tl.constexpr(sampling.HEADROOM)
_NEWTON_STEPS = tl.constexpr(sampling.NEWTON_STEPS)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, randomness.MIX_FACTORS)
_WORD = tl.constexpr(float(randomness.WORD))
_MASK = tl.constexpr(randomness.WORD - 1)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = ((word ^ (word >> 16)) * _FIRST_FACTOR) & _MASK
    word = ((word ^ (word >> 15)) * _SECOND_FACTOR) & _MASK
    return word ^ (word >> 15)


@triton.jit
def _random_word(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    low = _mix(key & _MASK)
    high = _mix(((key >> 32) + low) & _MASK)
    return _mix((_mix((counter + low) & _MASK) + high) & _MASK)


@triton.jit
def _size(vector: tl.tensor, count: tl.tensor) -> tl.tensor:
    only = tl.arange(0, 1)
    return tl.sum(sizes_of(vector + only, only == 0, count, 1, None, _BLOCK))


@triton.jit
def _hypot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    larger = tl.maximum(a, b)
    ratio = tl.minimum(a, b) / _divisor(larger)
    return larger * tl.sqrt(1 + ratio * ratio)


@triton.jit
def _divisor(size: tl.tensor) -> tl.tensor:
    return tl.where(size == 0, 1.0, size)


@triton.jit
def _score(
    x_sizes: tl.tensor,
    centre: tl.tensor,
    width: tl.tensor,
    y_sizes: tl.tensor,
    layers: tl.tensor,
    rows: tl.tensor,
    scores: tl.tensor,
) -> tl.tensor:
    """Write each row's score. Returns 0, or NaN if an input is not finite."""
    floor = _size(centre, width) * _CENTRE_SHARE
    typical_x = _size(x_sizes, rows)
    poison = 0 * floor + 0 * typical_x
    typical_x = _divisor(_hypot(typical_x, floor))
    for layer in range(layers):
        typical_y = _size(y_sizes, rows)
        poison += 0 * typical_y
        for first in range(0, rows, _BLOCK):
            row = first + tl.arange(0, _BLOCK)
            share = tl.load(y_sizes + row, row < rows, 0.0) / _divisor(typical_y)
            score = share * (_hypot(tl.load(x_sizes + row, row < rows, 0.0), floor) / typical_x)
            earlier = tl.load(scores + row, (row < rows) & (layer > 0), 0.0)
            tl.store(scores + row, _hypot(earlier, score), row < rows)
        # The next pass may give a row to another thread.
        tl.debug_barrier()
        y_sizes += rows
    return poison


@triton.jit
def _solve(scores: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The factor c that turns scores into probabilities. It is infinite if all rows fit."""
    target = k * _HEADROOM
    c = 0.0
    drawable = 0
    # The first pass, from c = 0, finds Newton's starting point.
    for _ in range(_NEWTON_STEPS + 1):
        mass = tl.zeros([_BLOCK], tl.float32)
        capped = tl.zeros([_BLOCK], tl.int32)
        positive = tl.zeros([_BLOCK], tl.int32)
        for first in range(0, rows, _BLOCK):
            row = first + tl.arange(0, _BLOCK)
            score = tl.load(scores + row, row < rows, 0.0)
            mass += tl.where(score * c >= 1, 0.0, score)
            capped += (score * c >= 1).to(tl.int32)
            positive += (score > 0).to(tl.int32)
        better = (target - tl.sum(capped)) / tl.sum(mass)
        c = tl.where(better > c, better, c)
        drawable = tl.sum(positive)
    return tl.where(drawable <= k, float("inf"), c)


@triton.jit
def _add_tiles(tile_sums: tl.tensor, rows: tl.tensor, width: tl.tensor, sums: tl.tensor) -> None:
    column = (tl.program_id(0) - 1) * SUMMED_COLUMNS + tl.arange(0, SUMMED_COLUMNS)
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    total = tl.zeros([_SUMMED_TILES, SUMMED_COLUMNS], tl.float32)
    for first in range(0, tiles, _SUMMED_TILES):
        tile = first + tl.arange(0, _SUMMED_TILES).to(tl.int64)
        inside = (tile < tiles)[:, None] & (column < width)[None, :]
        total += tl.load(tile_sums + tile[:, None] * width + column[None, :], inside, 0.0)
    tl.store(sums + column, tl.sum(total, 0), column < width)


# With no argument specialised, one compiled kernel serves every layer and every batch size.
@triton.jit(do_not_specialize=["width", "layers", "rows", "k", "slots", "stream", "all_widths"])
def draw(
    x_sizes: tl.tensor,
    centre: tl.tensor,
    width: tl.tensor,
    y_sizes: tl.tensor,
    layers: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    slots: tl.tensor,
    seed: tl.tensor,
    stream: tl.tensor,
    scores: tl.tensor,
    drawn: tl.tensor,
    weights: tl.tensor,
    tile_sums: tl.tensor,
    all_widths: tl.tensor,
    sums: tl.tensor,
) -> None:
    """Program 0 draws, which is all that B scores need. The others finish the column sums."""
    if tl.program_id(0) > 0:
        _add_tiles(tile_sums, rows, all_widths, sums)
    else:
        poison = _score(x_sizes, centre, width, y_sizes, layers, rows, scores)
        c = _solve(scores, rows, k)
        # Counted from here, a span holds a mark exactly when it crosses a multiple of 2**32.
        end = _random_word(tl.load(seed), stream) ^ _MASK
        for first in range(0, rows, _BLOCK):
            row = first + tl.arange(0, _BLOCK)
            score = tl.load(scores + row, row < rows, 0.0)
            probability = tl.where(score * c >= 1, 1.0, score * c)
            span = tl.where(probability > 0, probability * _WORD, 0.0).to(tl.int64)
            span = tl.where(score > 0, tl.maximum(span, 1), 0)
            ends = end + tl.cumsum(span, 0)
            slot = ((ends - span) >> 32).to(tl.int32)
            hit = ((ends >> 32).to(tl.int32) > slot) & (slot < k)
            tl.store(drawn + slot, row, hit)
            tl.store(weights + slot, 1 / (span.to(tl.float32) / _WORD) + poison, hit)
            end += tl.sum(span)
        for first in range(tl.minimum(end >> 32, k).to(tl.int32), slots, _BLOCK):
            unused = first + tl.arange(0, _BLOCK)
            tl.store(drawn + unused, rows - 1, unused < slots)
            tl.store(weights + unused, poison, unused < slots)
