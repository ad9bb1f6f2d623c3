"""How fast a device is, for the cost model. Only ratios of times matter: none is ever reported."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from rmm_fx.sketches.sampled import uses_triton


@dataclass(frozen=True)
class Machine:
    """FLOPs and bytes a second, and the seconds that a launch takes."""

    flops: float
    bandwidth: float
    launch: float

    def moving(self, count: float, launches: float = 1) -> float:
        """The seconds that it takes to read or write `count` bytes."""
        return count / self.bandwidth + launches * self.launch


def machine_for(tensor: torch.Tensor) -> Machine:
    """The tensor's device, with its speed on matmuls of the tensor's type."""
    narrow = tensor.element_size() < 4
    if tensor.device.type == "cpu":
        return Machine(600e9 if narrow else 150e9, 15e9, 0)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Machine(600e12 if narrow else 300e12 if tf32 else 50e12, 2.5e12, 5e-6)


def sampling_launches() -> int:
    """The launches that one draw adds on a GPU."""
    return 6 if uses_triton() else 23
