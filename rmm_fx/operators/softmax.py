"""The cross-entropy of a chunk of logits, and its gradient in their place.

For a row `u` with the label `y`, class weights `w`, smoothing `e` and V classes:

    z = cap tanh(u), or u with no cap
    t = (1 - e) w_y onehot(y) + e w / V
    loss = -t . log softmax(z)
    d loss / d z = sum(t) softmax(z) - t
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rmm_fx.sketches import opaque
from rmm_fx.sketches.sums import widen

# A CPU takes this many logits at a time, so that each step finds them in its cache.
_CPU_ENTRIES = 2**20
# Any other device without the kernel takes a chunk in this many parts, to bound their fp32 copies.
_PARTS = 8


class Criterion(NamedTuple):
    """What is the same for every row. The tensors are in fp32 or wider."""

    cap: Tensor | None
    class_weights: Tensor | None
    smoothing: float


def row_losses(
    logits: Tensor, labels: Tensor, factors: Tensor | None, criterion: Criterion
) -> Tensor:
    """Each row's loss. With `factors`, a row's gradient times its factor overwrites its logits."""
    if opaque.has_kernels(logits):
        from rmm_fx.operators import softmax_kernel

        with torch.cuda.device(logits.device):
            return softmax_kernel.row_losses(logits, labels, factors, *criterion)
    rows = _CPU_ENTRIES // logits.shape[1] if logits.is_cpu else len(logits) // _PARTS
    rows = max(rows, torch.get_num_threads())
    parts = [slice(start, start + rows) for start in range(0, len(logits), rows)]
    return torch.cat(
        [
            _plain(
                logits[part], labels[part], None if factors is None else factors[part], criterion
            )
            for part in parts
        ]
    )


def _plain(logits: Tensor, labels: Tensor, factors: Tensor | None, criterion: Criterion) -> Tensor:
    cap, class_weights, smoothing = criterion
    z, labels = widen(logits), labels[:, None]
    if cap is not None:
        slopes = z.tanh_().square().neg_().add_(1).mul_(cap)
        z.mul_(cap)
    log_p = torch.log_softmax(z, 1, out=z)
    weights = z.new_ones(()).expand(z.shape[1]) if class_weights is None else class_weights
    # The two terms of `t`.
    own, spread = (1 - smoothing) * weights[labels], weights * smoothing / len(weights)
    losses = -(own * log_p.gather(1, labels))[:, 0]
    if smoothing:
        losses -= log_p @ spread
    if factors is not None:
        factors = factors[:, None]
        gradient = log_p.exp_().mul_(factors * (own + spread.sum()))
        gradient.scatter_add_(1, labels, -factors * own)
        if smoothing:
            gradient.addcmul_(factors, spread, value=-1)
        if cap is not None:
            gradient.mul_(slopes)
        logits.copy_(gradient)
    return losses
