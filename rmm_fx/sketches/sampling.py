"""Importance sampling of rows, as plain tensor code. `kernels` has the same in Triton."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rmm_fx.sketches.opaque import with_kernel
from rmm_fx.sketches.randomness import WORD, random_words
from rmm_fx.sketches.sizes import scaled_sizes, sizes_from
from rmm_fx.sketches.sums import column_sums, row_norms

NEWTON_STEPS = 3
# Rounding must never push the sum of the probabilities past the k slots.
HEADROOM = 1 - 1e-4
# A zero row of X is not zero once centred, so no row counts as smaller than this share of `m`.
CENTRE_SHARE = 0.5


def empty_sample(
    x_sizes: Tensor,
    centre: Any,
    output_grads: list[Tensor],
    k: int,
    spare: int,
    seed: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        seed.new_empty(k + spare),
        x_sizes.new_empty(k + spare),
        x_sizes.new_empty(len(output_grads), x_sizes.shape[0]),
        x_sizes.new_empty(sum(y.shape[1] for y in output_grads)),
    )


@with_kernel(fake=empty_sample)
def sample(
    x_sizes: Tensor,
    centre: Tensor | None,
    output_grads: list[Tensor],
    k: int,
    spare: int,
    seed: Tensor,
    stream: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draw at most k distinct rows, in order, with probability `min(1, c |x_i| |y_i|)`.

    Returns k + `spare` row numbers, and their weights, 1 / probability. Unused slots have weight 0,
    and if any input is not finite, every weight is NaN. Then come the gradients' row sizes, one
    row for each gradient, and their column sums, side by side.
    """
    if centre is not None:
        x_sizes = torch.hypot(x_sizes, CENTRE_SHARE * scaled_sizes(centre))
    y_sizes = torch.stack([sizes_from(y, row_norms(y), x_sizes) for y in output_grads])
    # Layers that share a draw count equally, whatever the scale of their gradients.
    scores = _relative(x_sizes[None])[0] * functools.reduce(torch.hypot, _relative(y_sizes))
    drawn, weights = _draw(scores.float(), k, spare, random_words(seed, stream))
    sums = torch.cat([column_sums(y) for y in output_grads])
    return drawn, weights.to(x_sizes.dtype), y_sizes, sums


def _relative(sizes: Tensor) -> Tensor:
    """Each row over its own size, so that products of these stay in range."""
    typical = scaled_sizes(sizes)[:, None]
    return sizes / torch.where(typical == 0, 1, typical)


def _draw(scores: Tensor, k: int, spare: int, offset: Tensor) -> tuple[Tensor, Tensor]:
    rows, total = scores.shape[0], scores.sum()
    # Newton's method approaches c from below, so stopping early only leaves slots unused.
    target = k * HEADROOM
    c = target / total
    for _ in range(NEWTON_STEPS):
        capped = scores * c >= 1
        c = torch.fmax(c, (target - capped.sum().float()) / scores.where(~capped, 0).sum())
    drawable = scores > 0
    probability = torch.where(drawable.sum() <= k, 1, (scores * c).clamp(max=1))

    # Systematic sampling in fixed point: a row is drawn if its span holds one of k evenly spaced
    # marks. In integers its chance is exactly span / WORD, however many rows come before it.
    spans = torch.where(drawable, (probability.nan_to_num(0) * WORD).long().clamp(min=1), 0)
    slots = torch.arange(k + spare, device=scores.device)
    drawn = torch.searchsorted(spans.cumsum(0), slots * WORD + offset, right=True)
    used = (drawn < rows) & (slots < k)
    drawn = torch.where(used, drawn, rows - 1)
    # The last term is NaN if any score is not finite.
    return drawn, torch.where(used, WORD / spans[drawn].float(), 0) + 0 * total
