"""A head's cross-entropy and its gradients, from a few rows of the logits at a time.

The logits are `sum_k hiddens[k] @ weights[k].T + bias`. LoRA adds a second term.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.operators.products import ProductSum, summed_linears, unbounded_product
from rmm_fx.operators.softmax import Criterion, row_losses
from rmm_fx.sketches.sums import column_sums, widen

# The loss scale is not known in forward. So fp16 gradients of logits are scaled up to about this.
_FP16_SCALE = 2**14


@torch.library.custom_op("rmm_fx::head_in_chunks", mutates_args=())
def head_in_chunks(
    hiddens: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    cap: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    factors: Tensor,
    ignore_index: int,
    smoothing: float,
    wanted: list[bool],
    chunk_rows: int,
) -> list[Tensor]:
    """Each row's loss, a `unit`, and the gradients of `factors . losses` over that unit.

    The unit keeps fp16 gradients in range. `wanted` says which of the hiddens, the weights and the
    bias get a gradient. The products are in the type of the first hidden matrix.
    """
    with torch.autocast(labels.device.type, enabled=False):
        losses = widen(hiddens[0].new_zeros(len(labels)))
        cap, class_weights = (_in_type(tensor, losses.dtype) for tensor in (cap, class_weights))
        criterion = Criterion(cap, class_weights, smoothing)
        live = labels != ignore_index
        labels, factors = labels.where(live, 0), factors.to(losses.dtype).where(live, 0)
        _check_labels(labels, len(weights[0]))
        unit = _unit(factors, criterion, hiddens[0].dtype)
        factors = factors / unit

        sums = _Sums(hiddens, weights, bias, wanted)
        chunks = _chunks(live, chunk_rows)
        for rows in chunks:
            logits = sums.logits(rows)
            needed = factors[rows] if any(wanted) else None
            losses[rows] = row_losses(logits, labels[rows], needed, criterion)
            sums.add(rows, logits, alone=len(chunks) == 1)
            del logits
        if any(wanted) and len(labels):
            # Zero times an inf in a row that was skipped is NaN, and `GradScaler` must see that.
            unit = unit + sum(0 * end for hidden in hiddens for end in hidden.aminmax())
        return [losses.where(live, 0), unit, *sums.gradients()]


@head_in_chunks.register_fake
def _(hiddens: list[Tensor], weights: list[Tensor], bias: Any, *others: Any) -> list[Tensor]:
    losses, wanted = widen(hiddens[0].new_empty(hiddens[0].shape[0])), others[-2]
    inputs = [t for t, needed in zip((*hiddens, *weights, bias), wanted, strict=True) if needed]
    gradients = [tensor.new_empty(tensor.shape, dtype=_held_as(tensor)) for tensor in inputs]
    return [losses, losses.new_empty(()), *gradients]


def scratch_bytes(like: Tensor, weights: list[Tensor], trained: bool) -> tuple[int, int]:
    """What the operator takes beyond its results: in any case, and for each row of a chunk."""
    size, classes = like.element_size(), _torch.hint(weights[0].shape[0])
    entries = [(classes * _torch.hint(weight.shape[1]), weight.dtype) for weight in weights]
    casts = sum(count * size for count, dtype in entries if dtype != like.dtype)
    # A result in bf16 holds half of its sum.
    sums = sum(count * 2 for count, dtype in entries if trained and dtype == torch.bfloat16)
    return casts + sums, classes * size


class _Sums:
    """The head's matmuls on each chunk, and the gradients that they add up to."""

    def __init__(
        self, hiddens: list[Tensor], weights: list[Tensor], bias: Tensor | None, wanted: list[bool]
    ) -> None:
        self._inputs: list[Any] = [*hiddens, *weights, bias]
        self._wanted = wanted
        self._hiddens, self._dtype = hiddens, hiddens[0].dtype
        self._weights = [weight.to(self._dtype) for weight in weights]
        self._bias = _in_type(bias, self._dtype)
        self._totals: list[Any] = [None] * len(wanted)
        for index, hidden in enumerate(hiddens):
            if wanted[index]:
                self._totals[index] = hidden.new_zeros(hidden.shape, dtype=_held_as(hidden))

    def logits(self, rows: Tensor | slice) -> Tensor:
        self._rows = [hidden[rows].to(self._dtype) for hidden in self._hiddens]
        return summed_linears(self._rows, self._weights, self._bias)

    def add(self, rows: Tensor | slice, gradient: Tensor, alone: bool) -> None:
        """`gradient` is that of the latest logits. If they are `alone`, there is nothing to sum."""
        totals = self._totals
        for index, (x, weight) in enumerate(zip(self._rows, self._weights, strict=True)):
            if self._wanted[index]:
                totals[index][rows] = unbounded_product(gradient, weight).to(totals[index].dtype)
            if self._wanted[at := index + len(self._rows)] and alone:
                totals[at] = unbounded_product(gradient.T, x)
            elif self._wanted[at]:
                totals[at] = totals[at] or ProductSum(weight, _held_as(self._inputs[at]))
                totals[at].add(gradient.T, x)
        if self._wanted[-1]:
            totals[-1] = column_sums(gradient) + (0 if totals[-1] is None else totals[-1])

    def gradients(self) -> list[Tensor]:
        self._weights.clear()
        results = []
        for index, tensor in enumerate(self._inputs):
            if tensor is not None and self._wanted[index]:
                total, dtype = self._totals[index], _held_as(tensor)
                self._totals[index] = None
                total = total.result() if isinstance(total, ProductSum) else total
                results.append(
                    tensor.new_zeros(tensor.shape, dtype=dtype)
                    if total is None
                    else total.to(dtype)
                )
        return results


def _held_as(tensor: Tensor) -> torch.dtype:
    """The type of a gradient until backward scales it."""
    return torch.float32 if tensor.dtype == torch.float16 else tensor.dtype


def _in_type(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


def _unit(factors: Tensor, criterion: Criterion, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float16 or not len(factors):
        return factors.new_ones(())
    most = factors.abs().amax()
    for tensor in (criterion.cap, criterion.class_weights):
        most = most if tensor is None else most * tensor.abs().amax()
    return (most / _FP16_SCALE).where(most != 0, 1)


def _check_labels(labels: Tensor, classes: int) -> None:
    """As torch does: an error on the CPU, and elsewhere an assertion on the device."""
    wrong = (labels < 0) | (labels >= classes)
    if not labels.is_cpu:
        _torch.assert_on_device(~wrong.any(), "a label of cross_entropy is out of bounds")
        # The assertion may fire after later kernels have started.
        labels.clamp_(0, classes - 1)
    elif wrong.any():
        raise IndexError(f"Target {int(labels[wrong][0])} is out of bounds.")


def _chunks(live: Tensor, most: int) -> list[Tensor] | list[slice]:
    """The rows that have a label, in parts of like size. A CUDA graph must take all the rows."""
    rows = None if _torch.is_capturing(live) else live.nonzero()[:, 0]
    count = len(live if rows is None else rows)
    parts = -(-count // most)
    # A matmul is quickest on a multiple of its tiles.
    size = min(-(-count // max(parts, 1) // 64) * 64, most) or 1
    slices = [slice(start, start + size) for start in range(0, count, size)]
    return slices if rows is None or count == len(live) else [rows[part] for part in slices]
