"""`explain`: what the backend would do to each layer of a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from rmm_fx import _torch, notices
from rmm_fx.backend import late_outputs
from rmm_fx.backend.compile import compile_and_report, prepare
from rmm_fx.backend.options import Options
from rmm_fx.backend.state import locate
from rmm_fx.diagnostics.untouched import untouched
from rmm_fx.names import Names, linear_weights
from rmm_fx.operators import lazy
from rmm_fx.passes.choose import is_head
from rmm_fx.passes.describe import GraphReport, combine
from rmm_fx.policy import Policy, PolicyLike, as_policy
from rmm_fx.report import HeadReason, HeadReport, LayerReport, Reason, Report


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
        request, passes = prepare(graph, inputs, options)
        compiled, result = compile_and_report(graph, inputs, options, request, passes)

        def run(*values: Any) -> Any:
            for value in values:
                reasons.setdefault(id(value), Reason.NOT_FOUND)
            if result is not None:
                found.update(id(values[index]) for index in result.weights)
                reasons.update((id(values[at]), reason) for at, reason in result.skipped.items())
                graphs.append(_named(result, values, names))
            return compiled(*values)

        return late_outputs.wrapped(run, inputs, request.inputs, passes)

    def forward() -> Any:
        return model(*args, **kwargs)

    # No backward pass follows, so nothing need be kept for one.
    discard = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with (
        untouched(model),
        discard,
        lazy.staying_lazy(),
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
    layers = (*report.layers, *others)
    heads = report.heads or _missed(model, layers)
    return dataclasses.replace(report, layers=layers, heads=heads, in_eval_mode=not model.training)


def _missed(model: nn.Module, layers: Sequence[LayerReport]) -> tuple[HeadReport, ...]:
    """The layers that have the shape of a head."""
    words = [
        module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)
    ]
    shapes = {layer.name: layer.shape for layer in layers if is_head(layer.shape, words)}
    return tuple(HeadReport(*entry, reason=HeadReason.NOT_FOUND) for entry in shapes.items())


def check_rules(policy: Policy, model: nn.Module) -> None:
    if policy.layers:
        notices.check_rules(policy, model, locate(list(model.parameters()), thorough=True)[1])


def _named(graph: GraphReport, values: Sequence[Any], names: Names) -> GraphReport:
    def renamed(entries: Sequence[Any], weights: Sequence[int]) -> tuple[Any, ...]:
        return tuple(
            dataclasses.replace(entry, name=names.of_call(values[at], entry.name))
            for entry, at in zip(entries, weights, strict=True)
        )

    report = graph.report
    layers, heads = renamed(report.layers, graph.weights), renamed(report.heads, graph.head_weights)
    return dataclasses.replace(
        graph, report=dataclasses.replace(report, layers=layers, heads=heads)
    )
