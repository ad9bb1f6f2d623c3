"""The `importance` estimator: rows drawn in backward, once the output gradient is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx.sketches import sampling, table
from rmm_fx.sketches.basis import Basis, Summary, exact_rows
from rmm_fx.sketches.estimator import Fixed, TakeRows
from rmm_fx.sketches.factors import Factors, cast_for_matmul
from rmm_fx.sketches.sizes import residual_sizes, row_sizes
from rmm_fx.sketches.sums import widen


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
        sizes = row_sizes(x)
        summary = self.basis.of(x, sizes)
        return summary | {"sizes": residual_sizes(x, sizes, summary) if self.basis.rank else sizes}

    def factorise(
        self,
        summary: Summary,
        output_grads: Sequence[Tensor],
        take_rows: TakeRows,
        seed: Tensor,
        stream: int,
        labels: Sequence[int] = (),
    ) -> Factors:
        sizes, dtype = summary["sizes"], output_grads[0].dtype
        k = self.rows.kept(sizes.shape[0])
        spare = self.basis.center + (summary["directions"].shape[0] if self.basis.rank else 0)
        floor = None if self.basis.rank else summary.get("centre")
        drawn, weights, y_sizes, all_sums = sampling.sample(
            sizes, floor, list(output_grads), k, spare, seed, stream
        )
        widths = [y.shape[1] for y in output_grads]
        sums = list(all_sums.split(widths))

        right = widen(take_rows(drawn))
        if self.basis.center:
            right = right - summary["centre"]
        if self.basis.rank:
            right = right - widen(summary["coordinates"][drawn]) @ summary["directions"]
        lefts = [y[drawn] * weights[:, None] for y in output_grads]
        norms = None
        if dtype == torch.float16:
            squares = sum(y[drawn].square() * d for y, d in zip(y_sizes, widths, strict=True))
            norms = weights * squares**0.5, sizes[drawn] * right.shape[1] ** 0.5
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
