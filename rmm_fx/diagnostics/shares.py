"""`rows_kept`: what the latest backward pass did in each layer."""

from __future__ import annotations

from torch import nn

from rmm_fx import _torch
from rmm_fx.names import Names, matrix_parameters
from rmm_fx.sketches import meters


def rows_kept(model: nn.Module) -> dict[str, float]:
    """For each layer, the share of the batch's rows that its latest weight gradient came from.

    It is 1 for an exact gradient. A layer that has not been trained through rmm-fx is left out.
    """
    model = _torch.uncompiled(model)
    names = Names(model.modules())
    # Under FSDP2, a graph reads a gathered copy of each weight.
    gathered = {
        id(shard): whole for module in model.modules() for shard, whole in _torch.fsdp_pairs(module)
    }
    shares = {
        names.of_layer(module, attribute)[0]: meters.latest(gathered.get(id(weight), weight))
        for module, attribute, weight in matrix_parameters(model.modules())
    }
    return {name: float(share) for name, share in shares.items() if share is not None}
