"""Steps of a sketch that Inductor calls as single operators, and does not look into.

Compiling them would take longer than compiling the model. On a CPU it would gain nothing. On a GPU
it would make some twenty launches of what `kernels` does in a few.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rmm_fx import _torch

Step = TypeVar("Step", bound=Callable[..., Any])

_KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_kernel(fake: Callable[..., Any]) -> Callable[[Step], Step]:
    """Make a step one operator. On a GPU it runs its namesake in `kernels`, if Triton can.

    `fake` gives empty results of the right shapes. The plain step stays in reach as `__wrapped__`.
    """

    def decorate(step: Step) -> Step:
        operator = _operator(step, fake)

        @operator.register_kernel("cuda")
        def _(first: Tensor, *rest: Any) -> Any:
            if not has_kernels(first):
                return step(first, *rest)
            from rmm_fx.sketches import kernels

            # Triton launches on the current device, wherever its arguments are.
            with torch.cuda.device(first.device):
                return getattr(kernels, step.__name__)(first, *rest)

        @functools.wraps(step)
        def call(*arguments: Any) -> Any:
            return operator(*arguments)

        return cast(Step, call)

    return decorate


def opaque_on_cpu(step: Step) -> Step:
    """`step`, as one operator on the CPU. On a GPU it is traced, and fuses with what reads it."""
    operator = _operator(step, step)

    @functools.wraps(step)
    def call(first: Tensor, *rest: Any) -> Any:
        return (operator if first.device.type == "cpu" else step)(first, *rest)

    return cast(Step, call)


def has_kernels(tensor: Tensor) -> bool:
    """Whether the hand-written kernels take this tensor."""
    return tensor.is_cuda and tensor.dtype in _KERNEL_TYPES and triton_works()


@functools.cache
def triton_works() -> bool:
    """Whether Triton is installed, supports the GPU, and finds the C compiler that it needs."""
    if not _torch.need("utils._triton", "has_triton")():
        return False
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception:  # Building its driver fails in many ways, and the plain steps need none.
        return False
    return True


def _operator(step: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(f"rmm_fx::{step.__name__}", step, mutates_args=())
    operator.register_fake(fake)
    return operator
