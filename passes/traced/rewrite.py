"""`apply`: rewrite the linear calls of a traced module, so that it trains eagerly with sketches.

before    q = self.q(x);  k = self.k(x)
after     q, k = self.rmm_0(x, (), self.q.weight, self.q.bias, self.k.weight, self.k.bias)
"""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.names import Names, matrix_parameters, nearest_caller
from rmm_fx.passes.choose import Choice, Exact, Facts, choose, is_head
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.traced.eager import SketchedLinears
from rmm_fx.passes.traced.exported import replace_export_checks
from rmm_fx.passes.traced.producers import Origin, call_name, changes_in_place, origin_of
from rmm_fx.policy import Policy
from rmm_fx.report import LayerReport, Reason, Report


@dataclass(frozen=True)
class _Call:
    """`linear(input, weight, bias)`. A string stands for an attribute of the module."""

    node: Node
    input: Node
    weight: str
    bias: str | None
    # Whether the weight is inputs x outputs, as in `x @ w`.
    transposed: bool = False


def rewrite_traced(
    module: fx.GraphModule, policy: Policy, names: Names
) -> tuple[fx.GraphModule, Report]:
    """A rewritten copy that shares the module's tensors, and what was done to each layer."""
    result = _structural_copy(module)
    replace_export_checks(result)
    graph = result.graph
    calls = [call for node in graph.nodes if (call := _as_linear(node, result))]
    tables = _embedding_tables(result)
    inner = nodes.upstream_of([call.node for call in calls], graph)
    epochs = _mutation_epochs(result)

    groups: dict[tuple[Node, int, Choice], list[_Call]] = defaultdict(list)
    layers = []
    # Inputs that an exact gradient needs in full.
    needed: set[Node] = set()
    for call in calls:
        weight = _attribute(result, call.weight)
        owners = names.owners(weight, policy)
        path = next(reversed(nodes.module_paths(call.node)), call.weight)
        owner = owners[nearest_caller([owner.name for owner in owners], path)]
        shape = _shape(result, call)
        head = any(weight is table for table in tables) or (
            call.node not in inner and is_head(shape, [len(table) for table in tables])
        )
        choice = choose(owner, Facts(shape, head))
        gradient = choice.with_input
        if isinstance(gradient, Exact):
            layers.append(LayerReport(owner.name, shape, reason=gradient.reason))
            if weight.requires_grad:
                needed.add(call.input)
        else:
            layers.append(LayerReport(owner.name, shape, gradient.sketch, gradient.rows.ratio))
        if not isinstance(gradient, Exact) or gradient.frees_input:
            groups[call.input, epochs[call.node], choice].append(call)

    found = {id(_attribute(result, call.weight)) for call in calls} | set(map(id, tables))
    layers += [
        LayerReport(
            names.of_layer(inner, attribute)[0],
            (weight.shape[-2], weight.shape[-1]),
            reason=Reason.NOT_FOUND,
        )
        for inner, attribute, weight in matrix_parameters(module.modules())
        if weight.requires_grad and id(weight) not in found
    ]

    # Replacing one group changes the input nodes of later ones, so decide everything first.
    replacements = [
        _module_for(result, group, policy, choice, stream, epochs, needed)
        for stream, ((_, _, choice), group) in enumerate(groups.items())
    ]
    renamed: dict[Node, Node] = {}
    for group, (replacement, sources) in zip(groups.values(), replacements, strict=True):
        _replace(result, group, replacement, sources, renamed)
    graph.lint()
    result.recompile()
    return result, Report(tuple(layers))


def _as_linear(node: Node, module: fx.GraphModule) -> _Call | None:
    name = call_name(node, module)
    if node.op == "call_module":
        layer = module.get_submodule(str(node.target))
        plain = type(layer).forward is nn.Linear.forward and not _torch.has_hooks(layer)
        if not (plain and isinstance(layer.weight, nn.Parameter)):
            return None
        bias = None if layer.bias is None else f"{node.target}.bias"
        return _Call(node, node.all_input_nodes[0], f"{node.target}.weight", bias)
    given: dict[str, Any]
    if name == "linear":
        given = {**dict(zip(("input", "weight", "bias"), node.args, strict=False)), **node.kwargs}
    elif name in ("matmul", "mm") and not node.kwargs:
        given = dict(zip(("input", "weight"), node.args, strict=True))
    elif name == "addmm" and not node.kwargs:
        given = dict(zip(("bias", "input", "weight"), node.args, strict=True))
    else:
        return None
    weight, offset, transposed = given["weight"], given.get("bias"), name != "linear"
    if isinstance(weight, Node) and _is_transpose(weight, module):
        weight, transposed = weight.args[0], not transposed
    if not _is_parameter(weight, module, 2) or not (
        offset is None or _is_parameter(offset, module, 1)
    ):
        return None
    return _Call(node, given["input"], weight.target, offset and offset.target, transposed)


