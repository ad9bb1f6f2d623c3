"""The estimate of `Y^T X`, in two halves: what forward keeps, and what backward makes of it.

With a centre `m`, directions `V` and coordinates `C = (X - 1 m) V^T`,

    X = 1 m + C V + R,    Y^T X = (Y^T 1) m + (Y^T C) V + Y^T R,

and only the last term is sketched. The first two ride along as extra rows of the same matmul.
The joint pass traces these functions; the FX pass and the diagnostics call them.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches import basis, sampling, storage, table
from rmm_fx.sketches.projections import CountSketch
from rmm_fx.sketches.sums import column_sums, row_squares, widen

Summary = dict[str, Tensor]

# How many layers can share one draw: the query, key and value projections.
MOST_SHARERS = 3


@dataclass(frozen=True)
class Settings:
    """How one layer's weight gradient is estimated."""

    sketch: str = table.AUTO
    ratio: float = 4
    min_rows: int = 64
    center: bool = True
    rank: int = 0

    @property
    def thinning(self) -> float:
        """B / k for a large batch."""
        return self.ratio

    def rows_kept(self, rows: int) -> int:
        """k for a batch of `rows` rows, which may be symbolic."""
        top, bottom = Fraction(min(self.thinning, 2**30)).limit_denominator(1000).as_integer_ratio()
        share = (rows * bottom + top - 1) // top
        return _torch.clamp_size(share, min(self.min_rows, 2**30), rows)


@dataclass(frozen=True)
class Compact(Settings):
    """What `auto` saves where an input cannot be rebuilt: twice the rows, in 8 bits.

    That takes the bytes of a 16-bit sketch at `ratio`, and has about the variance of `importance`.
    """

    @classmethod
    def like(cls, settings: Settings) -> Compact:
        return cls(**{**vars(settings), "sketch": table.COUNTSKETCH})

    @property
    def thinning(self) -> float:
        return max(self.ratio / 2, 1)


@dataclass(frozen=True)
class Factors:
    """`lefts[j].T @ right` estimates the gradient of layer j."""

    lefts: list[Tensor]
    right: Tensor
    column_sums: list[Tensor] | None = None
    drawn: Tensor | None = None


def summarise(x: Tensor, settings: Settings, seed: Tensor, stream: int) -> Summary:
    """All that backward needs of the B x d activation, bar the rows that `importance` draws."""
    kept: Summary = {}
    sampled = settings.sketch == table.IMPORTANCE
    if sampled:
        kept["squares"] = row_squares(x)
    if settings.center:
        kept["centre"] = basis.centre(x, kept.get("squares"))
    if settings.rank:
        _add_directions(kept, x, min(settings.rank, int(x.shape[1])))
    if sampled:
        return kept

    kept["key"] = seed + stream
    sketch = _project(x, settings, kept["key"])
    if settings.center:
        ones = x.new_ones(x.shape[0], 1)
        sketch = sketch - _project(ones, settings, kept["key"]) * kept["centre"]
    if settings.rank:
        sketch = sketch - _project(kept["coordinates"], settings, kept["key"]) @ kept["directions"]
    if isinstance(settings, Compact):
        return kept | storage.in_eight_bits(sketch, kept["key"], settings.min_rows, x)
    return kept | storage.in_type_of(sketch, x)


@functools.cache
def summary_bytes(rows: int, width: int, dtype: torch.dtype, settings: Settings) -> int:
    """The bytes that `summarise` keeps of such an activation."""
    x = torch.empty(rows, width, dtype=dtype, device="meta")
    kept = summarise(x, settings, x.new_empty((), dtype=torch.int64), 0)
    return sum(tensor.nbytes for tensor in kept.values())


def factorise(
    kept: Summary,
    output_grads: Sequence[Tensor],
    take_rows: Callable[[Tensor], Tensor],
    settings: Settings,
    seed: Tensor,
    stream: int,
) -> Factors:
    """The short factors of each layer's gradient. `take_rows(indices)` gives those rows of `X`."""
    if settings.sketch == table.IMPORTANCE:
        return _sampled(kept, output_grads, take_rows, settings, seed, stream)
    lefts = [_project(y, settings, kept["key"]) for y in output_grads]
    right = storage.restore(kept)
    sums = [column_sums(y) for y in output_grads] if settings.center else None
    dtype = output_grads[0].dtype
    lefts, right = _narrow(lefts, right, dtype)
    if settings.center or settings.rank:
        exact_lefts, exact_right = _narrow(*_exact_rows(kept, output_grads, sums), dtype)
        lefts = [torch.cat(pair) for pair in zip(lefts, exact_lefts, strict=True)]
        right = torch.cat([right, exact_right])
    return Factors(lefts, right, sums)


