"""Tell tensor parallelism from the other ways to split a model.

Tensor-parallel ranks share a batch, and nothing averages the gradients of a layer that is not
split, so that layer must stay exact. Under FSDP and expert parallelism each rank has a batch of its
own, and those gradients are averaged.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import distributed, nn

from rmm_fx import _torch
from rmm_fx.names import within


def several_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def split_dims(tensor: Any) -> list[int]:
    """The dimensions along which a DTensor is split, in the order of its mesh."""
    placements = getattr(tensor, "placements", ())
    return [place.dim for place in placements if not (place.is_replicate() or place.is_partial())]


def is_tensor_parallel(graph_inputs: Sequence[Any], models: Iterable[nn.Module]) -> bool:
    if not several_ranks():
        return False
    modules = within(models)
    # Whether or not FSDP has gathered a weight just now, the first split of its shard is FSDP's.
    shards = [shard for module in modules for shard, _ in _torch.fsdp_pairs(module)]
    managed = set(map(id, shards))
    parameters = [p for module in modules for p in module.parameters(recurse=False)]
    splits = [(shard, split_dims(shard)[1:]) for shard in shards]
    splits += [(t, split_dims(t)) for t in (*graph_inputs, *parameters) if id(t) not in managed]
    return any(not _is_by_expert(tensor, dims) for tensor, dims in splits if dims)


def _is_by_expert(tensor: Any, dims: list[int]) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.dim() == 3 and set(dims) == {0}


def is_sharded(models: Iterable[nn.Module]) -> bool:
    """Under FSDP2. The parameters of FSDP1 are no `nn.Parameter`s while they are in use."""
    return several_ranks() and any(map(_torch.fsdp_pairs, within(models)))
