"""Logits as a formula of much smaller tensors.

The methods use only what both a tensor and an FX proxy can do. So the same code serves the pass on
Dynamo's graph, and the logits that a compiled model returns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rmm_fx.operators.loss  # noqa: F401 (defines the operator)


class CrossEntropy(NamedTuple):
    """The arguments of `F.cross_entropy`, with its defaults."""

    input: Any
    target: Any
    weight: Any = None
    size_average: Any = None
    ignore_index: Any = -100
    reduce: Any = None
    reduction: str = "mean"
    label_smoothing: Any = 0.0


@dataclass(frozen=True)
class Logits:
    """`u = sum_k hiddens[k] @ weights[k].T + bias`, or with a cap, `cap * tanh(u)`.

    The products are in the type of the first hidden tensor.
    """

    hiddens: Sequence[Tensor]
    weights: Sequence[Tensor]
    bias: Tensor | None = None
    cap: Tensor | None = None

    def on_rows(self, function: Callable[[Tensor], Tensor]) -> Logits:
        """What a view that leaves the classes alone makes of the logits."""
        return dataclasses.replace(self, hiddens=list(map(function, self.hiddens)))

    def times(self, factor: Any) -> Logits:
        if self.cap is not None:
            return dataclasses.replace(self, cap=self.cap * factor)
        bias = None if self.bias is None else self.bias * factor
        return dataclasses.replace(self.on_rows(lambda hidden: hidden * factor), bias=bias)

    def plus(self, other: Logits) -> Logits:
        biases = [bias for bias in (self.bias, other.bias) if bias is not None]
        bias = sum(biases[1:], biases[0]) if biases else None
        return Logits([*self.hiddens, *other.hiddens], [*self.weights, *other.weights], bias)

    def tanh(self, wide: torch.dtype) -> Logits:
        return dataclasses.replace(self, cap=self.hiddens[0].new_ones((), dtype=wide))

    def loss(self, call: CrossEntropy, chunk_rows: int) -> Tensor:
        """In fp32 or wider. As for torch, the classes are the second dimension."""
        return torch.ops.rmm_fx.head_loss.default(
            [hidden.movedim(1, -1) for hidden in self.hiddens],
            *(list(self.weights), self.bias, self.cap, call.target, call.weight),
            *(call.ignore_index, call.reduction, call.label_smoothing, chunk_rows),
        )
