"""The autograd engine."""

from __future__ import annotations

import contextlib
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
    return node is not None and not in_a_checkpoint()


def in_a_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is running its code, for the first time or again."""
    return _is_checkpoint(_saved_tensor_hooks())


def hooks_restoring_types() -> contextlib.AbstractContextManager[Any]:
    """Have the user's saved-tensor hooks give each tensor back in the type that it had.

    Hooks that cast everything to half and back to float suit a graph that saves only floats. Our
    graphs save integers too, and Inductor's kernels would read the floats' bits as those.
    """
    hooks = _saved_tensor_hooks()
    # AOTAutograd compiles hooks that are graphs into its own.
    if hooks is None or _is_checkpoint(hooks) or isinstance(hooks[0], torch.fx.GraphModule):
        return contextlib.nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (pack(tensor), tensor.dtype), lambda saved: unpack(saved[0]).to(saved[1])
    )


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _is_checkpoint(hooks: Any) -> bool:
    return hooks is not None and "checkpoint" in (getattr(hooks[0], "__module__", None) or "")


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


def after_backward(callback: Callable[[], Any]) -> None:
    """Run `callback` when the backward pass now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
