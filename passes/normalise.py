"""Bring a joint graph to the form that the other passes read. Its results do not change."""

from __future__ import annotations

from torch import fx

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.insert import insert

_INHERITED = ("partitioner_tag", "nn_module_stack", "recompute", "ac_graph_id", "custom")


def normalise(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if operator_name(node) == "native_dropout":
            _expose_mask(node)
    module.graph.eliminate_dead_code()
    # Under autocast, q, k and v each cast a copy of their own until this merges them.
    module.graph = _torch.eliminate_common_subexpressions(module.graph)


def _expose_mask(dropout: fx.Node) -> None:
    """Write dropout's output as input times mask, so that backward can rebuild it.

    Inductor does the same, unless `fallback_random` is set.
    """
    _, probability, training = dropout.args
    results = {user.args[1]: user for user in dropout.users}
    if not (training and isinstance(probability, float) and probability < 1 and len(results) == 2):
        return
    (output,) = insert(
        lambda x, mask: [x * mask * (1 / (1 - probability))],
        [nodes.source(dropout), results[1]],
        results[1].next,
        {key: dropout.meta[key] for key in _INHERITED if key in dropout.meta},
    )
    if nodes.same_sizes(nodes.value(output).stride(), nodes.value(results[0]).stride()):
        results[0].replace_all_uses_with(output)
