"""The ways to run a model, by name.

eager, inductor    as they sound
checkpoint         Inductor, with Hugging Face's checkpointing on
budget=0.5         Inductor, with torch's `activation_memory_budget`
chunked            Inductor, on a causal model rewritten to use `F.linear_cross_entropy` in chunks
auto_chunker       Inductor's pass of that name, on a model wrapped to return its loss alone
rmm                this product; options follow a colon, as in `rmm:ratio=8,sketch=dct`
checkpoint+rmm     any of these, with Hugging Face's checkpointing on
"""

from __future__ import annotations

import contextlib
import functools
import json
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rmm_fx
from rmm_fx import _torch
from rmm_fx.backend.options import parse_options

_SETTINGS = contextlib.ExitStack()
_CHECKPOINTED = "checkpoint+"


def rmm_options(variant: str) -> dict[str, Any]:
    pairs = [item.partition("=") for item in variant.partition(":")[2].split(",") if item]
    return {
        key: value if key in ("sketch", "mode", "policy", "compiler") else json.loads(value)
        for key, _, value in pairs
    }


def own_settings() -> contextlib.AbstractContextManager[Any]:
    """A context at whose end the settings that `prepare` changed are as they were."""
    return _SETTINGS


def policy_of(variant: str) -> rmm_fx.Policy | None:
    """The policy of an rmm variant, without its options for the compiler."""
    if variant.removeprefix(_CHECKPOINTED).partition(":")[0] != "rmm":
        return None
    options = rmm_options(variant)
    return parse_options(options.pop("mode", None), options).policy


def set_checkpointing(model: Any, variant: str) -> bool:
    """Turn it on if the variant has it, and say whether it does."""
    if wanted := variant == "checkpoint" or variant.startswith(_CHECKPOINTED):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return wanted


def prepare(
    model: Any, variant: str, blocks: Sequence[Any] = (), **more: Any
) -> Callable[..., Any]:
    """Compile the model, or else each of its `blocks`. `more` are further options for rmm.

    Peers other than Inductor change torch's global settings: see `own_settings`.
    """
    if set_checkpointing(model, variant):
        _SETTINGS.enter_context(_torch.tracing_through_checkpoints())
        variant = variant.partition("+")[2] or "inductor"
    kind, keywords = variant.partition(":")[0], rmm_options(variant)
    if kind == "eager":
        return model
    if kind == "rmm":
        keywords = {"backend": "rmm", "options": {**keywords, **more}}
    elif kind == "chunked":
        model = functools.partial(_with_chunked_loss, model)
    elif kind == "auto_chunker":
        model = functools.partial(_loss_alone, model)
        # At its own threshold of 8, it passes over these heads.
        settings = {"enable": True, "amplify_ratio_threshold": 2}
        keywords = {"options": {f"auto_chunker.{key}": value for key, value in settings.items()}}
    elif kind.startswith("budget="):
        patch = _torch.need("_functorch.config", "patch")
        _SETTINGS.enter_context(patch(activation_memory_budget=float(kind[7:])))
    elif kind != "inductor":
        raise ValueError(f"unknown variant {variant!r}. The variants are:\n{__doc__}")
    for block in blocks:
        block.compile(**keywords)
    return model if blocks else torch.compile(model, **keywords)


def _loss_alone(model: Any, **batch: Tensor) -> Any:
    return types.SimpleNamespace(loss=model(**batch).loss)


def _with_chunked_loss(model: Any, labels: Tensor, **batch: Tensor) -> Any:
    """It needs torch 2.13."""
    loss = functional.linear_cross_entropy(
        model.model(**batch).last_hidden_state.flatten(0, 1),
        model.lm_head.weight,
        functional.pad(labels[:, 1:], (0, 1), value=-100).flatten(),
        options=torch.nn.LinearCrossEntropyOptions(),
    )
    return types.SimpleNamespace(loss=loss)
