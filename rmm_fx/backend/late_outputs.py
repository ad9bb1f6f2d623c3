"""Give a compiled graph's caller the logits that the graph no longer computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rmm_fx import _torch
from rmm_fx.operators.late_logits import late_logits
from rmm_fx.operators.lazy import LazyTensor
from rmm_fx.operators.logits import Logits
from rmm_fx.passes.captured import Captured
from rmm_fx.passes.captured.heads import LateOutput
from rmm_fx.passes.graph.inputs import Inputs


def wrapped(
    compiled: Callable[..., Any], examples: Sequence[Any], inputs: Inputs, captured: Captured
) -> Callable[..., Any]:
    """A function with the inputs and outputs that Dynamo gave the graph."""
    return _reading_late_inputs(_with_late_outputs(compiled, captured, inputs.sharded), examples)


def _with_late_outputs(
    compiled: Callable[..., Any], captured: Captured, sharded: bool
) -> Callable[..., Any]:
    if not captured.late_outputs:
        return compiled

    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        outputs = list(results[: captured.outputs])
        for late in captured.late_outputs:
            logits = _logits(late, inputs, results, sharded)
            for place in late.places:
                outputs[place] = logits
        return outputs

    return run


def _logits(
    late: LateOutput, inputs: Sequence[Any], results: Sequence[Any], sharded: bool
) -> Tensor:
    weights = [inputs[at].t() if transposed else inputs[at] for at, transposed in late.weights]
    bias, cap = (None if at is None else results[at] for at in (late.bias, late.cap))
    formula = Logits([results[at] for at in late.hiddens], weights, bias, cap)
    logits: Any = late_logits(formula, late.dtype, late.chunk_rows, sharded)
    logits = logits.detach() if late.detached else logits
    return logits.plain() if _torch.is_in_a_compile() else logits


def _reading_late_inputs(
    compiled: Callable[..., Any], examples: Sequence[Any]
) -> Callable[..., Any]:
    """DDP splits a graph, and gives one part the outputs of another, whatever their class."""
    plain = [at for at, value in enumerate(examples) if _torch.is_plain(value)]
    fakes = [at for at in plain if examples[at].grad_fn and not _torch.has_values(examples[at])]
    if not fakes:
        return compiled

    def run(*inputs: Any) -> Any:
        values = list(inputs)
        for at in fakes:
            values[at] = values[at].plain() if isinstance(values[at], LazyTensor) else values[at]
        return compiled(*values)

    return run
