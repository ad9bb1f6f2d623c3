"""`cross_entropy` of an output head, as one differentiable operator that never holds the logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rmm_fx.operators.chunks import head_in_chunks
from rmm_fx.sketches.sums import widen

torch.library.define(
    "rmm_fx::head_loss",
    "(Tensor[] hiddens, Tensor[] weights, Tensor? bias, Tensor? cap, Tensor labels, "
    "Tensor? class_weights, int ignore_index, str reduction, float smoothing, int chunk_rows) "
    "-> Tensor",
)


@dataclass(frozen=True)
class _Options:
    ignore_index: int
    reduction: str
    smoothing: float
    chunk_rows: int
    # Whether each of the hiddens, the weights and the bias needs a gradient.
    wanted: list[bool]


# An operator, and not a function, so that torch can cache a graph that calls it.
@torch.library.impl("rmm_fx::head_loss", "CompositeImplicitAutograd")
def _head_loss(
    hiddens: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    cap: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    *options: Any,
) -> Tensor:
    """Each hidden tensor has the shape of `labels` and then a width."""
    inputs = [*(hidden.reshape(-1, hidden.shape[-1]) for hidden in hiddens), *weights, bias]
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in inputs]
    settings = _Options(*options, wanted=wanted)  # type: ignore[misc]
    if settings.reduction == "none":
        losses = _EachRow.apply(settings, cap, labels.flatten(), class_weights, *inputs)
        return losses.view(labels.shape)
    return _Total.apply(settings, cap, labels.flatten(), class_weights, *inputs)


class _Total(torch.autograd.Function):
    """A sum or a mean. Forward forms the gradients, and backward has only to scale them."""

    @staticmethod
    def forward(ctx: Any, options: _Options, *tensors: Any) -> Tensor:
        _, labels, class_weights, hidden, *_ = tensors
        factors = widen(hidden.new_ones(labels.shape))
        losses, unit, *gradients = _run(options, tensors, factors, options.wanted)
        loss = losses.sum()
        if options.reduction == "mean":
            if class_weights is not None:
                factors = widen(class_weights)[labels.clamp(0, class_weights.shape[0] - 1)]
            count = factors.where(labels != options.ignore_index, 0).sum()
            # With every label ignored the loss is NaN and the gradients are zero, as in torch.
            loss, unit = loss / count, unit / count.where(count != 0, 1)
        ctx.options = options
        ctx.save_for_backward(unit, *gradients)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        unit, *gradients = ctx.saved_tensors
        return _scaled(ctx.options, gradients, grad * unit)


class _EachRow(torch.autograd.Function):
    """Only backward knows what each row counts for, so it computes the logits again."""

    @staticmethod
    def forward(ctx: Any, options: _Options, *tensors: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        labels = tensors[1]
        return _run(options, tensors, torch.ones_like(labels), [False] * len(options.wanted))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        _, unit, *gradients = _run(ctx.options, ctx.saved_tensors, grad, ctx.options.wanted)
        return _scaled(ctx.options, gradients, unit)


def _run(options: _Options, tensors: Any, factors: Tensor, wanted: list[bool]) -> list[Tensor]:
    cap, labels, class_weights, *terms, bias = tensors
    return head_in_chunks(
        *(terms[: len(terms) // 2], terms[len(terms) // 2 :], bias, cap),
        *(labels, class_weights, factors, options.ignore_index, options.smoothing),
        *(wanted, options.chunk_rows),
    )


def _scaled(options: _Options, gradients: list[Tensor], scale: Tensor) -> tuple[Tensor | None, ...]:
    """What backward returns: nothing for the options, the cap, the labels or the class weights."""
    remaining = iter(gradients)
    return None, None, None, None, *(next(remaining) * scale if w else None for w in options.wanted)
