"""Stand-ins for everything that torch, Inductor and Triton ask of a CUDA driver."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.simulated import attention, kernels
from benchmarks.simulated.device import Device
from rmm_fx._torch import flatten, need

H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    gcnArchName="",
    multi_processor_count=132,
    clock_rate=1_980_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)


class UnavailableError(RuntimeError):
    """This process cannot simulate a GPU."""


def check() -> None:
    """Say what is missing, if this torch cannot be used."""
    if torch.version.cuda is None:
        raise UnavailableError(
            f"the simulated device needs a CUDA build of torch, and {torch.__version__} is not "
            "one. Install one in an environment of its own; it needs no GPU and no driver"
        )
    if torch.cuda.is_available():
        raise UnavailableError(
            "the simulated device cannot share a process with a real GPU. Hide the GPU with "
            'CUDA_VISIBLE_DEVICES=""'
        )


@functools.cache
def install() -> object:
    """Put the stand-ins in place. Returns what must stay alive for them to work."""
    check()
    # Entering a fake mode gives C++ a device guard for CUDA that does nothing.
    with need("_subclasses", "FakeTensorMode")():
        pass
    _answer_for_torch()
    _answer_for_compilers()
    _answer_for_wrappers()
    _fold_constants_on_the_cpu()
    kernels.intercept()
    return _deny_contexts(), _allocate_fakes(), attention.choose_fused_kernels()


def _replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _answer_for_torch() -> None:
    _replace(
        torch.cuda,
        _lazy_init=_always(None),
        get_device_properties=_always(H100),
        get_device_capability=_always((H100.major, H100.minor)),
        current_device=_always(0),
        _exchange_device=_always(0),
        _maybe_exchange_device=_always(0),
        is_bf16_supported=_always(True),
        is_current_stream_capturing=_always(False),
        # The device draws from the CPU's generator, so it has no state of its own.
        get_rng_state=_always(torch.empty(0, dtype=torch.uint8)),
        set_rng_state=_always(None),
    )
    # `torch.tensor(data, device="cuda")` then makes its copy where the device can see it.
    need("_C", "_set_only_lift_cpu_tensors")(True)
    # Otherwise autocast turns itself off, and the model runs in fp32.
    _replace(torch.cuda.amp.common, amp_definitely_not_available=_always(False))


def _answer_for_compilers() -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    _replace(
        need("_dynamo.device_interface", "CudaInterface"),
        get_device_properties=staticmethod(_always(H100)),
        current_device=staticmethod(_always(0)),
        is_available=staticmethod(_always(True)),
        is_bf16_supported=staticmethod(_always(True)),
    )
    need("_dynamo.device_interface", "caching_worker_device_properties")["cuda"] = [H100]
    need("utils._triton", "has_triton").cache_clear()
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=_always(target),
            get_current_device=_always(0),
            get_current_stream=_always(0),
            get_benchmarker=_always(None),
        )
    )
    _replace(_module("_inductor.runtime.triton_helpers"), set_driver_to_gpu=_always(None))
    # A cached graph would come without its kernels' traffic. Padding is decided by timing matmuls.
    _replace(
        _module("_inductor.config"), fx_graph_cache=False, shape_padding=False, compile_threads=1
    )
    # Backward must compile along with forward, and not later, while the device is running.
    _replace(
        _module("_functorch.config"),
        enable_autograd_cache=False,
        force_non_lazy_backward_lowering=True,
    )


def _answer_for_wrappers() -> None:
    """Inductor's wrappers allocate and make views through shortcuts that bypass the dispatcher."""

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    def view(tensor: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
        return tensor.detach().as_strided(size, stride, int(tensor.storage_offset()) + offset)

    _replace(
        need("_C._dynamo", "guards"),
        _empty_strided_cuda=allocate,
        _reinterpret_tensor=view,
        copy_if_misaligned=lambda tensor: tensor,
        copy_misaligned=lambda tensor: tensor,
    )
    _replace(torch._C, _cuda_getCurrentRawStream=_always(0))
    _replace(torch.cuda, _DeviceGuard=contextlib.nullcontext, set_device=_always(None))


def _allocate_fakes() -> torch.library.Library:
    """Dynamo leaves the device's `with` block while it compiles, when a backend may allocate."""

    def empty(size: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        return Device().place(torch.empty(size, dtype=dtype, device="meta"))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
        library.impl("empty.memory_format", empty, "CUDA")
    return library


class _OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, nest = flatten((args, kwargs or {}))
        cpu = torch.device("cpu")
        args, kwargs = nest(cpu if isinstance(leaf, torch.device) else leaf for leaf in leaves)
        return function(*args, **kwargs)


def _fold_constants_on_the_cpu() -> None:
    """To fold constants, Inductor makes real one-element tensors on the graph's device."""

    def moved(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _OnTheCpu():
                return method(*args, **kwargs)

        return call

    folder = need("_inductor.fx_passes.joint_graph", "UniformValueConstantFolder")
    _replace(folder, __init__=moved(folder.__init__), run=moved(folder.run))


# A C++ virtual table starts with two words of header. `AcceleratorHooksInterface` then has two
# destructors, `isBuilt`, `isAvailable` and `hasPrimaryContext`, and under 90 further methods.
_HEADER, _HAS_PRIMARY_CONTEXT, _WORDS = 2, 4, 96


def _deny_contexts() -> object:
    """Make torch's CUDA hooks answer that no device has a context, without asking the driver.

    The autograd engine asks from C++, where Python cannot replace a function. So the hooks get a
    copy of their virtual table with one entry changed.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    hooks.restype = ctypes.c_void_p
    table_pointer = ctypes.c_size_t.from_address(hooks())
    header = _HEADER * ctypes.sizeof(ctypes.c_void_p)
    table_type = ctypes.c_void_p * _WORDS
    table = table_type.from_buffer_copy(table_type.from_address(table_pointer.value - header))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(_always(False))
    table[_HEADER + _HAS_PRIMARY_CONTEXT] = ctypes.cast(deny, ctypes.c_void_p)
    # C++ destroys the hooks after Python has freed the copy.
    atexit.register(setattr, table_pointer, "value", table_pointer.value)
    table_pointer.value = ctypes.addressof(table) + header
    return table, deny
