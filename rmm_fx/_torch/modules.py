"""The insides of `nn.Module`."""

from __future__ import annotations

from typing import Any

import torch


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


def has_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind) for kind in kinds)
