"""The estimators that form `S^T X` without seeing the output gradient, and so can replace `X`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rmm_fx.sketches import storage, table
from rmm_fx.sketches.basis import Basis, Summary, exact_rows
from rmm_fx.sketches.estimator import Fixed, TakeRows
from rmm_fx.sketches.factors import Factors, cast_for_matmul
from rmm_fx.sketches.projections import CountSketch
from rmm_fx.sketches.randomness import key_of
from rmm_fx.sketches.sums import column_sums


@dataclass(frozen=True)
class Projected:
    """`sketch` names an entry of `table.PROJECTIONS`.

    In 8 bits it keeps twice the rows. That takes the bytes of a 16-bit sketch, and has about the
    variance of sampling.
    """

    sketch: str
    rows: Fixed
    basis: Basis
    bits: Literal[8] | None = None

    reads_rows = False
    most_layers = math.inf

    @property
    def matmul_rows(self) -> Fixed:
        return Fixed(max(self.rows.ratio / 2, 1), self.rows.min_rows) if self.bits else self.rows

    def summarise(self, x: Tensor, seed: Tensor, stream: int) -> Summary:
        summary, key = self.basis.of(x), key_of(seed, stream)
        sketch = self._project(x, key)
        if self.basis.center:
            sketch = sketch - self._project(x.new_ones(x.shape[0], 1), key) * summary["centre"]
        if self.basis.rank:
            sketch = sketch - self._project(summary["coordinates"], key) @ summary["directions"]
        if self.bits:
            return summary | storage.in_eight_bits(sketch, key, self.rows.min_rows, x)
        return summary | storage.in_type_of(sketch, x)

    def factorise(
        self,
        summary: Summary,
        output_grads: Sequence[Tensor],
        take_rows: TakeRows,
        seed: Tensor,
        stream: int,
        labels: Sequence[int] = (),
    ) -> Factors:
        dtype, key = output_grads[0].dtype, key_of(seed, stream)
        lefts = [self._project(y, key) for y in output_grads]
        lefts, right = cast_for_matmul(lefts, storage.restore(summary), dtype)
        sums = [column_sums(y) for y in output_grads] if self.basis.center else None
        if self.basis.center or self.basis.rank:
            exact_lefts, exact_right = cast_for_matmul(
                *exact_rows(summary, output_grads, sums), dtype
            )
            lefts = [torch.cat(pair) for pair in zip(lefts, exact_lefts, strict=True)]
            right = torch.cat([right, exact_right])
        return Factors(lefts, right, sums)

    def _project(self, x: Tensor, key: Tensor) -> Tensor:
        rows, ratio = x.shape[0], self.matmul_rows.ratio
        k = self.matmul_rows.kept(rows)
        if self.sketch != table.COUNTSKETCH:
            return table.project(x, k, key, self.sketch)
        # Traced, so that Inductor fuses it. Where the row count varies, a fixed number of stripes
        # spares the guards that a symbolic one brings.
        stripes = None if isinstance(rows, int) or ratio > 64 else math.ceil(ratio)
        return CountSketch().project(x, k, key, stripes)
