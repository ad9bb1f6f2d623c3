"""The part of `X` that is kept exactly: a centre, and a few principal directions.

With a centre `m`, directions `V` and coordinates `C = (X - 1 m) V^T`,

    X = 1 m + C V + R,    Y^T X = (Y^T 1) m + (Y^T C) V + Y^T R,

and only the last term is sketched. The first two ride along as extra rows of the same matmul.
`m` and `V` come from a fixed subsample of the rows, so they are independent of `S`. Any choice of
them leaves the estimate unbiased; a good one lowers its variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx.sketches.opaque import opaque_on_cpu
from rmm_fx.sketches.sums import widen

# What forward keeps of an activation, by name.
Summary = dict[str, Tensor]

_CENTRE_ROWS = 64
_DIRECTION_ROWS = 512
# A prime step spreads the subsample over every position of every sequence.
_STEP = 7919


@dataclass(frozen=True)
class Basis:
    center: bool = True
    rank: int = 0

    def of(self, x: Tensor, squares: Tensor | None = None) -> Summary:
        """`m`, `V` and `C`, as far as they are wanted. `squares` are the squared row norms."""
        summary = {"centre": centre(x, squares)} if self.center else {}
        if self.rank:
            found = directions(x, summary.get("centre"), min(self.rank, int(x.shape[1])))
            coordinates = widen(_safe_product(x, found.T))
            if self.center:
                coordinates = coordinates - summary["centre"] @ found.T
            if x.dtype != torch.float16:
                coordinates = coordinates.to(x.dtype)
            summary |= {"directions": found, "coordinates": coordinates}
        return summary


def exact_rows(
    summary: Summary, output_grads: Sequence[Tensor], sums: list[Tensor] | None
) -> tuple[list[Tensor], Tensor]:
    """`[1 C]^T Y` for each layer, and `[m; V]`. `sums` are the column sums of each `Y`."""
    lefts = []
    for index, y in enumerate(output_grads):
        parts = [sums[index][None]] if sums and "centre" in summary else []
        if "directions" in summary:
            parts.append(widen(_safe_product(summary["coordinates"].T, y)))
        lefts.append(_joined(parts))
    return lefts, _joined([summary[name] for name in ("centre", "directions") if name in summary])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _safe_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the narrower of their types, unless that is fp16, which it could overflow."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    dtype = torch.float32 if dtype == torch.float16 else dtype
    return a.to(dtype) @ b.to(dtype)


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
