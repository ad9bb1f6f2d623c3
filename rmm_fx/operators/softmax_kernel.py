"""`softmax.row_losses` as one Triton kernel. Importing this imports Triton."""

# No `from __future__ import annotations` here: Triton reads `tl.constexpr` from the annotations.
import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = tl.constexpr(8192)
_WARPS = 16
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def row_losses(
    logits: Tensor,
    labels: Tensor,
    factors: Tensor | None,
    cap: Tensor | None,
    class_weights: Tensor | None,
    smoothing: float,
) -> Tensor:
    """The tensors are contiguous."""
    rows, classes = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    arguments = logits, classes, labels, factors, cap, class_weights, smoothing or None, losses
    cross_entropy_rows[(rows,)](*arguments, num_warps=_WARPS)
    return losses


@triton.jit
def _capped(u: tl.tensor, cap: tl.tensor) -> tl.tensor:
    u = u.to(tl.float32)
    if cap is not None:
        # Near 0 the sigmoid's form of tanh loses digits, and the series does not.
        series = u * (1 - u * u * (1 / 3 - u * u * (2 / 15 - u * u * (17 / 315))))
        u = tl.load(cap) * tl.where(tl.abs(u) < 0.2, series, 2 * tl.sigmoid(2 * u) - 1)
    return u


@triton.jit
def _weights(class_weights: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    weights = inside.to(tl.float32)
    if class_weights is not None:
        weights = tl.load(class_weights + column, inside, 0.0)
    return weights


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor,
    classes: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    cap: tl.tensor,
    class_weights: tl.tensor,
    smoothing: tl.tensor,
    losses: tl.tensor,
) -> None:
    """One row, read twice: for its log-sum-exp, and then for its gradient."""
    row = tl.program_id(0).to(tl.int64)
    start, label = logits + row * classes, tl.load(labels + row)
    own, labelled = _weights(class_weights, label, label >= 0), _capped(tl.load(start + label), cap)
    highest, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    all_weights, weighted = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, classes, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        inside = column < classes
        z = _capped(tl.load(start + column, inside, 0.0), cap)
        if smoothing is not None:
            weights = _weights(class_weights, column, inside)
            all_weights += tl.sum(weights)
            weighted += tl.sum(weights * z)
        z = tl.where(inside, z, -float("inf"))
        higher = tl.maximum(highest, tl.max(z))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(z - higher))
        highest = higher
    log_total = tl.log(total)
    loss, mass = own * (highest - labelled + log_total), own
    if smoothing is not None:
        spread = all_weights * (highest + log_total) - weighted
        loss = (1 - smoothing) * loss + smoothing / classes * spread
        own *= 1 - smoothing
        mass = own + smoothing / classes * all_weights
    tl.store(losses + row, loss)

    if factors is not None:
        factor = tl.load(factors + row)
        # No thread may overwrite the label's logit before all have read it.
        tl.debug_barrier()
        for first in range(0, classes, _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)
            inside = column < classes
            z = _capped(tl.load(start + column, inside, 0.0), cap)
            gradient = mass * tl.exp(z - highest - log_total) - tl.where(column == label, own, 0.0)
            if smoothing is not None:
                gradient -= smoothing / classes * _weights(class_weights, column, inside)
            if cap is not None:
                gradient *= tl.load(cap) - z * z / tl.load(cap)
            tl.store(start + column, factor * gradient, inside)
