"""Sketches that are chosen before the output gradient is known: `S^T X` replaces `X`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from rmm_fx.sketches.randomness import WORD, first_words, random_words, signs_of
from rmm_fx.sketches.sums import widen

BLOCK_ROWS = 512
_BLOCKS_AT_ONCE = 16


@runtime_checkable
class Projection(Protocol):
    """A random B x k matrix `S` with `E[S S^T] = I`."""

    def project(self, x: Tensor, k: int, key: Tensor) -> Tensor:
        """`S^T x`, k x d, for a B x d `x` with k < B. `S` depends on B, k and `key` alone."""


@dataclass(frozen=True)
class CountSketch:
    """Row j of the sketch is rows j, j + k, j + 2k, ... of `x`, summed with random signs."""

    def project(self, x: Tensor, k: int, key: Tensor, stripes: int | None = None) -> Tensor:
        rows = x.shape[0]
        stripes = (rows + k - 1) // k if stripes is None else stripes
        position = torch.arange(stripes, device=x.device)[:, None] * k + torch.arange(
            k, device=x.device
        )
        signs = signs_of(first_words(key, stripes * k)).view(stripes, k) * (position < rows)
        if isinstance(rows, int) and rows == stripes * k:
            striped = x.reshape(stripes, k, -1)
        else:
            striped = x[position.clamp(max=rows - 1)]
        return (striped * signs[:, :, None]).sum(0)


@dataclass(frozen=True)
class BlockDiagonal:
    """Independent dense blocks: a cost linear in B, and no B x k matrix.

    `blocks(key, first, rows, k)` gives one k x rows matrix `S^T` for each entry of `first`. A block
    may use the `2 * (k + 1) * rows` counters that start at its entry.
    """

    blocks: Callable[[Tensor, Tensor, int, int], Tensor]

    def project(self, x: Tensor, k: int, key: Tensor) -> Tensor:
        parts, row, counter = [], 0, 0
        for count, block_rows, block_k in _layout(x.shape[0], k):
            span = 2 * (block_k + 1) * block_rows
            first = counter + span * torch.arange(count, device=x.device)[:, None, None]
            blocks = widen(x[row : row + count * block_rows]).reshape(count, block_rows, -1)
            sketch = self.blocks(key, first, block_rows, block_k).to(blocks.dtype)
            parts.append((sketch @ blocks).flatten(0, 1))
            row, counter = row + count * block_rows, counter + count * span
        return torch.cat(parts)


def _layout(rows: int, k: int) -> Iterator[tuple[int, int, int]]:
    """Runs of equal blocks, as (count, rows, k), that add up to exactly `rows` and `k`."""
    block_k = min(k, math.ceil(BLOCK_ROWS * k / rows))
    blocks, last_k = divmod(k, block_k)
    last_rows = rows * last_k // k
    block_rows, longer = divmod(rows - last_rows, blocks)
    for count, size in ((longer, block_rows + 1), (blocks - longer, block_rows)):
        for start in range(0, count, _BLOCKS_AT_ONCE):
            yield min(_BLOCKS_AT_ONCE, count - start), size, block_k
    if last_k:
        yield 1, last_rows, last_k


def _counters(first: Tensor, height: int, width: int) -> Tensor:
    return first + torch.arange(height * width, device=first.device).view(height, width)


def gaussian(key: Tensor, first: Tensor, rows: int, k: int) -> Tensor:
    """Independent N(0, 1/k) entries, by the inverse of the normal distribution function."""
    uniform = ((random_words(key, _counters(first, k, rows)) >> 9) + 0.5) / (WORD >> 9)
    return torch.erfinv(2 * uniform - 1) * math.sqrt(2 / k)


def rademacher(key: Tensor, first: Tensor, rows: int, k: int) -> Tensor:
    """Independent entries of +-1/sqrt(k)."""
    return signs_of(random_words(key, _counters(first, k, rows))) / math.sqrt(k)


def dct(key: Tensor, first: Tensor, rows: int, k: int) -> Tensor:
    """k random rows of the orthonormal DCT-II, after random signs."""
    signs, frequency, position = _subsample(key, first, rows, k)
    angle = (frequency * (2 * position + 1) % (4 * rows)) * (math.pi / (2 * rows))
    return torch.where(frequency == 0, 1.0, math.sqrt(2) * angle.cos()) * signs


def dft(key: Tensor, first: Tensor, rows: int, k: int) -> Tensor:
    """k random rows of the DFT in its real orthonormal (Hartley) form, after random signs."""
    signs, frequency, position = _subsample(key, first, rows, k)
    angle = (frequency * position % rows) * (2 * math.pi / rows)
    return (angle.cos() + angle.sin()) * signs


def _subsample(key: Tensor, first: Tensor, rows: int, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Signs over sqrt(k), k distinct frequencies as a column, and the positions as a row."""
    counters = _counters(first, 1, rows)
    shuffled = random_words(key, counters + rows).argsort(dim=-1, stable=True)
    position = torch.arange(rows, device=first.device)
    signs = signs_of(random_words(key, counters))
    return signs / math.sqrt(k), shuffled[..., :k].mT, position
