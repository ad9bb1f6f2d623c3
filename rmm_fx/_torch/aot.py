"""AOTAutograd's joint graph, and the stock partitioner."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rmm_fx._torch.graphs import flatten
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
    """Swap fake parameters for the real ones that they stand for. DDP hands us their fakes, and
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
            if (
                isinstance(tensor, torch.nn.Parameter)
                and fake is not None
                and not fake_mode_of(tensor)
            ):
                real[identity(fake)] = tensor
    return [real.get(identity(value), value) for value in values]


def min_cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
    partition = need("_functorch.partitioners", "min_cut_rematerialization_partition")
    return partition(joint, inputs, **options)


def obeying_tags() -> contextlib.AbstractContextManager[Any]:
    """Stop the stock partitioner from merging nodes, or from applying torch's budget again."""
    return need("_functorch.config", "patch")(cse=False, activation_memory_budget=1.0)


def accept_as_partitioner(cls: type) -> None:
    need("_inductor.custom_graph_pass", "CustomPartitionerFn").register(cls)


def torch_memory_budget() -> float:
    return float(need("_functorch.config", "activation_memory_budget"))