def _is_transpose(node: Node, module: fx.GraphModule) -> bool:
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    name = call_name(node, module)
    swaps = name == "transpose" and node.args[1:] in ((0, 1), (1, 0), (-1, -2), (-2, -1))
    return swaps or name in ("t", "numpyt", "mt")


def _is_parameter(node: Any, module: fx.GraphModule, dims: int) -> bool:
    tensor = _attribute(module, str(node.target)) if getattr(node, "op", "") == "get_attr" else None
    return isinstance(tensor, nn.Parameter) and tensor.dim() == dims


def _attribute(module: nn.Module, target: str) -> Tensor:
    return operator.attrgetter(target)(module)


def _shape(module: nn.Module, call: _Call) -> tuple[int, int]:
    first, second = _attribute(module, call.weight).shape
    return (second, first) if call.transposed else (first, second)


def _embedding_tables(module: fx.GraphModule) -> list[Tensor]:
    tables = [inner.weight for inner in module.modules() if isinstance(inner, nn.Embedding)]
    for node in module.graph.nodes:
        if node.op == "call_function" and call_name(node, module) == "embedding":
            tables += [
                _attribute(module, str(n.target))
                for n in node.all_input_nodes
                if _is_parameter(n, module, 2)
            ]
    return tables


def _mutation_epochs(module: fx.GraphModule) -> dict[Node, int]:
    """Calls on either side of an in-place operation may not be reading the same values."""
    epochs, count = {}, 0
    for node in module.graph.nodes:
        # Changing a layer's own fresh output, as ReLU(inplace=True) does, touches nothing else.
        fresh = (
            node.args
            and isinstance(node.args[0], Node)
            and len(node.args[0].users) == 1
            and call_name(node.args[0], module) == "linear"
        )
        count += changes_in_place(node, module) and not fresh
        epochs[node] = count
    return epochs


def _module_for(
    module: fx.GraphModule,
    group: list[_Call],
    policy: Policy,
    choice: Choice,
    stream: int,
    epochs: dict[Node, int],
    needed: set[Node],
) -> tuple[SketchedLinears, list[Node]]:
    origin = origin_of(group[0].input, module, lambda node: epochs[node] == epochs[group[0].node])
    if origin.rebuild is None and group[0].input in needed:
        origin = Origin(held=True)
    stored = not origin.held and origin.rebuild is None
    gradient = choice.without_input if stored and choice.without_input else choice.with_input
    rebuild = origin.rebuild if isinstance(gradient, Exact) or gradient.reads_rows else None
    transposed = tuple(call.transposed for call in group)
    replacement = SketchedLinears(policy, gradient, stream, transposed, origin.held, rebuild)
    return replacement, list(origin.sources) if rebuild else []


def _replace(
    module: fx.GraphModule,
    group: list[_Call],
    replacement: SketchedLinears,
    sources: list[Any],
    renamed: dict[Node, Node],
) -> None:
    graph = module.graph
    name = f"rmm_{group[0].node.name}"
    module.add_module(name, replacement)
    with graph.inserting_before(group[0].node):
        inputs = [
            renamed.get(n, n) if isinstance(n, Node) else _read(graph, n)
            for n in (group[0].input, *sources)
        ]
        tensors = [_read(graph, target) for call in group for target in (call.weight, call.bias)]
        outputs = graph.call_module(name, (inputs[0], tuple(inputs[1:]), *tensors))
        for index, call in enumerate(group):
            renamed[call.node] = graph.call_function(operator.getitem, (outputs, index))
            renamed[call.node].meta = call.node.meta
    for call in group:
        call.node.replace_all_uses_with(renamed[call.node])
        graph.erase_node(call.node)


def _read(graph: fx.Graph, target: Any) -> Node | None:
    return None if target is None else graph.create_node("get_attr", target)


def _structural_copy(module: fx.GraphModule) -> fx.GraphModule:
    """New modules and a new graph around the same parameters and buffers."""
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    with torch.no_grad():
        return copy.deepcopy(module, shared)
