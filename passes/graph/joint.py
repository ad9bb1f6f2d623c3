"""A joint graph, with what each node depends on."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from torch import fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.inputs import Inputs


@dataclass(frozen=True)
class Joint:
    """A snapshot of a joint graph. Take a new one after editing the graph."""

    module: fx.GraphModule
    forward_outputs: int
    order: dict[Node, int]
    # Parameters and buffers, which exist before forward and after backward.
    static: frozenset[Node]
    # The trainable parameters, each with its position among the compiled function's inputs.
    trainable: dict[Node, int]
    # Nodes that can run only in backward.
    backward: frozenset[Node]
    # Nodes that the forward outputs need.
    forward: frozenset[Node]
    # Nodes that no data reaches, each with the trainable inputs that do reach it.
    weights: dict[Node, frozenset[int]]

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def outputs(self) -> list[Node | None]:
        return _torch.flatten(self.graph.output_node().args)[0]

    def sorted(self, chosen: Iterable[Node]) -> list[Node]:
        return sorted(chosen, key=self.order.__getitem__)


def analyse(module: fx.GraphModule, forward_outputs: int, inputs: Inputs) -> Joint:
    graph = module.graph
    primals = [node for node in graph.find_nodes(op="placeholder") if not _torch.is_tangent(node)]
    # Effect tokens and the parts of a tensor subclass shift the primals' own positions.
    index_of = dict(zip(primals, _torch.input_indices(primals), strict=True))
    trainable = {n: i for n, i in index_of.items() if i is not None and i in inputs.trainable}
    frozen, held = set(inputs.frozen), set(inputs.buffers)
    parameters = {n for n, index in index_of.items() if n in trainable or index in frozen}
    buffers = {node for node, index in index_of.items() if index in held}

    backward: set[Node] = set()
    for node in graph.nodes:
        if node.op != "output" and (
            _torch.starts_backward(node) or not backward.isdisjoint(node.all_input_nodes)
        ):
            backward.add(node)
    results = _torch.flatten(graph.output_node().args)[0][:forward_outputs]
    forward = {node for node in results if isinstance(node, Node)}
    forward |= nodes.upstream_of(forward, graph)

    batch = {n for n in primals if nodes.is_tensor(n) and index_of[n] is not None}
    batch -= parameters | buffers
    weights = _without_data(graph, batch | backward, trainable)
    # A buffer or a random tensor may be a weight's mask or noise, or else the model's input.
    undecided = buffers | {node for node in forward if nodes.makes_random_numbers(node)}
    data = undecided - _parts_of_weights(graph, forward, weights, parameters, undecided)
    return Joint(
        module,
        forward_outputs,
        {node: position for position, node in enumerate(graph.nodes)},
        frozenset(parameters | buffers),
        trainable,
        frozenset(backward),
        frozenset(forward),
        _without_data(graph, batch | backward | data, trainable) if data else weights,
    )


def _without_data(
    graph: fx.Graph, data: Collection[Node], trainable: Mapping[Node, int]
) -> dict[Node, frozenset[int]]:
    weights: dict[Node, frozenset[int]] = {}
    for node in graph.nodes:
        if node in trainable:
            weights[node] = frozenset([trainable[node]])
        elif node.op == "output" or node in data:
            continue
        elif not nodes.holds_tensors(node):
            weights[node] = frozenset()
        elif all(argument in weights for argument in node.all_input_nodes):
            weights[node] = frozenset().union(*(weights[n] for n in node.all_input_nodes))
    return weights


def _parts_of_weights(
    graph: fx.Graph,
    forward: Collection[Node],
    batch_free: Collection[Node],
    parameters: Collection[Node],
    undecided: Collection[Node],
) -> set[Node]:
    """What goes into a matrix that multiplies the batch, or changes a weight entry by entry."""
    mixed: set[Node] = set()
    from_parameters: set[Node] = set()
    found: set[Node] = set()
    for node in graph.nodes:
        arguments = node.all_input_nodes
        if node not in forward:
            continue
        if node in undecided or not mixed.isdisjoint(arguments):
            mixed.add(node)
        elif node in parameters or not from_parameters.isdisjoint(arguments):
            from_parameters.add(node)
        if operator_name(node) in nodes.MATMULS and node not in batch_free:
            found.update(matrix for matrix in nodes.matrices(node) if matrix in batch_free)
        elif node in batch_free and nodes.is_pointwise(node) and nodes.is_tensor(node):
            shape = nodes.shape(node)
            plain = [n for n in arguments if n in from_parameters and nodes.is_tensor(n)]
            if len(shape) > 1 and any(nodes.shape(n) == shape for n in plain):
                found.add(node)
    return found | nodes.upstream_of(found, graph)
