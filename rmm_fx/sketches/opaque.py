"""Keep small steps of a sketch away from Inductor's C++ backend.

There, fusing them gains nothing and takes longer than compiling the model. On a GPU each step would
be many launches, so it is traced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Step = TypeVar("Step", bound=Callable[..., Any])


def opaque_on_cpu(step: Step, fake: Callable[..., Any] | None = None) -> Step:
    """`step`, as one operator where its first argument is on the CPU.

    `fake` gives empty results of the right shapes. Without it, `step` itself runs on fake tensors.
    """
    operator = torch.library.custom_op(f"rmm_fx::{step.__name__}", step, mutates_args=())
    operator.register_fake(fake or step)

    @functools.wraps(step)
    def call(first: Any, *rest: Any) -> Any:
        return (operator if _on_cpu(first) else step)(first, *rest)

    return cast(Step, call)


def _on_cpu(tensors: Tensor | list[Tensor]) -> bool:
    return (tensors[0] if isinstance(tensors, list) else tensors).device.type == "cpu"
