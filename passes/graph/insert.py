"""Trace plain tensor code into a joint graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.passes.graph import nodes

FORWARD = {"partitioner_tag": "is_forward"}
BACKWARD = {"partitioner_tag": "is_backward"}
ONLY_BACKWARD = {"partitioner_tag": "must_be_in_backward"}


def insert(
    function: Callable[..., Any], inputs: Sequence[Any], before: Node, meta: dict[str, Any]
) -> Any:
    """Trace `function` on nested lists and dicts of nodes, and return its results as nodes.

    The new nodes go ahead of `before`, and each gets the entries of `meta`.
    """
    arguments, nest_inputs = _torch.flatten(inputs)
    # The tracer tells inputs apart by identity, so a node that is passed twice goes in once.
    distinct = list(dict.fromkeys(arguments))
    nest_results = []

    def flat(*values: Tensor) -> list[Tensor]:
        by_node = dict(zip(distinct, values, strict=True))
        results, nest = _torch.flatten(function(*nest_inputs(by_node[node] for node in arguments)))
        nest_results.append(nest)
        return results

    traced = _torch.trace(flat, [nodes.value(node) for node in distinct], _any_tensor(before.graph))
    copies: dict[Node, Node] = dict(zip(traced.find_nodes(op="placeholder"), distinct, strict=True))
    graph: fx.Graph = before.graph
    with graph.inserting_before(before):
        for node in traced.nodes:
            if node.op not in ("placeholder", "output"):
                assert node.op == "call_function", f"cannot copy {node.format_node()}"
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta.update(meta)
                copies[node] = _merged(copies[node]) if meta is BACKWARD else copies[node]
    return nest_results[0](copies[node] for node in _torch.flatten(traced.output_node().args)[0])


def _merged(new: Node) -> Node:
    """A layer's two gradients both measure the rows of `Y`, which one kernel can do."""
    measures = _torch.operator_name(new) in ("abs", "amax")
    for other in nodes.source(new).users if measures else ():
        alike = (other.target, other.args, other.kwargs) == (new.target, new.args, new.kwargs)
        if other is not new and alike and BACKWARD.items() <= other.meta.items():
            new.graph.erase_node(new)
            return other
    return new


def _any_tensor(graph: fx.Graph) -> Tensor:
    return nodes.value(next(filter(nodes.is_tensor, graph.nodes)))