def _sampled(
    kept: Summary,
    output_grads: Sequence[Tensor],
    take_rows: Callable[[Tensor], Tensor],
    settings: Settings,
    seed: Tensor,
    stream: int,
) -> Factors:
    x_squares, dtype = kept["squares"], output_grads[0].dtype
    k = settings.rows_kept(x_squares.shape[0])
    spare = settings.center + (kept["directions"].shape[0] if settings.rank else 0)
    moments, draw = _sampling_steps(output_grads[0])
    y_squares, all_sums = moments(list(output_grads))
    sums = list(all_sums.split([y.shape[1] for y in output_grads]))
    floor = None if settings.rank else kept.get("centre")
    drawn, weights = draw(x_squares, floor, y_squares, k, spare, seed, stream)

    right = widen(take_rows(drawn))
    if settings.center:
        right = right - kept["centre"]
    if settings.rank:
        right = right - widen(kept["coordinates"][drawn]) @ kept["directions"]
    lefts = [y[drawn] * weights[:, None] for y in output_grads]
    sizes = weights * y_squares[:, drawn].sum(0).sqrt(), x_squares[drawn].sqrt()
    lefts, right = _narrow(lefts, right, dtype, sizes)
    if spare:
        # Filling spare slots, unlike concatenating, keeps each gather a single kernel.
        exact_lefts, exact_right = _narrow(*_exact_rows(kept, output_grads, sums), dtype)
        slot = torch.arange(k + spare, device=drawn.device) - k

        def fill(rows: Tensor, exact: Tensor) -> Tensor:
            return torch.where(
                slot[:, None] < 0, rows, exact[slot.clamp(min=0)] if spare > 1 else exact
            )

        lefts = [fill(*pair) for pair in zip(lefts, exact_lefts, strict=True)]
        right = fill(right, exact_right)
    return Factors(lefts, right, sums, drawn)


def _add_directions(kept: Summary, x: Tensor, rank: int) -> None:
    centre = kept.get("centre")
    directions = kept["directions"] = basis.directions(x, centre, rank)
    coordinates = widen(_safe_product(x, directions.T))
    if centre is not None:
        coordinates = coordinates - centre @ directions.T
    kept["coordinates"] = coordinates if x.dtype == torch.float16 else coordinates.to(x.dtype)
    if "squares" in kept:
        whole = kept["squares"] if centre is None else (x - centre).square().sum(1)
        # The difference can cancel to nothing while the rounded residual is not zero.
        kept["squares"] = torch.maximum(whole - coordinates.square().sum(1), 1e-2 * whole) + 1e-12


def _exact_rows(
    kept: Summary, output_grads: Sequence[Tensor], sums: list[Tensor] | None
) -> tuple[list[Tensor], Tensor]:
    """`[1 C]^T Y` for each layer, and `[m; V]`."""
    lefts = []
    for index, y in enumerate(output_grads):
        parts = [sums[index][None]] if sums and "centre" in kept else []
        if "directions" in kept:
            parts.append(widen(_safe_product(kept["coordinates"].T, y)))
        lefts.append(_joined(parts))
    return lefts, _joined([kept[name] for name in ("centre", "directions") if name in kept])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _safe_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the narrower of their types, unless that is fp16, which it could overflow."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    dtype = torch.float32 if dtype == torch.float16 else dtype
    return a.to(dtype) @ b.to(dtype)


def _narrow(
    lefts: list[Tensor],
    right: Tensor,
    dtype: torch.dtype,
    sizes: tuple[Tensor, Tensor] | None = None,
) -> tuple[list[Tensor], Tensor]:
    """Cast the factors for the matmul. `sizes` are the row norms of both sides, if known.

    In fp16 a large row first passes some of its size to its partner, which keeps their product.
    """
    if dtype == torch.float16:
        if sizes is None:
            sizes = (
                torch.stack([row_squares(left) for left in lefts]).sum(0).sqrt(),
                row_squares(right).sqrt(),
            )
        tilt = ((sizes[0] + 1) / (sizes[1] + 1)).sqrt()[:, None]
        lefts, right = [left / tilt for left in lefts], right * tilt
    return [left.to(dtype) for left in lefts], right.to(dtype)


def _project(x: Tensor, settings: Settings, key: Tensor) -> Tensor:
    rows = x.shape[0]
    k = settings.rows_kept(rows)
    if settings.sketch != table.COUNTSKETCH:
        return table.project(x, k, key, settings.sketch)
    # Traced, so that Inductor fuses it. Where the row count varies, a fixed number of stripes
    # spares the guards that a symbolic one brings.
    stripes = (
        None if isinstance(rows, int) or settings.thinning > 64 else math.ceil(settings.thinning)
    )
    return CountSketch().project(x, k, key, stripes)


def uses_triton() -> bool:
    """The kernels have not yet run inside a compiled graph, so they are opt-in."""
    return os.environ.get("RMM_FX_TRITON") == "1"


def _sampling_steps(y: Tensor) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if y.is_cuda and y.dtype != torch.float64 and uses_triton():
        from rmm_fx.sketches import kernels

        return kernels.moments, kernels.draw
    return sampling.moments, sampling.draw
