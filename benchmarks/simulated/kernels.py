"""Triton kernels, caught on their way to the GPU and handed to the simulated device."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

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


class Kernel(Protocol):
    """Two that are equal share their machine code."""

    @property
    def name(self) -> str: ...

    @property
    def traffic(self) -> int | None:
        """The bytes that a launch reads and writes, where Inductor's schedule tells."""

    def compile(self) -> list[Any]:
        """Compile it down to the GPU's machine code, once for each configuration to be tried."""

    def program(self, arguments: tuple[Any, ...]) -> Program: ...


@dataclass(frozen=True)
class Generated:
    """A kernel in one of Inductor's wrappers."""

    name: str
    source: str = field(repr=False)
    traffic: int | None

    @functools.cached_property
    def _tuner(self) -> Any:
        return getattr(need("_inductor.codecache", "PyCodeCache").load(self.source), self.name)

    def compile(self) -> list[Any]:
        tuner = self._tuner
        # Inductor's own launcher would keep only what it needs of Triton's result.
        with need("_inductor.config", "patch")(use_static_triton_launcher=False):
            return [tuner._precompile_config(config).kernel for config in tuner.configs]

    def run(self, *arguments: Any, **_: Any) -> None:
        """What the wrapper calls."""
        Device.current().launch(self, arguments)

    def program(self, arguments: tuple[Any, ...]) -> Program:
        tuner = self._tuner
        config = copy.deepcopy(tuner.configs[0])
        if tuner.inductor_meta["grid_type"] == "Grid1D" and "XBLOCK" in config.kwargs:
            depth = config.kwargs.get("R0_BLOCK", tuner.size_hints.get("r0_", 1))
            largest = min(tuner.size_hints["x"], 4096, max(_INTERPRETED_BLOCK // depth, 1))
            config.kwargs["XBLOCK"] = largest
        arguments, grid = tuner._interpret_args_grid(arguments, config)
        return Program(tuner.fn, grid, arguments, config.kwargs)


@dataclass(frozen=True)
class HandWritten:
    """A kernel that Python code launches. Triton compiles one for each `specialisation`."""

    name: str
    specialisation: str
    # This holds each tensor's type in place of the tensor, which must be free to go.
    _launch: Program = field(compare=False, repr=False)
    _build: Callable[..., Any] = field(compare=False, repr=False)

    traffic = None

    def compile(self) -> list[Any]:
        launch = self._launch
        return [self._build(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)]

    def program(self, arguments: tuple[Any, ...]) -> Program:
        count = len(self._launch.args)
        kwargs = dict(zip(self._launch.kwargs, arguments[count:], strict=True))
        return Program(self._launch.function, self._launch.grid, arguments[:count], kwargs)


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

    def load(_: Any, name: str, source: str, device_str: str = "cuda") -> Generated:
        return Generated(name, source, traffic_by_name().get(name))

    build = triton.JITFunction.run

    def typed(value: Any) -> Any:
        return triton.MockTensor(value.dtype) if isinstance(value, Tensor) else value

    def launch_eagerly(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        named = {name: typed(value) for name, value in kwargs.items()}
        launch = Program(function, grid, tuple(map(typed, args)), named)
        specialise = function.device_caches[0][-1]
        specialisation = str(specialise(*launch.args, **launch.kwargs)[1:])
        kernel = HandWritten(
            function.__name__, specialisation, launch, functools.partial(build, function)
        )
        Device.current().launch(kernel, (*args, *kwargs.values()))

    generated.call_kernel = note_traffic
    need("_inductor.async_compile", "AsyncCompile").triton = load
    triton.JITFunction.run = launch_eagerly
