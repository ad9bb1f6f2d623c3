"""Replace the linear calls of a traced module as planned, so that it trains eagerly with sketches.

before    q = self.q(x);  k = self.k(x)
after     q, k = self.rmm_q(x, ((self.q.weight, self.q.bias), (self.k.weight, self.k.bias)), ...)
"""

from __future__ import annotations

import copy
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.passes.traced.eager import SketchedLinears
from rmm_fx.passes.traced.exported import replace_export_checks
from rmm_fx.passes.traced.plan import Group, Plan
from rmm_fx.policy import Policy


def copy_structure(module: fx.GraphModule) -> fx.GraphModule:
    """New modules and a new graph around the same parameters, buffers and hooks."""
    # A copy of an object's method would record into a copy of the object, where no one looks.
    hooks = [
        hook
        for inner in module.modules()
        for hook in _torch.hooks_of(inner)
        if not isinstance(getattr(hook, "__self__", None), nn.Module)
    ]
    shared = {id(item): item for item in (*module.parameters(), *module.buffers(), *hooks)}
    with torch.no_grad():
        result = copy.deepcopy(module, shared)
    _torch.copy_users_hooks(module, result)
    replace_export_checks(result)
    return result


def rewrite(module: fx.GraphModule, plan: Plan, policy: Policy) -> None:
    """Edit in place the module that the plan was made for."""
    # The plan names the old calls, and one group's output may be another's input.
    renamed: dict[Node, Node] = {}
    for stream, group in enumerate(plan.groups):
        name = f"rmm_{group.calls[0].node.name}"
        replacement = SketchedLinears(
            policy,
            group.choice,
            stream,
            transposed=tuple(call.transposed for call in group.calls),
            branches=group.branches,
            held=group.origin.held,
            rebuild=group.origin.rebuild,
        )
        module.add_module(name, replacement)
        _replace_calls(module.graph, group, name, renamed)
    module.graph.lint()
    module.recompile()


def _replace_calls(graph: fx.Graph, group: Group, name: str, renamed: dict[Node, Node]) -> None:
    def read(value: Any) -> Node | None:
        if isinstance(value, Node):
            return renamed.get(value, value)
        return None if value is None else graph.create_node("get_attr", value)

    with graph.inserting_before(group.calls[0].node):
        arguments = (
            read(group.calls[0].input),
            tuple((read(call.weight), read(call.bias)) for call in group.calls),
            tuple(read(call.layer) for call in group.calls),
            tuple(map(read, group.origin.sources)),
            tuple(map(read, group.between)),
        )
        outputs = graph.call_module(name, arguments)
        for index, call in enumerate(group.calls):
            renamed[call.node] = graph.call_function(operator.getitem, (outputs, index))
            renamed[call.node].meta = call.node.meta
    for call in group.calls:
        call.node.replace_all_uses_with(renamed[call.node])
        graph.erase_node(call.node)
