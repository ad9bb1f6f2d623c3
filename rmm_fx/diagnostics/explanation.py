"""`explain`: what the backend would do to each layer of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rmm_fx import _torch, backend, notices
from rmm_fx.diagnostics.untouched import untouched
from rmm_fx.names import Names, linear_weights, live_names
from rmm_fx.options import Options
from rmm_fx.policy import PolicyLike, as_policy
from rmm_fx.report import LayerReport, Reason, Report


def explain(model: nn.Module, /, *args: Any, policy: PolicyLike = None, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` forward once through the pass, with no code generation.

    The model, its gradients and the random number generators are left as they were.
    """
    options = Options(as_policy(policy), "aot_eager", {})
    model = _torch.uncompiled(model)
    reports: list[Report] = []
    found: set[int] = set()
    reached: set[int] = set()

    def record(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        partitioner = backend.partitioner_for(graph, inputs, options)
        compiled = backend.compile_with(partitioner, graph, inputs, options)
        result = partitioner.report()

        def run(*values: Any) -> Any:
            reached.update(map(id, values))
            if result is not None:
                weights = [values[index] for index in result.weights]
                found.update(map(id, weights))
                layers = [
                    dataclasses.replace(layer, name=names.of_call(weight, layer.name))
                    for layer, weight in zip(result.report.layers, weights, strict=True)
                ]
                reports.append(dataclasses.replace(result.report, layers=tuple(layers)))
            return compiled(*values)

        return run

    def forward() -> Any:
        return model(*args, **kwargs)

    # No backward pass follows, so nothing need be kept for one.
    discard = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with (
        untouched(model),
        discard,
        _torch.compiled_once(forward, record, dynamic=False) as compiled_forward,
    ):
        names = Names(model.modules())
        compiled_forward()

    report = Report.combine(reports)
    others = [
        LayerReport(
            names.of_layer(module, attribute)[0],
            (weight.shape[-2], weight.shape[-1]),
            reason=_why(weight, reached),
        )
        for module, attribute, weight in linear_weights(model.modules())
        if id(weight) not in found
    ]
    notices.check_rules(options.policy, model, live_names())
    return dataclasses.replace(report, layers=(*report.layers, *others))


def _why(weight: Tensor, reached: set[int]) -> Reason:
    if not weight.requires_grad:
        return Reason.FROZEN
    return Reason.NOT_FOUND if id(weight) in reached else Reason.NOT_REACHED
