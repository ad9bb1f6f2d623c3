"""The part of `X` that is kept exactly: a centre, and a few principal directions.

Both come from a fixed subsample of the rows, so they are independent of `S`. Any choice of them
leaves the estimate unbiased; a good one lowers its variance.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rmm_fx.sketches.opaque import opaque_on_cpu
from rmm_fx.sketches.sums import widen

_CENTRE_ROWS = 64
_DIRECTION_ROWS = 512
# A prime step spreads the subsample over every position of every sequence.
_STEP = 7919


def _subsample(x: Tensor, count: int) -> Tensor:
    return (torch.arange(count, device=x.device) * _STEP + 1) % x.shape[0]


@opaque_on_cpu
def centre(x: Tensor, squares: Tensor | None) -> Tensor:
    """A 1 x d mean, with each row weighted by 1 / norm. `squares` are the squared norms, if known.

    Language models have a few rows thousands of times larger than the rest. One of them in a plain
    mean would add far more variance than centring removes.
    """
    chosen = _subsample(x, _CENTRE_ROWS)
    sample = widen(x[chosen])
    squares = sample.square().sum(1) if squares is None else squares[chosen]
    weights = torch.where(squares > 0, squares.rsqrt(), 0)[:, None].expand_as(sample)
    return (sample * weights).sum(0, keepdim=True) / weights.sum(0, keepdim=True).clamp(min=1e-30)


@torch.library.custom_op("rmm_fx::directions", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def directions(x: Tensor, mean: Tensor | None, rank: int) -> Tensor:
    """`rank` orthonormal rows near the top principal directions, with no host synchronisation."""
    sample = widen(x[_subsample(x, max(_DIRECTION_ROWS, rank))])
    if mean is not None:
        sample = sample - mean
    # Unit rows, for the reason given in `centre`.
    sample = torch.nn.functional.normalize(sample, dim=1)
    with torch.autocast(x.device.type, enabled=False):
        found = sample[:rank].T
        for _ in range(2):
            found = sample.T @ (sample @ found)
        return torch.linalg.qr(found).Q.T.contiguous()


@directions.register_fake
def _(x: Tensor, mean: Tensor | None, rank: int) -> Tensor:
    return widen(x.new_empty(rank, x.shape[1]))
