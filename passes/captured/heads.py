"""Take a head's logits out of Dynamo's graph.

before    logits = linear(h, w);  loss = cross_entropy(logits.float().view(-1, V), y)
          return loss, logits
after     loss = head_loss([h.reshape(-1, d)], [w], y)
          return loss, h

The backend then makes late logits of `h` and `w`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import example_value
from rmm_fx.operators.logits import CrossEntropy, Logits
from rmm_fx.operators.views import Call
from rmm_fx.passes.captured.choose_heads import Decision
from rmm_fx.passes.captured.find_heads import Head, Kind, Step, Term, call_of, loss_call


@dataclass(frozen=True)
class LateOutput:
    """Logits that the graph no longer returns, by positions among its outputs and inputs."""

    # Where they were. The first hidden tensor is there now.
    places: tuple[int, ...]
    hiddens: tuple[int, ...]
    bias: int | None
    cap: int | None
    # Inputs, each with whether it is to be transposed.
    weights: tuple[tuple[int, bool], ...]
    dtype: torch.dtype
    detached: bool
    chunk_rows: int


def remove_logits(module: fx.GraphModule, head: Head, decision: Decision) -> LateOutput | None:
    graph = module.graph
    tracer, old = fx.proxy.GraphAppendingTracer(graph), set(graph.nodes)

    def proxies(argument: Any) -> Any:
        return fx.node.map_arg(argument, tracer.proxy)  # type: ignore[arg-type]

    formulas: dict[Node, Logits] = {}
    for node, step in head.steps.items():
        with graph.inserting_before(node):
            formulas[node] = _formula(node, step, head, formulas, proxies)
    for query in head.queries:
        (node,) = (argument for argument in query.all_input_nodes if argument in head.steps)
        dim, first = head.steps[node].class_dim, formulas[node].hiddens[0]
        sizes = [-1] * example_value(node).dim()
        with graph.inserting_before(query):
            sizes[dim] = formulas[node].weights[0].size(0)
            query.replace_input_with(node, _node(first.narrow(dim, 0, 1).expand(sizes)))
    for loss in head.losses:
        call = loss_call(loss)
        with graph.inserting_before(loss):
            result = formulas[call.input].loss(
                CrossEntropy(*proxies(tuple(call))), decision.chunk_rows
            )
            new = _node(result.to(example_value(loss).dtype))
        loss.replace_all_uses_with(new)
        graph.erase_node(loss)

    late = None
    for node in head.returned:
        late = _return_instead(node, head.steps[node], formulas[node], decision.chunk_rows)
    for node in reversed(head.steps):
        graph.erase_node(node)
    _torch.add_example_values(node for node in graph.nodes if node not in old)
    module.recompile()
    return late


def _formula(node: Node, step: Step, head: Head, known: dict[Node, Logits], proxies: Any) -> Logits:
    if step.kind is Kind.LINEAR:
        (term,) = step.terms
        # Copies, since the program may change its own tensors before the logits are read.
        hidden = proxies(term.hidden).to(example_value(node).dtype, copy=True)
        weight, bias = proxies(term.weight), proxies(term.bias).clone() if term.bias else None
        return Logits([hidden], [weight.t() if term.transposed else weight], bias)
    logits, operand = known[step.parents[0]], proxies(step.operand)
    match step.kind:
        case Kind.VIEW:
            name, args, kwargs = call_of(node)
            values, sizes = proxies(args), example_value(args[0]) if args else None
            if isinstance(sizes, Sequence) and isinstance(args[0], Node):
                values = [values[0][at] for at in range(len(sizes))]
            return logits.on_rows(Call(name, values, proxies(kwargs)).on_hidden)
        case Kind.TIMES:
            return logits.times(operand)
        case Kind.OVER:
            return logits.times(1 / operand)
        case Kind.TANH:
            return logits.tanh(torch.promote_types(example_value(node).dtype, torch.float32))
        case Kind.BIAS:
            return logits.plus(Logits([], [], operand.flatten().clone()))
        case Kind.SUM:
            terms = [term for parent in step.parents for term in head.steps[parent].terms]
            return _widest_first(logits.plus(known[step.parents[1]]), terms)
    return logits


def _widest_first(logits: Logits, terms: Sequence[Term]) -> Logits:
    order = sorted(range(len(terms)), key=lambda at: -terms[at].shape[1])
    hiddens, weights = ([part[at] for at in order] for part in (logits.hiddens, logits.weights))
    return dataclasses.replace(logits, hiddens=hiddens, weights=weights)


def _return_instead(node: Node, step: Step, logits: Logits, chunk_rows: int) -> LateOutput:
    graph = node.graph
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    places = tuple(at for at, result in enumerate(results) if result is node)

    def appended(proxy: Any) -> int:
        results.append(_node(proxy))
        return len(results) - 1

    first, *others = logits.hiddens
    late = LateOutput(
        places,
        (places[0], *map(appended, others)),
        None if logits.bias is None else appended(logits.bias),
        None if logits.cap is None else appended(logits.cap),
        tuple((inputs.index(term.weight), term.transposed) for term in step.terms),
        example_value(node).dtype,
        step.detached,
        chunk_rows,
    )
    output.args = (tuple(_node(first) if result is node else result for result in results),)
    return late


def _node(proxy: Any) -> Node:
    assert isinstance(proxy, fx.Proxy)
    return proxy.node
