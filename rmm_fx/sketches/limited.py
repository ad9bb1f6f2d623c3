"""The default estimator: at each step, the fewest rows that keep its noise within a limit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches import live_rows, storage, table
from rmm_fx.sketches.basis import Basis, Summary
from rmm_fx.sketches.estimator import Fixed, TakeRows, WithinNoise
from rmm_fx.sketches.factors import Products
from rmm_fx.sketches.live_rows import Payoff
from rmm_fx.sketches.randomness import key_of
from rmm_fx.sketches.sizes import fused_sizes, residual_sizes
from rmm_fx.sketches.sums import widen


@dataclass(frozen=True)
class Limited:
    """With no `payoff` it draws no rows, and only stores its input."""

    rows: WithinNoise
    basis: Basis
    payoff: Payoff | None = Payoff()  # noqa: RUF009 (a tuple)
    # If not 0, forward saves `X` in 8 bits, with a scale for this many entries.
    run_length: int = 0

    sketch = table.IMPORTANCE
    most_layers = 3

    @property
    def reads_rows(self) -> bool:
        return not self.run_length

    @property
    def matmul_rows(self) -> Fixed:
        """A plan must allow for all of them."""
        return Fixed(1, self.rows.min_rows)

    def summarise(self, x: Tensor, seed: Tensor, stream: int) -> Summary:
        if not self.run_length:
            return {}
        exact_runs = self.rows.min_rows * (int(x.shape[1]) // self.run_length)
        runs = x.reshape(-1, self.run_length)
        return storage.in_eight_bits(widen(runs), key_of(seed, stream), exact_runs, runs)

    def factorise(
        self,
        summary: Summary,
        output_grads: Sequence[Tensor],
        take_rows: TakeRows,
        seed: Tensor,
        stream: int,
        labels: Sequence[int] = (),
    ) -> Products:
        first, max_noise = output_grads[0], self.rows.max_noise
        if self.run_length:
            x = storage.restore(summary).to(first.dtype).view(first.shape[0], -1)
            max_noise -= storage.most_noise(self.run_length)
        else:
            x = take_rows(slice(None)).to(first.dtype)
        if self.payoff is None:
            return Products([y.T @ x for y in output_grads])

        x = _torch.written_once(x)
        whole = fused_sizes(x)
        # With no noise allowed, every row that counts is drawn, and a basis has nothing to lower.
        basis = self.basis.of(x, whole) if max_noise else {}
        if "directions" in basis:
            sampled = residual_sizes(x, whole, basis)
        else:
            sampled = fused_sizes(x - basis["centre"]) if basis else whole
        *gradients, _ = live_rows.weight_gradients(
            x,
            torch.stack([sampled, whole]),
            *map(basis.get, ("centre", "directions", "coordinates")),
            list(output_grads),
            torch.stack([fused_sizes(y) for y in output_grads]),
            *(seed, stream, float(max_noise), self.rows.min_rows, *self.payoff, list(labels)),
        )
        return Products(gradients)
