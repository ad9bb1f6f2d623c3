"""A joint graph, with what each node depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.passes.graph import nodes


@dataclass(frozen=True)
class Joint:
    """A snapshot of a joint graph. Take a new one after editing the graph."""

    module: fx.GraphModule
    forward_outputs: int
    order: dict[Node, int]
    # Parameters and buffers, which cost nothing to save.
    static: frozenset[Node]
    parameters: frozenset[Node]
    # Nodes that can run only in backward.
    backward: frozenset[Node]
    # Nodes that the forward outputs need.
    forward: frozenset[Node]
    # Nodes that no batch data reaches, each with the trainable inputs that do reach it.
    weights: dict[Node, frozenset[int]]

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def outputs(self) -> list[Node | None]:
        return _torch.flatten(self.graph.output_node().args)[0]

    def sorted(self, chosen: Iterable[Node]) -> list[Node]:
        return sorted(chosen, key=self.order.__getitem__)


def analyse(
    module: fx.GraphModule,
    forward_outputs: int,
    trainable: Collection[int],
    frozen: Collection[int],
    static: Collection[int],
) -> Joint:
    """`static` counts the graph's own inputs; the other positions, the compiled function's."""
    graph = module.graph
    primals = [node for node in graph.find_nodes(op="placeholder") if not _is_tangent(node)]
    weights: dict[Node, frozenset[int]] = {}
    parameters = set()
    for position, (node, index) in enumerate(
        zip(primals, _torch.input_indices(primals), strict=True)
    ):
        if index in trainable or index in frozen:
            parameters.add(node)
        if index is not None and index in trainable:
            weights[node] = frozenset([index])
        elif node in parameters or position in static or not nodes.is_tensor(node):
            weights[node] = frozenset()
    fixed = frozenset(weights)

    backward: set[Node] = set()
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "output":
            continue
        if _is_tangent(node) or _tagged_backward(node) or not backward.isdisjoint(inputs):
            backward.add(node)
        elif node.op != "placeholder" and not nodes.holds_tensors(node):
            weights[node] = frozenset()
        elif node.op != "placeholder" and all(argument in weights for argument in inputs):
            weights[node] = frozenset().union(*(weights[argument] for argument in inputs))

    results = _torch.flatten(graph.output_node().args)[0][:forward_outputs]
    forward = {node for node in results if isinstance(node, Node)}
    forward |= nodes.upstream_of(forward, graph)
    order = {node: position for position, node in enumerate(graph.nodes)}
    return Joint(
        module,
        forward_outputs,
        order,
        fixed,
        frozenset(parameters),
        frozenset(backward),
        frozenset(forward),
        weights,
    )


def _is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def _tagged_backward(node: Node) -> bool:
    tag = node.meta.get("partitioner_tag")
    return tag == "must_be_in_backward" or (tag == "is_backward" and _torch.mutates(node))
