"""Ask the stock partitioner what it would save, and tell it what to save instead."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from rmm_fx import _torch
from rmm_fx._torch import Graphs, operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.joint import Joint
from rmm_fx.passes.ledger import Ledger


def partition_copy(joint: Joint, inputs: Any, options: dict[str, Any]) -> Graphs:
    """Inductor's own two graphs. The joint graph is left as it was."""
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in joint.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    module = fx.GraphModule(joint.module, graph)
    module.meta = copy.copy(joint.module.meta)
    return _torch.min_cut(module, inputs, num_fwd_outputs=joint.forward_outputs, **options)


def saved_by(backward: fx.GraphModule, joint: Joint) -> set[Node]:
    """The nodes of the joint graph whose memory a backward graph takes from forward."""
    by_name = {node.name: node for node in joint.graph.nodes}
    inputs = [by_name.get(node.name) for node in backward.graph.find_nodes(op="placeholder")]
    tensors = {nodes.storage(node) for node in inputs if node and nodes.is_tensor(node)}
    return tensors - joint.backward


def activation_bytes(backward: fx.GraphModule, joint: Joint) -> int:
    return sum(map(nodes.nbytes, saved_by(backward, joint) - joint.static))


def dropout_seeds(joint: Joint) -> set[Node]:
    """torch's own memory budget of 0 draws these again in backward, and so gets other masks."""
    return {node for node in joint.graph.nodes if operator_name(node) == "inductor_seeds"}


def partition_as(ledger: Ledger, inputs: Any, options: dict[str, Any]) -> Graphs:
    """Partition so that backward reads exactly the ledger's saved tensors."""
    joint = ledger.joint
    for node in joint.graph.nodes:
        # The ledger already reflects the user's checkpoints and torch's budget.
        for key in ("recompute", "ac_graph_id", "memory_budget"):
            node.meta.pop(key, None)
        if node.op != "call_function" or node in joint.backward or not nodes.holds_tensors(node):
            continue
        if not nodes.is_view(node):
            again = node in ledger.recomputed or (
                operator_name(node) == "getitem" and nodes.source(node) in ledger.recomputed
            )
            node.meta["recompute"] = (
                CheckpointPolicy.MUST_RECOMPUTE if again else CheckpointPolicy.MUST_SAVE
            )

    # The partitioner obeys MUST_SAVE only on nodes that a forward output needs. So the others,
    # the seed among them, are forward outputs for as long as it runs.
    guests = [
        node for node in joint.sorted(ledger.saved - joint.forward) if node.op == "call_function"
    ]
    count = joint.forward_outputs
    output = joint.graph.output_node()
    _splice_outputs(output, count, count, guests)
    with _torch.obeying_tags():
        forward, backward = _torch.min_cut(
            joint.module, inputs, num_fwd_outputs=count + len(guests), **options
        )
    _splice_outputs(forward.graph.output_node(), count, count + len(guests), [])
    forward.graph.eliminate_dead_code()
    forward.recompile()
    if any(operator_name(node) == "rmm_fx::seed" for node in backward.graph.nodes):
        raise RuntimeError(
            f"the partitioner of torch {torch.__version__} draws rmm-fx's seed again in backward, "
            "which would give wrong gradients"
        )
    return forward, backward


def _splice_outputs(output: Node, start: int, stop: int, new: list[Node]) -> None:
    values = _torch.flatten(output.args)[0]
    for key in ("desc", "output_stack_traces"):
        if key in output.meta:
            entries = list(output.meta[key])
            output.meta[key] = [*entries[:start], *[None] * len(new), *entries[stop:]]
    output.args = ((*values[:start], *new, *values[stop:]),)
