"""`explain`: what the backend would do to each layer of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from rmm_fx import _torch, notices
from rmm_fx.backend.compile import compile_and_report, prepare
from rmm_fx.backend.options import Options
from rmm_fx.backend.state import locate
from rmm_fx.diagnostics.untouched import untouched
from rmm_fx.names import Names, linear_weights
from rmm_fx.passes.describe import GraphReport, combine
from rmm_fx.policy import Policy, PolicyLike, as_policy
from rmm_fx.report import LayerReport, Reason, Report


def explain(model: nn.Module, /, *args: Any, policy: PolicyLike = None, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` forward once through the pass, with no code generation.

    The model, its gradients and the random number generators are left as they were.
    """
    options = Options(as_policy(policy), "aot_eager", {})
    model = _torch.uncompiled(model)
    graphs: list[GraphReport] = []
    found: set[int] = set()
    # For each other input of a graph, why it is no layer's weight.
    reasons: dict[int, Reason] = {}

    def record(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        request = prepare(graph, inputs, options)
        compiled, result = compile_and_report(graph, inputs, options, request)

        def run(*values: Any) -> Any:
            for value in values:
                reasons.setdefault(id(value), Reason.NOT_FOUND)
            if result is not None:
                weights = [values[index] for index in result.weights]
                found.update(map(id, weights))
                reasons.update((id(values[at]), reason) for at, reason in result.skipped.items())
                graphs.append(_named(result, weights, names))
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

    report = combine(graphs)
    others = [
        LayerReport(
            names.of_layer(module, attribute)[0],
            (weight.shape[-2], weight.shape[-1]),
            reason=reasons.get(id(weight), Reason.NOT_REACHED)
            if weight.requires_grad
            else Reason.FROZEN,
        )
        for module, attribute, weight in linear_weights(model.modules())
        if id(weight) not in found
    ]
    check_rules(options.policy, model)
    return dataclasses.replace(report, layers=(*report.layers, *others))


def check_rules(policy: Policy, model: nn.Module) -> None:
    if policy.layers:
        notices.check_rules(policy, model, locate(list(model.parameters()), thorough=True)[1])


def _named(graph: GraphReport, weights: Sequence[Tensor], names: Names) -> GraphReport:
    layers = tuple(
        dataclasses.replace(layer, name=names.of_call(weight, layer.name))
        for layer, weight in zip(graph.report.layers, weights, strict=True)
    )
    return dataclasses.replace(graph, report=dataclasses.replace(graph.report, layers=layers))
