"""The ways to run a model, by name.

eager, inductor    as they sound
checkpoint         Inductor, with Hugging Face's checkpointing on
budget=0.5         Inductor, with torch's `activation_memory_budget`
rmm                this product; options follow a colon, as in `rmm:ratio=8,sketch=dct`
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch

from rmm_fx import _torch


def rmm_options(variant: str) -> dict[str, Any]:
    pairs = [item.partition("=") for item in variant.partition(":")[2].split(",") if item]
    return {
        key: value if key in ("sketch", "mode", "policy", "compiler") else json.loads(value)
        for key, _, value in pairs
    }


def prepare(model: Any, variant: str, dynamic: bool | None = None) -> Callable[..., Any]:
    """Peers change torch's global settings, so a process should run one variant only."""
    if variant == "eager":
        return model
    if variant.partition(":")[0] == "rmm":
        return torch.compile(model, backend="rmm", options=rmm_options(variant), dynamic=dynamic)
    if variant == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        _torch.tracing_through_checkpoints().__enter__()
    elif variant.startswith("budget="):
        _torch.need("_functorch", "config").activation_memory_budget = float(variant[7:])
    elif variant.partition(":")[0] != "inductor":
        raise ValueError(f"unknown variant {variant!r}. The variants are:\n{__doc__}")
    return torch.compile(model, dynamic=dynamic, **rmm_options(variant))
