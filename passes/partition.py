"""Ask the stock partitioner what Inductor would save, and have it cut where the plan says."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import Graphs, operator_name
from rmm_fx.passes.find.heads import find_chunked_heads
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan.ledger import Ledger


def inductor_graphs(joint: Joint, arguments: Any, options: dict[str, Any]) -> Graphs:
    """Inductor's own two graphs. The joint graph is left as it was."""
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in joint.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    module = fx.GraphModule(joint.module, graph)
    module.meta = copy.copy(joint.module.meta)
    return _torch.min_cut(module, arguments, **options)


def saved_by(backward: fx.GraphModule, joint: Joint) -> set[Node]:
    """The nodes of the joint graph whose memory a backward graph takes from forward."""
    by_name = {node.name: node for node in joint.graph.nodes}
    inputs = [by_name.get(node.name) for node in backward.graph.find_nodes(op="placeholder")]
    tensors = {nodes.storage(node) for node in inputs if node and nodes.is_tensor(node)}
    return tensors - joint.backward


def activation_bytes(backward: fx.GraphModule, joint: Joint) -> int:
    return sum(map(nodes.nbytes, saved_by(backward, joint) - joint.static - early_gradients(joint)))


def early_gradients(joint: Joint) -> frozenset[Node]:
    """The parameters' gradients that forward forms. It saves them, but they are no activations."""
    return frozenset().union(*(head.weight_gradients for head in find_chunked_heads(joint)))


def ledger_of(backward: fx.GraphModule, joint: Joint) -> Ledger:
    # torch's own memory budget of 0 draws dropout's seeds again in backward, and gets other masks.
    seeds = {node for node in joint.graph.nodes if operator_name(node) == "inductor_seeds"}
    return Ledger.of(joint, saved_by(backward, joint) | seeds)


def cut(
    joint: Joint, saved: Collection[Node], baseline: Ledger, arguments: Any, options: dict[str, Any]
) -> Graphs:
    """Partition so that backward reads `saved`, and computes whatever else it needs."""
    ledger = Ledger.of(joint, saved)
    _torch.forget_recompute_requests(joint.module)
    for node in joint.graph.nodes:
        if node.op != "call_function" or node in joint.backward or not nodes.holds_tensors(node):
            continue
        if not nodes.is_view(node):
            again = node in ledger.recomputed or (
                operator_name(node) == "getitem" and nodes.source(node) in ledger.recomputed
            )
            _torch.tag_for_partitioner(node, recompute=again)

    # The partitioner obeys a tag to save only on nodes that a forward output needs. So the others,
    # the seed among them, are forward outputs for as long as it runs.
    temporary = [n for n in joint.sorted(ledger.saved - joint.forward) if n.op == "call_function"]
    count = joint.forward_outputs
    _torch.splice_outputs(joint.graph.output_node(), count, count, temporary)
    as_inductor = any(map(nodes.makes_random_numbers, baseline.recomputed))
    with _torch.obeying_tags(private_generators=as_inductor):
        forward, backward = _torch.min_cut(
            joint.module, arguments, **{**options, "num_fwd_outputs": count + len(temporary)}
        )
    _torch.splice_outputs(forward.graph.output_node(), count, count + len(temporary), [])
    forward.graph.eliminate_dead_code()
    forward.recompile()
    _check(saved_by(backward, joint), ledger, saved)
    return forward, backward


def _check(found: set[Node], ledger: Ledger, planned: Collection[Node]) -> None:
    """An input that the plan lacks costs memory. One that is missing is computed again, and a seed
    that is drawn again gives wrong gradients.
    """
    # The partitioner may keep a scalar to read a number from, and each graph has its constants.
    unplanned = [n for n in found.difference(planned) if nodes.shape(n) and n.op != "get_attr"]
    missing = [node for node in ledger.saved - found if node.op == "call_function"]
    if unplanned or missing:
        raise RuntimeError(
            f"the partitioner of torch {torch.__version__} did not cut the graph as rmm-fx "
            f"planned: backward reads {sorted(unplanned)[:5]} and computes {sorted(missing)[:5]}"
        )
