"""Values for the simulated device: its operators run on the CPU, its kernels in NumPy."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor

from benchmarks.simulated.device import Device, on_device, storage_of
from benchmarks.simulated.kernels import Kernel
from rmm_fx._torch import flatten, need

# Functions of CUDA's maths library that Inductor's kernels call, and Triton's interpreter lacks.
_LIBDEVICE = (
    *("cos", "erf", "exp", "floor", "isinf", "isnan"),
    *("log", "rsqrt", "sin", "sqrt", "tanh", "trunc"),
)


class Interpreter(Device):
    """Keeps a twin on the CPU for the memory of each fake tensor. `.cpu()` reads it.

    Random numbers come from the CPU's generator, so a seed draws the same sketch on both. Fused
    attention has no CPU kernel: give a model eager attention.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kernels_run: list[str] = []
        self._twins: dict[int, Tensor] = {}

    def place(self, tensor: Tensor) -> Tensor:
        placed = super().place(tensor)
        self._twin(placed).copy_(tensor)
        return placed

    def operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in str(operator):
            return super().operate(operator, args, kwargs)
        twin_args, twin_kwargs = self._on_the_cpu((args, kwargs))
        if operator._overloadname.startswith("dtype") and "mm" in str(operator):
            values = _wide_matmul(operator, twin_args, twin_kwargs)
        else:
            values = operator(*twin_args, **twin_kwargs)
        if operator is torch.ops.aten.nonzero.default:
            return self.place(values)
        if not any(isinstance(value, Tensor) for value in flatten(values)[0]):
            return values
        try:
            result = super().operate(operator, args, kwargs)
        except need("_subclasses.fake_tensor", "DynamicOutputShapeException"):
            return self.place(values)
        if not on_device(result):
            return values
        given = {storage_of(tensor) for tensor in on_device((args, kwargs))}
        for fake, value in zip(flatten(result)[0], flatten(values)[0], strict=True):
            if isinstance(fake, Tensor) and storage_of(fake) not in given:
                self._twin(fake).copy_(value)
        return result

    def launch(self, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        from triton.runtime.interpreter import InterpretedFunction

        self.kernels_run.append(kernel.name)
        with need("utils._python_dispatch", "_disable_current_modes")():
            program = kernel.program(arguments)
            args, kwargs = self._on_the_cpu((program.args, program.kwargs))
            with _interpreting():
                InterpretedFunction(program.function.fn)[program.grid](*args, **kwargs)

    def _on_the_cpu(self, tree: Any) -> Any:
        def moved(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                return self._twin(leaf)
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

        leaves, nest = flatten(tree)
        return nest(map(moved, leaves))

    def _twin(self, fake: Tensor) -> Tensor:
        key, storage = storage_of(fake), fake.untyped_storage()
        if key not in self._twins:
            # All ones is NaN in every float type, so a read of unwritten memory shows.
            self._twins[key] = torch.full((storage.nbytes(),), 255, dtype=torch.uint8, device="cpu")
            weakref.finalize(storage, self._twins.pop, key)
        layout = fake.storage_offset(), fake.shape, fake.stride()
        twin = torch.empty(0, dtype=fake.dtype, device="cpu")
        return twin.set_(self._twins[key].untyped_storage(), *layout)


def _wide_matmul(operator: Any, args: Any, kwargs: Any) -> Tensor:
    """A CPU has no matmul whose result is wider than its operands."""
    *matrices, dtype = args
    return operator.overloadpacket(*(matrix.to(dtype) for matrix in matrices), **kwargs)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Triton's interpreter, for one launch.

    `TRITON_INTERPRET=1` would turn it on for the whole process, and Inductor could not compile.
    """
    # Imported during a launch, the code generator would keep the interpreter's `min` and `max`.
    import triton.compiler.code_generator
    import triton.language as tl
    from triton.runtime import interpreter

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def as_method(function: Any, tensor: Any, _: Any = None) -> Any:
        return function if tensor is None else functools.partial(call, function, tensor)

    libdevice = need("_inductor.runtime.triton_helpers", "libdevice")
    functions: Any = {name: functools.partial(_elementwise, name) for name in _LIBDEVICE}
    convert = functools.partial(_convert, interpreter._convert_float)
    # A launch adapts only the modules that its own kernel imports, and Triton's library uses both.
    languages = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            mock.patch.multiple(triton.JITFunction, __call__=call, __get__=as_method, create=True),
            mock.patch.multiple(libdevice, **functions),
            mock.patch.object(interpreter, "_convert_float", convert),
            numpy.errstate(all="ignore"),
        ):
            yield
    finally:
        languages.restore()


def _elementwise(name: str, x: Any) -> Any:
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    values = getattr(torch, name)(torch.tensor(x.handle.data)).numpy()
    dtype = tl.int1 if values.dtype == bool else x.dtype
    kind = tl.block_type(dtype, x.type.shape) if x.type.is_block() else dtype
    return tl.tensor(TensorHandle(values, dtype), kind)


def _convert(fallback: Any, values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """A GPU rounds to the nearest bf16. Triton's interpreter would cut the lower bits off."""
    if source.is_fp32() and target.is_bf16():
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if source.is_bf16() and target.is_fp32():
        return torch.tensor(values).view(torch.bfloat16).float().numpy()
    return fallback(values, source, target, rounding)
