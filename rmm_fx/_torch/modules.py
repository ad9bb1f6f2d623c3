"""The insides of `nn.Module`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from rmm_fx._torch.lookup import need

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called, or `module` is what `torch.compile` returned."""
    state = vars(module)
    return state.get("_compiled_call_impl") is not None or "_orig_mod" in children(module)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or else `module` itself."""
    return children(module).get("_orig_mod", module)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, safe on a half-built module, and lists a repeated child again."""
    return getattr(module, "__dict__", {}).get("_modules", {})


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [hook for table in _HOOK_TABLES for hook in getattr(module, table).values()]


def has_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, table) for table in _HOOK_TABLES)


def copy_users_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """A copy of a `GraphModule` loses the hooks on the module itself. Export's own stay behind."""
    for table in _HOOK_TABLES:
        for key, hook in getattr(source, table).items():
            if not getattr(hook, "__module__", "").startswith("torch."):
                getattr(target, table)[key] = hook
    for table in _HOOK_OPTIONS:
        getattr(target, table).update(getattr(source, table))
    target._is_full_backward_hook = source._is_full_backward_hook


def has_global_hooks() -> bool:
    """Whether a hook is registered for every module at once."""
    registry = torch.nn.modules.module
    return bool(
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's buffers, and the constant tensors among its other attributes."""
    values = [*vars(module).get("_buffers", {}).values(), *vars(module).values()]
    tensors = [value for value in values if issubclass(type(value), torch.Tensor)]
    return [t for t in tensors if not (t.requires_grad or isinstance(t, torch.nn.Parameter))]


def modules_being_called() -> Iterator[torch.nn.Module]:
    """No other frame is read: that would keep its variables alive until it returns."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module._wrapped_call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def fsdp_pairs(module: torch.nn.Module) -> list[tuple[torch.Tensor, Any]]:
    """Each parameter that `fully_shard(module)` manages: sharded, and gathered once it has been."""
    if not isinstance(module, need("distributed.fsdp", "FSDPModule")):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    entries = [entry for group in groups if group for entry in group.fsdp_params]
    return [(entry.sharded_param, getattr(entry, "_unsharded_param", None)) for entry in entries]
