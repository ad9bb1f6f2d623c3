"""Importance sampling of rows, as plain tensor code. `kernels` has the same in Triton."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from rmm_fx.sketches.opaque import opaque_on_cpu
from rmm_fx.sketches.randomness import WORD, random_words
from rmm_fx.sketches.sums import column_sums, row_squares

NEWTON_STEPS = 3
# Rounding must never push the sum of the probabilities past the k slots.
HEADROOM = 1 - 1e-4
# A zero row of X is not zero once centred, so no row may score below this share of |m|^2.
CENTRE_SHARE = 0.25


@opaque_on_cpu
def moments(output_grads: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Squared row norms, one row for each of the gradients; and their column sums, side by side."""
    squares = torch.stack([row_squares(y) for y in output_grads])
    return squares, torch.cat([column_sums(y) for y in output_grads])


def _empty_draw(
    x_sizes: Tensor, centre: Any, y_squares: Tensor, k: int, spare: int, seed: Tensor, stream: int
) -> tuple[Tensor, Tensor]:
    return seed.new_empty(k + spare), x_sizes.new_empty(k + spare)


@functools.partial(opaque_on_cpu, fake=_empty_draw)
def draw(
    x_sizes: Tensor,
    centre: Tensor | None,
    y_squares: Tensor,
    k: int,
    spare: int,
    seed: Tensor,
    stream: int,
) -> tuple[Tensor, Tensor]:
    """Draw at most k distinct rows, in order, with probability `min(1, c |x_i| |y_i|)`.

    `x_sizes` are the rows' root mean squares.
    Returns k + `spare` row numbers and their weights, 1 / probability. Unused slots have weight 0.
    If any input is not finite, every weight is NaN.
    """
    rows = x_sizes.shape[0]
    x_squares = x_sizes.square()
    if centre is not None:
        x_squares = x_squares + CENTRE_SHARE * centre.square().mean()
    totals = y_squares.sum(1, keepdim=True)
    # Layers that share a draw count equally, whatever the scale of their gradients.
    y_share = (y_squares / torch.where(totals > 0, totals, 1)).sum(0)
    scores = (x_squares.sqrt() * y_share.sqrt()).float()
    poison = 0 * (totals.sum() + scores.sum())

    # Newton's method approaches c from below, so stopping early only leaves slots unused.
    target = k * HEADROOM
    c = target / scores.sum()
    for _ in range(NEWTON_STEPS):
        capped = scores * c >= 1
        c = torch.fmax(c, (target - capped.sum()) / torch.where(capped, 0, scores).sum())
    drawable = scores > 0
    probability = torch.where(drawable.sum() <= k, 1, (scores * c).clamp(max=1))

    # Systematic sampling in fixed point: a row is drawn if its span holds one of k evenly spaced
    # marks. In integers its chance is exactly span / WORD, however many rows come before it.
    spans = torch.where(drawable, (probability.nan_to_num(0) * WORD).long().clamp(min=1), 0)
    slots = torch.arange(k + spare, device=seed.device)
    # A shift, because Inductor would fold a product into its 32-bit index arithmetic.
    marks = (slots << 32) + random_words(seed, stream)
    drawn = torch.searchsorted(spans.cumsum(0), marks, right=True)
    used = (drawn < rows) & (slots < k)
    drawn = torch.where(used, drawn, rows - 1)
    return drawn, (torch.where(used, WORD / spans[drawn], 0) + poison).to(x_sizes.dtype)
