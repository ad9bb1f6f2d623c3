"""Decide what becomes of each linear call of a traced module. Nothing here edits the graph."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx
from torch.fx import Node

from rmm_fx.names import Names, matrix_parameters, nearest_caller
from rmm_fx.passes.choose import Choice, Exact, Facts, choose, is_head
from rmm_fx.passes.describe import with_estimator
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.traced.calls import (
    LinearCall,
    attribute,
    call_name,
    calls_hooks,
    changes_in_place,
    embedding_tables,
    first_argument,
    linear_calls,
)
from rmm_fx.passes.traced.producers import Origin, origin_of
from rmm_fx.policy import Policy
from rmm_fx.report import LayerReport, Reason, Report


@dataclass(frozen=True)
class Group:
    """Calls that read one input, and share what is saved of it."""

    calls: tuple[LinearCall, ...]
    choice: Choice
    origin: Origin
    # Positions in `calls`. Backward reaches the calls of one branch together, or not at all.
    branches: tuple[tuple[int, ...], ...]
    # The modules that run from the input's producer on. A hook on one could change the input.
    between: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    groups: tuple[Group, ...]
    report: Report


def plan(module: fx.GraphModule, policy: Policy, names: Names) -> Plan:
    """`names` knows the module's parameters."""
    chosen = list(_choices(module, policy, names))
    epochs, exits = _mutation_epochs(module), _exits(module.graph)
    sharers: dict[tuple[Node, int, Choice], list[LinearCall]] = defaultdict(list)
    # Inputs that autograd saves whole, for an exact gradient.
    saved: set[Node] = set()
    for call, choice, _ in chosen:
        gradient = choice.with_input
        if isinstance(gradient, Exact) and attribute(module, call.weight).requires_grad:
            saved.add(call.input)
        if not isinstance(gradient, Exact) or gradient.frees_input:
            sharers[call.input, epochs[call.node], choice].append(call)

    groups = []
    for (x, epoch, choice), calls in sharers.items():
        origin = origin_of(x, module, epochs, epoch)
        if origin.rebuild is None and x in saved:
            origin = Origin(held=True)
        groups.append(_group(calls, choice, origin, exits))
    layers = [layer for _, _, layer in chosen]
    layers += _not_found(module, [call for call, _, _ in chosen], names)
    return Plan(tuple(groups), Report(tuple(layers)))


def _choices(
    module: fx.GraphModule, policy: Policy, names: Names
) -> Iterator[tuple[LinearCall, Choice, LayerReport]]:
    calls, tables = linear_calls(module), embedding_tables(module)
    before_a_layer = nodes.upstream_of([call.node for call in calls], module.graph)
    for call in calls:
        weight = attribute(module, call.weight)
        owners = names.owners(weight, policy)
        path = next(reversed(nodes.module_paths(call.node)), call.weight)
        owner = owners[nearest_caller([owner.name for owner in owners], path)]
        first, second = weight.shape
        shape = (second, first) if call.transposed else (first, second)
        head = any(weight is table for table in tables) or (
            call.node not in before_a_layer and is_head(shape, [len(table) for table in tables])
        )
        choice = choose(owner, Facts(shape, head, complex=weight.is_complex()))
        gradient = choice.with_input
        if isinstance(gradient, Exact):
            yield call, choice, LayerReport(owner.name, shape, reason=gradient.reason)
        else:
            yield call, choice, with_estimator(LayerReport(owner.name, shape), gradient)


def _not_found(module: fx.GraphModule, calls: list[LinearCall], names: Names) -> list[LayerReport]:
    found = {id(attribute(module, call.weight)) for call in calls}
    found |= set(map(id, embedding_tables(module)))
    return [
        LayerReport(
            names.of_layer(inner, name)[0],
            (weight.shape[-2], weight.shape[-1]),
            reason=Reason.NOT_FOUND,
        )
        for inner, name, weight in matrix_parameters(module.modules())
        if weight.requires_grad and id(weight) not in found
    ]


def _group(
    calls: list[LinearCall], choice: Choice, origin: Origin, exits: dict[Node, Node]
) -> Group:
    at_hand = origin.held or origin.rebuild is not None
    if at_hand:
        choice = dataclasses.replace(choice, without_input=None)
    if not (isinstance(choice.with_input, Exact) or choice.with_input.reads_rows):
        origin = Origin(held=origin.held)

    branches = defaultdict(list)
    for position, call in enumerate(calls):
        branches[exits.get(call.node, call.node)].append(position)

    between, node = [], origin.producer
    while node is not None and node is not calls[0].node:
        if node.op == "call_module":
            between.append(str(node.target))
        node = node.next
    return Group(tuple(calls), choice, origin, tuple(map(tuple, branches.values())), tuple(between))


def _mutation_epochs(module: fx.GraphModule) -> dict[Node, int]:
    """Calls on either side of an in-place operation, or a hook, may not read the same values."""
    epochs, count = {}, 0
    for node in module.graph.nodes:
        # Changing a layer's own fresh output, as ReLU(inplace=True) does, touches nothing else.
        changed = first_argument(node)
        fresh = (
            isinstance(changed, Node)
            and len(changed.users) == 1
            and call_name(changed, module) == "linear"
        )
        count += (changes_in_place(node, module) or calls_hooks(node, module)) and not fresh
        epochs[node] = count
    return epochs


def _exits(graph: fx.Graph) -> dict[Node, Node]:
    """For each node that an output depends on, the last one that all its paths there go through.

    Nodes with the same exit cannot be differentiated apart by choosing among the outputs.
    """
    exits: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        later = {exits[user] for user in node.users if user in exits}
        if len(later) > 1 or any(user.op == "output" for user in node.users):
            exits[node] = node
        elif later:
            exits[node] = later.pop()
    return exits
