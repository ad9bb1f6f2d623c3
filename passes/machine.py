"""How fast a device is, for the cost model. Only ratios of times matter: none is ever reported.

A GPU's speed is worked out from the properties that its driver reports. Nothing is timed, so every
process with the same kind of card makes the same plan. Inductor's own figures would not do: its
table counts sparse FLOPs for some cards and gives an L4 an H100's bandwidth, and for the other
cards it runs `nvidia-smi`.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Machine:
    """FLOPs and bytes a second, and the seconds that a launch takes."""

    flops: float
    bandwidth: float
    launch: float

    def moving(self, count: float, launches: float = 1) -> float:
        """The seconds that it takes to read or write `count` bytes."""
        return count / self.bandwidth + launches * self.launch


class _Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    hertz: float
    bandwidth: float
    geforce: bool


class _Rates(NamedTuple):
    """The dense FLOPs of one multiprocessor in one cycle. 0 where no tensor core takes the type."""

    fp16: int
    bf16: int
    tf32: int
    fp32: int
    fp64: int


# By the first compute capability that has them.
_RATES = {
    (0, 0): _Rates(0, 0, 0, 256, 8),
    (7, 0): _Rates(1024, 0, 0, 128, 64),  # V100
    (7, 5): _Rates(1024, 0, 0, 128, 4),  # T4
    (8, 0): _Rates(2048, 2048, 1024, 128, 128),  # A100
    (8, 6): _Rates(1024, 1024, 512, 256, 4),  # A10, L4, RTX 30 and 40
    (9, 0): _Rates(4096, 4096, 2048, 256, 256),  # H100, H200
    (10, 0): _Rates(8192, 8192, 4096, 256, 128),  # B200
    (12, 0): _Rates(1024, 1024, 512, 256, 4),  # RTX 50
}
# The share of its peak that a large kernel reaches: on tensor cores, and otherwise.
_TENSOR_SHARE, _SHARE = 0.6, 0.75
_LAUNCH_SECONDS = 5e-6
# With fewer rows, a matmul spends too long on packing its weight.
_LEAST_CHUNK_ROWS = 512
# This stands for `meta` and for any accelerator that cannot be read. Few have more FLOPs for each
# byte, so a sketch that pays here is likely to pay there.
_H100 = _Card((9, 0), 132, 1.98e9, 3.35e12, geforce=False)


def machine_for(tensor: torch.Tensor) -> Machine:
    """The tensor's device, with its speed on matmuls of the tensor's type."""
    if tensor.device.type == "cpu":
        return Machine(600e9 if tensor.element_size() < 4 else 150e9, 15e9, 0)
    card = _card(tensor.device)
    flops = card.multiprocessors * card.hertz * _flops_per_cycle(card, tensor.dtype)
    return Machine(flops, _SHARE * card.bandwidth, _LAUNCH_SECONDS)


def least_chunk_rows(tensor: torch.Tensor) -> int:
    """The rows of a head's chunk at which adding to the weight's gradient takes no extra time.

    That reads and writes 8 bytes for each weight, while the matmul does 2 FLOPs a row for each.
    """
    device = machine_for(tensor)
    return max(256 * round(4 * device.flops / device.bandwidth / 256), _LEAST_CHUNK_ROWS)


def sampling_launches() -> int:
    """The launches that one draw adds on a GPU.

    Two check the row sizes and find the centre, two read the output gradient and draw, and two
    gather the rows of either side.
    """
    return 6


def _flops_per_cycle(card: _Card, dtype: torch.dtype) -> float:
    rates = _RATES[max(first for first in _RATES if first <= card.capability)]
    if dtype.itemsize >= 8:
        return _SHARE * rates.fp64
    if dtype.itemsize == 4:
        tensor_rate = rates.tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 0
    else:
        tensor_rate = rates.bf16 if dtype == torch.bfloat16 else rates.fp16
    # A GeForce's tensor cores run at half speed when they sum in fp32, as torch has them do.
    return max(_TENSOR_SHARE * tensor_rate / (2 if card.geforce else 1), _SHARE * rates.fp32)


@functools.cache
def _card(device: torch.device) -> _Card:
    # AMD's cards also go by "cuda", but their capabilities mean something else.
    if device.type != "cuda" or torch.version.hip:
        return _H100
    try:
        found = torch.cuda.get_device_properties(device)
        # Clocks are in kHz and the bus is in bits. Memory transfers twice in each cycle.
        bandwidth = 2 * 1e3 * found.memory_clock_rate * found.memory_bus_width / 8
        card = _Card(
            (found.major, found.minor),
            found.multi_processor_count,
            1e3 * found.clock_rate,
            bandwidth,
            "GeForce" in found.name,
        )
    except (AssertionError, AttributeError, RuntimeError):
        # There is no driver behind a fake tensor.
        return _H100
    return card if min(card.multiprocessors, card.hertz, card.bandwidth) > 0 else _H100
