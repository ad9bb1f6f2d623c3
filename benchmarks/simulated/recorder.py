"""What a step launches and allocates, and how long a roofline says that it takes."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from benchmarks.simulated import attention, traffic
from benchmarks.simulated.device import Device, on_device, storage_of
from benchmarks.simulated.kernels import Kernel
from rmm_fx._torch import need

# These are shares of an H200's peaks: 80% of its bandwidth, and 65% and 35% of its bf16 FLOPs.
# It runs the same code as an H100, and it is the card whose records the model is checked against.
BANDWIDTH = 3.84e12
MATMUL_FLOPS = 640e12
ATTENTION_FLOPS = 350e12
LAUNCH_SECONDS = 2e-6
# A matmul in tf32 and in fp32 runs at these shares of bf16's rate.
_TF32, _FP32 = 1 / 2, 67 / 989
# The caching allocator rounds each request up to this.
_BLOCK_BYTES = 512
# These read only as much of their first argument as they return.
_GATHERS = {"index", "index_select", "gather", "embedding"}


@dataclass(frozen=True)
class Launch:
    name: str
    bytes_moved: int
    flops: int = 0
    flops_per_second: float = MATMUL_FLOPS

    @property
    def seconds(self) -> float:
        busy = max(self.bytes_moved / BANDWIDTH, self.flops / self.flops_per_second)
        return LAUNCH_SECONDS + busy


class Recorder(Device):
    """Notes every launch, and the bytes alive of those allocated while it is active."""

    def __init__(self, live_share: float = 1) -> None:
        super().__init__(live_share)
        self.launches: list[Launch] = []
        self.kernels: set[Kernel] = set()
        self.live_bytes = self.peak_bytes = 0

    def launch(self, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        moved = kernel.traffic
        if moved is None:
            moved = traffic.of_hand_written(kernel.name, on_device(arguments))
        self.launches.append(Launch(kernel.name, moved))
        self.kernels.add(kernel)

    def open_up(self, operator: Any, args: Any, kwargs: Any) -> Any:
        launched = len(self.launches)
        needs_values = tuple(
            need("_subclasses.fake_tensor", name)
            for name in ("DataDependentOutputException", "DynamicOutputShapeException")
        )
        try:
            return super().open_up(operator, args, kwargs)
        except needs_values:
            warnings.warn(
                f"{operator} reads its tensors' values, which the simulated device lacks. It "
                "counts as one launch, without its scratch memory and FLOPs",
                stacklevel=1,
            )
        del self.launches[launched:]
        return self.operate(operator, args, kwargs)

    def operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = super().operate(operator, args, kwargs)
        outputs = on_device(result)
        given = {storage_of(tensor) for tensor in on_device((args, kwargs))}
        fresh = {
            storage_of(tensor): tensor for tensor in outputs if storage_of(tensor) not in given
        }
        for tensor in fresh.values():
            self._allocate(tensor)
        name = operator.overloadpacket.__name__
        writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
        if outputs and (fresh or writes) and "empty" not in name:
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
            self.launches.append(_priced(operator, args, kwargs, result))
        return result

    def _allocate(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(storage, self._free, size)

    def _free(self, size: int) -> None:
        self.live_bytes -= size


def _priced(operator: Any, args: Any, kwargs: Any, result: Any) -> Launch:
    name = operator.overloadpacket.__name__
    inputs, outputs = on_device((args, kwargs)), on_device(result)
    read = inputs[1:] + outputs if name in _GATHERS else inputs
    # These take only a shape or a type from their input.
    read = [] if name.startswith("new_") or name.endswith("_like") else read
    moved = traffic.of_tensors(read) + traffic.of_tensors(outputs)
    if attention.is_attention(name):
        names = (argument.name for argument in operator._schema.arguments)
        flops = attention.flops(name, dict(zip(names, args, strict=False)) | kwargs)
        return Launch(name, moved, flops, ATTENTION_FLOPS * _share_of_bf16(inputs[0], tf32=True))
    # `addmm_` has the FLOPs of `addmm`.
    formula = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None))
    if formula is None:
        return Launch(name, moved)
    # torch's formulas for products do not expect the argument that names the result's type.
    args = [argument for argument in args if not isinstance(argument, torch.dtype)]
    flops = formula(*args, **kwargs, out_val=result)
    tf32 = "convolution" in name or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Launch(name, moved, flops, MATMUL_FLOPS * _share_of_bf16(inputs[1], tf32))


def _share_of_bf16(operand: Tensor, tf32: bool) -> float:
    return 1 if operand.element_size() < 4 else _TF32 if tf32 else _FP32
