"""The autograd engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rmm_fx._torch.lookup import need


def run_exactly_once(operator: Any) -> None:
    """Declare that a custom operator has an effect, so that no partitioner repeats it."""
    operator.register_effect(need("_library.effects", "EffectType").ORDERED)


def in_reentrant_recompute() -> bool:
    """Whether this forward pass is being replayed by a reentrant checkpoint."""
    node = torch._C._current_autograd_node()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return node is not None and (hooks is None or "checkpoint" not in hooks[0].__module__)


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], Any]) -> None:
    """Run `callback` when the backward pass now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
