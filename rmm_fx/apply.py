"""`apply`: the way in for modules traced with `torch.fx` or `torch.export`."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx, nn

from rmm_fx import notices
from rmm_fx.names import Names
from rmm_fx.passes.traced.calls import is_hooked
from rmm_fx.passes.traced.eager import SketchedLinears
from rmm_fx.passes.traced.plan import plan
from rmm_fx.passes.traced.rewrite import copy_structure, rewrite
from rmm_fx.policy import Policy, PolicyLike, as_policy
from rmm_fx.report import Reason, Report

_HOOKED = "they have hooks, or a forward of their own"
_HIDDEN = "they have a computed weight, or sit inside a module that the tracer did not enter"


def apply(
    graph_module: fx.GraphModule | torch.export.ExportedProgram, policy: PolicyLike = None
) -> fx.GraphModule:
    """A copy of a traced module whose linear layers sketch their weight gradients.

    The copy shares the original's parameters and buffers, has the same state-dict keys, and needs
    no compiler. Applying the same policy to it again changes nothing.
    """
    resolved = as_policy(policy)
    if resolved.memory_budget is not None:
        raise ValueError(
            "apply cannot meet a memory_budget, which needs the joint graph; use "
            'torch.compile(model, backend="rmm")'
        )
    if resolved.rounds:
        raise ValueError(
            "apply cannot round activations to fewer bits, which needs the joint graph; use "
            'torch.compile(model, backend="rmm")'
        )
    if isinstance(graph_module, torch.export.ExportedProgram):
        graph_module = graph_module.module()
    if not isinstance(graph_module, fx.GraphModule):
        raise ValueError(
            f"apply takes a traced module, not {type(graph_module).__name__}. Trace it with "
            "torch.fx.symbolic_trace(model), or, for a Hugging Face model, with "
            "torch.export.export(model, args, kwargs).module()"
        )
    earlier = {
        inner.policy for inner in graph_module.modules() if isinstance(inner, SketchedLinears)
    }
    if earlier == {resolved}:
        return graph_module
    if earlier:
        raise ValueError(
            "this module was already rewritten with another policy; apply the new one to the "
            "original"
        )

    result = copy_structure(graph_module)
    names = Names(result.modules())
    planned = plan(result, resolved, names)
    _tell_what_stays_exact(result, resolved, names, planned.report)
    rewrite(result, planned, resolved)
    return result


def _tell_what_stays_exact(module: nn.Module, policy: Policy, names: Names, report: Report) -> None:
    missed = [layer.name for layer in report.layers if layer.reason is Reason.NOT_FOUND]
    notices.check_rules(policy, module, names, missed)
    if notices.asks_for_nothing(policy):
        return
    linear = {name: inner for name, inner in module.named_modules() if isinstance(inner, nn.Linear)}
    causes = defaultdict(list)
    for layer in report.layers:
        if layer.reason is Reason.COMPLEX:
            causes[str(layer.reason)].append(layer.name)
        elif layer.reason is Reason.NOT_FOUND and layer.name in linear:
            causes[_HOOKED if is_hooked(linear[layer.name]) else _HIDDEN].append(layer.name)
    for cause, layers in causes.items():
        notices.warn(f"some layers stay exact: {notices.some(layers)} ({cause})")
    if not causes and not notices.is_active(report):
        notices.warn(notices.nothing_sketched(report))
