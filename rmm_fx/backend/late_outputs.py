"""Give a compiled graph's caller the logits that the graph no longer computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.operators.late_logits import late_logits
from rmm_fx.operators.lazy import LazyTensor
from rmm_fx.operators.logits import Logits
from rmm_fx.passes.captured import Captured
from rmm_fx.passes.captured.heads import LateOutput
from rmm_fx.passes.graph.inputs import Inputs


def wrapped(
    compiled: Callable[..., Any],
    examples: Sequence[Any],
    inputs: Inputs,
    captured: Captured,
    cuda_graphs: bool = False,
) -> Callable[..., Any]:
    """A function with the inputs and outputs that Dynamo gave the graph."""

    def logits_of(late: LateOutput, values: Sequence[Any], results: Sequence[Any]) -> Tensor:
        def result(at: int | None) -> Any:
            # The next replay of a CUDA graph writes over its results.
            return None if at is None else results[at].clone() if cuda_graphs else results[at]

        weights = [values[at].t() if flipped else values[at] for at, flipped in late.weights]
        formula = Logits([*map(result, late.hiddens)], weights, result(late.bias), result(late.cap))
        logits: Any = late_logits(formula, late.dtype, late.chunk_rows, inputs.sharded)
        logits = logits.detach() if late.detached else logits
        return logits.plain() if _torch.is_in_a_compile() else logits

    def run(*values: Any) -> Any:
        results = compiled(*values)
        outputs = list(results[: captured.outputs])
        for late in captured.late_outputs:
            # The graph may have turned gradients off since its head.
            with torch.enable_grad():
                logits = logits_of(late, values, results)
            for place in late.places:
                outputs[place] = logits
        return outputs

    return _reading_late_inputs(run if captured.late_outputs else compiled, examples)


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
