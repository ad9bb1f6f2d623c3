"""Fake CUDA tensors, and the context in which code runs on them."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rmm_fx._torch import WrapperTensor, flatten, need

if TYPE_CHECKING:
    from benchmarks.simulated.kernels import Kernel

NAME = "simulated"
Tree = TypeVar("Tree")


@functools.cache
def _fake_mode() -> Any:
    return need("_subclasses", "FakeTensorMode")(allow_non_fake_inputs=True)


def on_device(tree: Any) -> list[Tensor]:
    """The CUDA tensors among nested containers."""
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor) and leaf.is_cuda]


def storage_of(tensor: Tensor) -> int:
    """What identifies a tensor's memory. Fake tensors have no address."""
    return tensor.untyped_storage()._cdata


class Device(TorchDispatchMode):
    """Inside `with Device():`, `device="cuda"` makes fake tensors, and kernels do nothing.

    Subclasses see each of torch's own operators in `operate`, and each Triton kernel in `launch`.
    A custom operator is opened up, so they see what its implementation does.
    """

    def __init__(self, live_share: float = 1) -> None:
        """With no values to look at, `nonzero` finds `live_share` of the entries."""
        super().__init__()
        self._live_share = live_share
        self._threading: list[Any] = []

    def __enter__(self) -> Self:
        # On the engine's own thread for the device, backward would ask the driver for a context.
        self._threading.append(torch.autograd.set_multithreading_enabled(False))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._threading.pop().__exit__(*error)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @staticmethod
    def current() -> Device:
        modes = need("utils._python_dispatch", "_get_current_dispatch_mode_stack")()
        devices = [mode for mode in modes if isinstance(mode, Device)]
        if not devices:
            raise RuntimeError("GPU code must run inside a `with` block of the simulated device")
        return devices[-1]

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, WrapperTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        devices = [
            leaf.device if isinstance(leaf, Tensor) else leaf
            for leaf in flatten((args, kwargs))[0]
            if operator.namespace != "prim" and isinstance(leaf, Tensor | torch.device)
        ]
        if not any(device.type == "cuda" for device in devices):
            return operator(*args, **kwargs)
        if operator.namespace not in ("aten", "prims"):
            return self.open_up(operator, args, kwargs)
        composite = need("_C", "DispatchKey").CompositeImplicitAutograd
        has_kernel = need("_C", "_dispatch_has_kernel_for_dispatch_key")
        if has_kernel(operator.name(), composite) and not has_kernel(operator.name(), "CUDA"):
            # Inside a custom operator, autograd has not broken the likes of `matmul` down.
            with self:
                return operator._op_dk(composite, *args, **kwargs)
        return self.operate(operator, args, kwargs)

    def open_up(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self:
            cuda = need("_C", "DispatchKeySet")(need("_C", "DispatchKey").CUDA)
            return operator.redispatch(cuda, *args, **kwargs)

    def operate(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator is torch.ops.aten.equal.default:
            # There are no values to compare, and "they may differ" is the safe answer.
            return False
        with _fake_mode():
            if operator is torch.ops.aten.nonzero.default:
                count = round(self._live_share * args[0].numel())
                return torch.empty(count, args[0].dim(), dtype=torch.int64, device="cuda")
            return operator(*args, **kwargs)

    def launch(self, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        """Run a Triton kernel."""

    def place(self, tensor: Tensor) -> Tensor:
        """A tensor on the device that stands for one on the CPU or on `meta`."""
        with _fake_mode():
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda"
            )


def to_device(tree: Tree, device: Device | None = None) -> Tree:
    """A copy of modules and tensors in nested containers. What they share stays shared."""
    place = (device or Device()).place
    leaves = flatten(tree)[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for module in (leaf for leaf in leaves if isinstance(leaf, nn.Module)):
        tensors += [*module.parameters(), *module.buffers()]
    copies = {
        id(tensor): nn.Parameter(place(tensor.detach()), tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else place(tensor.detach()).requires_grad_(tensor.requires_grad)
        for tensor in tensors
    }
    return copy.deepcopy(tree, copies)
