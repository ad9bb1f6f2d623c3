"""`apply`: the way in for modules traced with `torch.fx` or `torch.export`."""

from __future__ import annotations

import torch
from torch import fx, nn

from rmm_fx import notices
from rmm_fx.names import Names
from rmm_fx.passes.traced.eager import SketchedLinears
from rmm_fx.passes.traced.rewrite import rewrite_traced
from rmm_fx.policy import PolicyLike, as_policy
from rmm_fx.report import Reason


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

    names = Names(graph_module.modules())
    result, report = rewrite_traced(graph_module, resolved, names)
    skipped = [layer.name for layer in report.layers if layer.reason is Reason.NOT_FOUND]
    notices.check_rules(resolved, graph_module, names, skipped)
    linear = {name for name, inner in graph_module.named_modules() if isinstance(inner, nn.Linear)}
    if not notices.is_active(report) and not notices.asks_for_nothing(resolved):
        notices.warn(notices.nothing_sketched(report))
    elif skipped := [name for name in skipped if name in linear]:
        notices.warn(
            f"some layers stay exact: {notices.some(skipped)}. They have hooks or a computed "
            "weight, or sit inside a module that the tracer did not enter"
        )
    return result
