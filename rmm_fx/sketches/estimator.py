"""What every estimate of `Y^T X` offers: a half for forward, and a half for backward.

The joint pass traces these methods; `apply` and the diagnostics call them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches.basis import Basis, Summary
from rmm_fx.sketches.factors import Factors, Products

# Gives the rows of `X` that have these numbers.
TakeRows = Callable[[Tensor | slice], Tensor]


@dataclass(frozen=True)
class Fixed:
    """One row in `ratio`, and no fewer than `min_rows`."""

    ratio: float
    min_rows: int

    def kept(self, rows: int) -> int:
        """k for a batch of `rows` rows, which may be symbolic."""
        top, bottom = Fraction(min(self.ratio, 2**30)).limit_denominator(1000).as_integer_ratio()
        share = (rows * bottom + top - 1) // top
        return _torch.clamp_size(share, min(self.min_rows, 2**30), rows)


@dataclass(frozen=True)
class WithinNoise:
    """At each step, the fewest rows that add at most this share of the minibatch's variance."""

    max_noise: float
    min_rows: int


class Estimator(Protocol):
    """An unbiased estimate of the weight gradients of layers that read one B x d activation."""

    @property
    def sketch(self) -> str:
        """Its name in policies and reports."""

    @property
    def rows(self) -> Fixed | WithinNoise:
        """The rows that the policy asks for."""

    @property
    def matmul_rows(self) -> Fixed:
        """The most rows of the matmul that it leaves."""

    @property
    def basis(self) -> Basis: ...

    @property
    def reads_rows(self) -> bool:
        """Whether backward needs rows of `X` besides the summary."""

    @property
    def most_layers(self) -> float:
        """How many output gradients one call of `factorise` takes."""

    def __hash__(self) -> int:
        """Estimators are frozen, and equal by value."""

    def summarise(self, x: Tensor, seed: Tensor, stream: int) -> Summary:
        """What backward needs to know of all of `X`.

        Saved-tensor hooks may pack these in 16-bit floats, so each has the range of `X`'s entries.
        """

    def factorise(
        self,
        summary: Summary,
        output_grads: Sequence[Tensor],
        take_rows: TakeRows,
        seed: Tensor,
        stream: int,
        labels: Sequence[int] = (),
    ) -> Factors | Products:
        """The short factors of each layer's gradient, for the same `seed` and `stream`.

        If their length varies from step to step, it multiplies them out, and tells `meters` the
        length under the layers' `labels`.
        """


def ratio_of(estimator: Estimator) -> float:
    """The ratio that the policy gave; 1 where it gave a noise limit."""
    return estimator.rows.ratio if isinstance(estimator.rows, Fixed) else 1


@functools.cache
def summary_bytes(estimator: Estimator, rows: int, width: int, dtype: torch.dtype) -> int:
    """The bytes of the summary of such an activation."""
    x = torch.empty(rows, width, dtype=dtype, device="meta")
    summary = estimator.summarise(x, x.new_empty((), dtype=torch.int64), 0)
    return sum(tensor.nbytes for tensor in summary.values())
