"""The `importance` estimator: rows drawn in backward, once the output gradient is known."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rmm_fx.sketches import sampling, table
from rmm_fx.sketches.basis import Basis, Summary, exact_rows
from rmm_fx.sketches.estimator import Fixed, TakeRows
from rmm_fx.sketches.factors import Factors, cast_for_matmul
from rmm_fx.sketches.sums import row_squares, widen


@dataclass(frozen=True)
class Sampled:
    rows: Fixed
    basis: Basis

    sketch = table.IMPORTANCE
    reads_rows = True
    # The query, key and value projections.
    most_layers = 3

    @property
    def matmul_rows(self) -> Fixed:
        return self.rows

    def summarise(self, x: Tensor, seed: Tensor, stream: int) -> Summary:
        squares = row_squares(x)
        summary = self.basis.of(x, squares)
        if self.basis.rank:
            whole = (x - summary["centre"]).square().sum(1) if self.basis.center else squares
            left = whole - widen(summary["coordinates"]).square().sum(1)
            # The difference can cancel to nothing while the rounded residual is not zero.
            squares = torch.maximum(left, 1e-2 * whole) + 1e-12
        # Unlike a norm, a root mean square is never larger than the row's largest entry.
        return summary | {"sizes": (squares / x.shape[1]).sqrt()}

    def factorise(
        self,
        summary: Summary,
        output_grads: Sequence[Tensor],
        take_rows: TakeRows,
        seed: Tensor,
        stream: int,
    ) -> Factors:
        sizes, dtype = summary["sizes"], output_grads[0].dtype
        k = self.rows.kept(sizes.shape[0])
        spare = self.basis.center + (summary["directions"].shape[0] if self.basis.rank else 0)
        moments, draw = _sampling_steps(output_grads[0])
        y_squares, all_sums = moments(list(output_grads))
        sums = list(all_sums.split([y.shape[1] for y in output_grads]))
        floor = None if self.basis.rank else summary.get("centre")
        drawn, weights = draw(sizes, floor, y_squares, k, spare, seed, stream)

        right = widen(take_rows(drawn))
        if self.basis.center:
            right = right - summary["centre"]
        if self.basis.rank:
            right = right - widen(summary["coordinates"][drawn]) @ summary["directions"]
        lefts = [y[drawn] * weights[:, None] for y in output_grads]
        norms = weights * y_squares[:, drawn].sum(0).sqrt(), sizes[drawn] * right.shape[1] ** 0.5
        lefts, right = cast_for_matmul(lefts, right, dtype, norms)
        if spare:
            # Filling spare slots, unlike concatenating, keeps each gather a single kernel.
            exact_lefts, exact_right = cast_for_matmul(
                *exact_rows(summary, output_grads, sums), dtype
            )
            slot = torch.arange(k + spare, device=drawn.device) - k

            def fill(rows: Tensor, exact: Tensor) -> Tensor:
                return torch.where(
                    slot[:, None] < 0, rows, exact[slot.clamp(min=0)] if spare > 1 else exact
                )

            lefts = [fill(*pair) for pair in zip(lefts, exact_lefts, strict=True)]
            right = fill(right, exact_right)
        return Factors(lefts, right, sums, drawn)


def uses_triton() -> bool:
    """The kernels have not yet run inside a compiled graph, so they are opt-in."""
    return os.environ.get("RMM_FX_TRITON") == "1"


def _sampling_steps(y: Tensor) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if y.is_cuda and y.dtype != torch.float64 and uses_triton():
        from rmm_fx.sketches import kernels

        return kernels.moments, kernels.draw
    return sampling.moments, sampling.draw
