"""Inline each `nested_compile_region`.

AOTAutograd partitions a region once for all of its calls, apart from the graph around it, and does
not say which of its inputs are parameters. Inlined, each call follows its own layers' rules.

    before    out = invoke_subgraph(body, "name", x, w)[0]
    after     out = linear(x, w)
"""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx import Node

from rmm_fx import _torch


def inline_regions(module: fx.GraphModule) -> None:
    # Regions can sit inside each other, and inside a checkpoint's body.
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            inline_regions(child)
    calls = [node for node in module.graph.nodes if _torch.is_region_call(node)]
    for call in calls:
        _inline(module, call)
    if calls:
        module.recompile()


def _inline(module: fx.GraphModule, call: Node) -> None:
    graph, (reference, _, *operands) = module.graph, call.args
    assert isinstance(reference, Node)
    body = module.get_submodule(str(reference.target))
    assert isinstance(body, fx.GraphModule)
    copies: dict[Node, Any] = dict(
        zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)
    )
    with graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                _torch.move_into_module_of(call, copy)
                if node.op in ("get_attr", "call_module"):
                    copy.target = f"{reference.target}_{node.target}"
                    setattr(module, copy.target, getattr(body, node.target))
    results = fx.map_arg(body.graph.output_node().args[0], copies.__getitem__)
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index, arg-type]
        graph.erase_node(item)
    graph.erase_node(call)
    if not reference.users:
        graph.erase_node(reference)
