"""One training step of a workload on the simulated device."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import variants
from benchmarks.simulated import driver
from benchmarks.simulated.device import Device, storage_of, to_device
from benchmarks.simulated.kernels import Kernel
from benchmarks.simulated.recorder import Launch, Recorder
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Step:
    """Forward and backward. The peak is above the weights and the batch, with the gradients."""

    peak_bytes: int
    saved_bytes: int
    launches: tuple[Launch, ...]
    kernels: frozenset[Kernel]
    # CPU time, of this process and its children. The second is None if it was not asked for.
    generation_seconds: float
    kernel_compile_seconds: float | None

    @property
    def seconds(self) -> float:
        """The roofline's time: the device is never idle, and launches never overlap."""
        return sum(launch.seconds for launch in self.launches)


def placed(workload: Workload) -> Workload:
    """A copy on the simulated device of a workload that was built on `meta` or the CPU."""
    driver.install()
    parts = {"model": workload.model, "batch": workload.batch, "output_grad": workload.output_grad}
    return dataclasses.replace(workload, **to_device(parts))


def simulate(workload: Workload, variant: str, compile_kernels: bool = False) -> Step:
    """Compile a copy of the workload as one of `benchmarks.variants`, and record a step.

    `compile_kernels` also compiles its Triton kernels for sm_90, which no other figure needs.
    """
    workload = placed(workload)
    torch.compiler.reset()
    with variants.own_settings():
        model = variants.prepare(workload.model, variant)
        start = _cpu_seconds()
        with Device():
            workload.step(model)
        first = _cpu_seconds()
        with Recorder(workload.live_share) as recorder:
            workload.step(model)
        second = _cpu_seconds()
        saved = _saved_bytes(workload, model)
    # The first step also ran on fake tensors, and that took about as long as the second.
    generation = max((first - start) - (second - first), 0)
    compiling = _compile(recorder.kernels) if compile_kernels else None
    launches, kernels = tuple(recorder.launches), frozenset(recorder.kernels)
    return Step(recorder.peak_bytes, saved, launches, kernels, generation, compiling)


def _saved_bytes(workload: Workload, model: Callable[..., Any]) -> int:
    own = {storage_of(t) for t in (*workload.model.parameters(), *workload.model.buffers())}
    # Holding the tensors keeps a later storage from taking the identity of an earlier one.
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        saved[storage_of(tensor)] = tensor.detach()

    with Device(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        workload.forward(model)
    return sum(t.untyped_storage().nbytes() for key, t in saved.items() if key not in own)


def _compile(kernels: set[Kernel]) -> float:
    start = _cpu_seconds()
    for kernel in kernels:
        kernel.compile()
    return _cpu_seconds() - start


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
