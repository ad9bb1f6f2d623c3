"""AOTAutograd's joint graph, and the stock partitioner."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rmm_fx._torch.graphs import flatten, mutates
from rmm_fx._torch.lookup import need

Graphs = tuple[fx.GraphModule, fx.GraphModule]


def input_indices(primals: Sequence[fx.Node]) -> list[int | None]:
    """Which input of the compiled function each primal of a joint graph is, or is a shard of."""
    # Inductor's "lite" mode traces the joint graph again, which loses the descriptions.
    return [
        _index_of(node.meta["desc"]) if "desc" in node.meta else at
        for at, node in enumerate(primals)
    ]


def gradient_indices(output: fx.Node, forward_outputs: int) -> list[int | None]:
    """Which input of the compiled function each backward output is the gradient of."""
    if "desc" not in output.meta:
        return list(range(len(flatten(output.args)[0]) - forward_outputs))
    return [_index_of(entry) for entry in flatten(output.meta["desc"])[0][forward_outputs:]]


def _index_of(description: Any) -> int | None:
    for link in ("base", "grad_of"):
        if hasattr(description, link):
            return _index_of(getattr(description, link))
    plain = need("_functorch._aot_autograd.descriptors", "PlainAOTInput")
    return int(description.idx) if isinstance(description, plain) else None


def real_tensors(values: Sequence[Any]) -> list[Any]:
    """Swap fake tensors for the real ones that they stand for. DDP hands us their fakes, and
    functorch detached copies of those.
    """

    def identity(tensor: torch.Tensor) -> Any:
        if type(tensor) is not need("_subclasses", "FakeTensor") or tensor.layout != torch.strided:
            return id(tensor)
        return tensor.untyped_storage()._cdata, str((tensor.storage_offset(), tensor.shape))

    fake_mode_of = need("_subclasses.fake_tensor", "maybe_get_fake_mode")
    real: dict[Any, torch.Tensor] = {}
    for mode in {fake_mode_of(value) for value in values} - {None}:
        converter = mode.fake_tensor_converter.meta_converter
        for tensor, key in list(converter.describer.lookup_tensor.items()):
            fake = converter.tensor_memo.get(key)
            if fake is None or fake_mode_of(tensor):
                continue
            if isinstance(tensor, torch.nn.Parameter) or identity(fake) not in real:
                real[identity(fake)] = tensor
    return [real.get(identity(value), value) for value in values]


def min_cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
    partition = need("_functorch.partitioners", "min_cut_rematerialization_partition")
    return partition(joint, inputs, **options)


def obeying_tags(private_generators: bool) -> contextlib.AbstractContextManager[Any]:
    """Stop the stock partitioner from merging nodes, applying torch's budget again, or waiting for
    other ranks, which may not be cutting a graph.

    On CUDA it gives each recomputed random operator a generator of its own, which `manual_seed` and
    a saved state do not reach. Without `private_generators` it saves the device's state instead.
    """
    changes = {"cse": False, "activation_memory_budget": 1.0, "_sync_decision_cross_ranks": False}
    if not private_generators:
        changes["graphsafe_rng_functionalization"] = False
    return need("_functorch.config", "patch")(changes)


def forget_recompute_requests(joint: fx.GraphModule) -> None:
    """Remove the marks of the user's checkpoints and of torch's own budgets."""
    budget = getattr(fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    for node in joint.graph.nodes:
        for key in ("recompute", "ac_graph_id", "memory_budget"):
            node.meta.pop(key, None)
    for module in joint.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if budget in (custom := node.meta.get("custom", {})):
                node.meta["custom"] = {key: value for key, value in custom.items() if key != budget}


def tag_for_partitioner(node: fx.Node, recompute: bool) -> None:
    policy = need("utils.checkpoint", "CheckpointPolicy")
    node.meta["recompute"] = policy.MUST_RECOMPUTE if recompute else policy.MUST_SAVE


def splice_outputs(output: fx.Node, start: int, stop: int, new: list[fx.Node]) -> None:
    """Put `new` in the place of a graph's outputs from `start` to `stop`."""
    values = flatten(output.args)[0]
    for key in ("desc", "output_stack_traces"):
        if key in output.meta:
            entries = list(output.meta[key])
            output.meta[key] = [*entries[:start], *[None] * len(new), *entries[stop:]]
    output.args = ((*values[:start], *new, *values[stop:]),)


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def starts_backward(node: fx.Node) -> bool:
    """Whether a node belongs to backward whatever it reads."""
    tag = node.meta.get("partitioner_tag")
    forced = tag == "must_be_in_backward" or (tag == "is_backward" and mutates(node))
    return forced or is_tangent(node)


def accept_as_partitioner(cls: type) -> None:
    need("_inductor.custom_graph_pass", "CustomPartitionerFn").register(cls)


def torch_memory_budget() -> float:
    return float(need("_functorch.config", "activation_memory_budget"))
