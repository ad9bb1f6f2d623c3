"""Symbolic sizes."""

from __future__ import annotations

from typing import Any

import torch

from rmm_fx._torch.lookup import need


def hint(size: int | torch.SymInt) -> int:
    """A size's value in the batch being compiled, without a guard on it."""
    if isinstance(size, int):
        return size
    return 1024 if size.node.hint is None else int(size.node.hint)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for every batch, without a guard on it."""
    return bool(need("fx.experimental.symbolic_shapes", "statically_known_true")(condition))


def clamp_size(size: int, least: int, most: int) -> int:
    """`min(most, max(least, size))` for sizes that may be symbolic, without a guard on them."""
    # Dynamo in torch 2.11 cannot trace `sym_max` of plain numbers.
    if all(isinstance(value, int) for value in (size, least, most)):
        return min(most, max(least, size))
    return torch.sym_min(most, torch.sym_max(least, size))


def depends_on_data(value: Any) -> bool:
    """Whether a size, or a tensor's shape, is known only once other tensors' values are."""
    sized = isinstance(value, torch.Tensor | torch.SymInt)
    return sized and bool(need("fx.experimental.symbolic_shapes", "free_unbacked_symbols")(value))


def upper_bound(size: int | torch.SymInt) -> int | None:
    """The most that a size can be, without a guard on it. None if it has no limit."""
    if isinstance(size, int):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**62 else None


def has_values(tensor: torch.Tensor) -> bool:
    """Meta and fake tensors have only a shape."""
    return not tensor.is_meta and not need("_subclasses.fake_tensor", "is_fake")(tensor)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail without waiting for the device, as its own kernels do for a bad index."""
    torch._assert_async(condition, message)
