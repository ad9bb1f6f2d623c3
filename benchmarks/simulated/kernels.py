"""Triton kernels, caught on their way to the GPU and handed to the simulated device."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.simulated import traffic
from benchmarks.simulated.device import Device
from rmm_fx._torch import need

# The interpreter's time goes by the number of programs, so it takes blocks of up to this size.
_INTERPRETED_BLOCK = 2**17


@dataclass(frozen=True)
class Program:
    """What Triton would be asked to run: `function[grid](*args, **kwargs)`."""

    function: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class KernelCall:
    name: str
    arguments: tuple[Any, ...]
    # Loading a kernel's source takes time, and only the interpreter needs it.
    program: Callable[[], Program]
    # None for a launch from eager code.
    kernel: Kernel | None = None


@dataclass(frozen=True)
class Kernel:
    """A kernel in one of Inductor's wrappers: generated, or hand-written and copied in."""

    name: str
    source: str = field(repr=False)
    # The bytes that it reads and writes, where Inductor's schedule tells.
    traffic: int | None

    @property
    def hand_written(self) -> bool:
        return "user_autotune" in self.source

    @functools.cached_property
    def _tuner(self) -> Any:
        return getattr(need("_inductor.codecache", "PyCodeCache").load(self.source), self.name)

    def compile(self) -> list[Any]:
        """Compile each configuration that Inductor would try, down to the GPU's machine code."""
        return [self._tuner._precompile_config(config).kernel for config in self._tuner.configs]

    def run(self, *args: Any, **_: Any) -> None:
        """What the wrapper calls."""
        Device.current().launch(KernelCall(self.name, args, lambda: self._program(args), self))

    def _program(self, args: tuple[Any, ...]) -> Program:
        tuner = self._tuner
        config = copy.deepcopy(tuner.configs[0])
        if self.hand_written:
            # The wrapper passes the arguments that are not constants, and then the grid.
            meta = tuner.triton_meta
            names = [
                name
                for name, kind in meta["signature"].items()
                if kind != "constexpr" and name not in config.kwargs
            ]
            given = dict(zip(names, args[:-3], strict=True))
            return Program(tuner.fn, args[-3:], (), meta["constants"] | config.kwargs | given)
        if tuner.inductor_meta["grid_type"] == "Grid1D" and "XBLOCK" in config.kwargs:
            depth = config.kwargs.get("R0_BLOCK", tuner.size_hints.get("r0_", 1))
            largest = min(tuner.size_hints["x"], 4096, max(_INTERPRETED_BLOCK // depth, 1))
            config.kwargs["XBLOCK"] = largest
        args, grid = tuner._interpret_args_grid(args, config)
        return Program(tuner.fn, grid, args, config.kwargs)


def intercept() -> None:
    """From now on, every Triton launch goes to the current simulated device."""
    import triton

    generated = need("_inductor.codegen.triton", "TritonKernel")
    emit_call = generated.call_kernel

    def traffic_by_name() -> dict[str, int]:
        return vars(need("_inductor.virtualized", "V").graph).setdefault("simulated_traffic", {})

    def note_traffic(kernel: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        traffic_by_name()[name] = traffic.of_generated(kernel)
        return emit_call(kernel, name, *args, **kwargs)

    def load(_: Any, name: str, source: str, device_str: str = "cuda") -> Kernel:
        return Kernel(name, source, traffic_by_name().get(name))

    def launch_eagerly(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        program = Program(function, grid, args, kwargs)
        arguments = (*args, *kwargs.values())
        Device.current().launch(KernelCall(function.__name__, arguments, lambda: program))

    generated.call_kernel = note_traffic
    need("_inductor.async_compile", "AsyncCompile").triton = load
    triton.JITFunction.run = launch_eagerly
