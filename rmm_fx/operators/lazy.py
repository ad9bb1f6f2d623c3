"""A tensor whose values are computed when they are first read.

It sits below autograd, so hooks, `grad_fn` and in-place operators work as on any tensor. Its views
and casts are lazy too. Any other operator computes it, once, and returns plain tensors.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from rmm_fx import _torch

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)
_staying_lazy = contextvars.ContextVar("staying_lazy", default=False)


class Family:
    """A lazy tensor and all that are made from it."""

    def __init__(self, entries: int) -> None:
        self.entries = entries
        self.promises: weakref.WeakSet[Promise] = weakref.WeakSet()
        # Whether any of them has been computed, and whether anyone asks for their gradients.
        self.read = self.watched = False

    def settle(self) -> None:
        """Before a write: a copy that is still lazy must not see it."""
        for promise in list(self.promises):
            promise.value()


class Promise:
    def __init__(self, compute: Callable[[], Tensor], family: Family) -> None:
        self._compute: Callable[[], Tensor] | None = compute
        self.family = family
        family.promises.add(self)

    def value(self) -> Tensor:
        if self._compute is not None:
            # The values outlive the mode in which they happen to be read.
            with torch.inference_mode(False):
                self._value = self._compute()
            self._compute, self.family.read = None, True
        return self._value

    def then(self, step: Callable[[Tensor], Tensor]) -> Promise:
        return Promise(lambda: step(self.value()), self.family)


@contextlib.contextmanager
def staying_lazy() -> Iterator[None]:
    """Here, code that Dynamo compiles takes a lazy tensor as it is. Elsewhere it is read first."""
    token = _staying_lazy.set(True)
    try:
        yield
    finally:
        _staying_lazy.reset(token)


@torch.library.custom_op("rmm_fx::read", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _read(
    handle: Tensor, size: list[int], stride: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The values of the lazy tensor that has this `handle`, in memory that a graph may write to."""
    result = torch.empty_strided(size, stride, dtype=dtype, device=device)
    return result.copy_(handle.untyped_storage().promise.value())  # type: ignore[attr-defined]


@_read.register_fake
def _(_: Tensor, size: list[int], stride: list[int], dtype: Any, device: Any) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


class LazyTensor(_torch.WrapperTensor):
    promise: Promise

    @classmethod
    def of(cls, promise: Promise, like: Tensor, device: torch.device) -> Self:
        """`like` has the layout and type that the values will have."""
        self = cls.empty(like.shape, like.stride(), like.storage_offset(), like.dtype, device)
        self.promise = promise
        return self

    @classmethod
    def dispatch(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else None
        if isinstance(first, LazyTensor) and (result := first._lazily(operator, args[1:], kwargs)):
            return result[0]
        leaves, nest = _torch.flatten((args, kwargs))
        written = [
            t for t in _torch.written_by(operator, args, kwargs) if isinstance(t, LazyTensor)
        ]
        for tensor in written:
            tensor._settle()
        values = nest(leaf.value if isinstance(leaf, LazyTensor) else leaf for leaf in leaves)
        result = operator(*values[0], **values[1])
        for tensor in written:
            _torch.follow_view_in_place(operator, tensor, tensor.value)
        return written[0] if written and isinstance(result, Tensor) else result

    def _settle(self) -> None:
        if "promise" in vars(self):
            self.promise.family.settle()

    def _lazily(self, operator: Any, args: Any, kwargs: Any) -> list[Self] | None:
        view = _torch.gives_one_view(operator)
        if "promise" not in vars(self):
            if operator is aten.detach.default and self.stays_lazy():
                layout = self.__tensor_flatten__()[1], self.shape, self.stride()
                return [self.__tensor_unflatten__({"handle": self.handle}, *layout)]
            value = {"value": operator(self.value, *args, **kwargs)} if view else None
            return [self._traced(value)] if value else None
        family = self.promise.family
        # A small part is copied to let go of the rest, which a lazy copy would hold on to.
        large = not family.read and 2 * self.numel() >= family.entries
        if not (view or (large and operator in _COPIES and not _moves(self, kwargs))):
            return None
        like = _torch.on_meta(self)
        like = operator(like, *args, **{k: v for k, v in kwargs.items() if k != "device"})
        promise = self.promise.then(lambda value: operator(value, *args, **kwargs))
        return [self.of(promise, like, self.device)]

    # What Dynamo and AOTAutograd see: either the `value`, or a `handle` to read it by.

    @property
    def value(self) -> Tensor:
        state = vars(self)
        if "promise" in state:
            return self.promise.value()
        if "inner" in state:
            return state["inner"]
        return _read(self.handle, self.shape, self.stride(), self.dtype, self.device)

    @property
    def handle(self) -> Tensor:
        if "_handle" not in vars(self):
            self._handle = torch.zeros(1, device="cpu")
            self._handle.untyped_storage().promise = self.promise  # type: ignore[attr-defined]
        return self._handle

    def stays_lazy(self) -> bool:
        """Whether compiled code is now to take this by its handle."""
        if "promise" not in vars(self):
            return "inner" not in vars(self)
        return _staying_lazy.get() and not self.promise.family.read and not _torch.is_view(self)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        name = "handle" if self.stays_lazy() else "value"
        return [name], (name, self.dtype, self.device)

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, context: Any, size: Any, stride: Any) -> Self:
        name, dtype, device = context
        if name == "value":
            return cls._traced(inner)
        self = cls.empty(size, stride, 0, dtype, device)
        self._handle = inner[name]
        return self

    @classmethod
    def _traced(cls, inner: dict[str, Tensor]) -> Self:
        like = inner["value"]
        self = cls.empty(like.shape, like.stride(), like.storage_offset(), like.dtype, like.device)
        vars(self)["inner"] = like
        return self

    # What reaches a tensor's memory with no operator.

    def plain(self) -> Tensor:
        """A plain tensor in the same memory, whose gradient goes to this one."""
        self._settle()
        return _Plain.apply(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        if "promise" not in vars(self):
            return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"
        return self.plain().__repr__(**options)


def _on_plain(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        owner = self.plain() if "promise" in vars(self) else super(LazyTensor, self)
        return getattr(owner, name)(*args, **kwargs)

    return method


for _name in ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__format__"):
    setattr(LazyTensor, _name, _on_plain(_name))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: LazyTensor) -> Tensor:
        return tensor.value.detach()

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad


def _moves(tensor: Tensor, kwargs: Any) -> bool:
    elsewhere = (kwargs.get("device") or tensor.device) != tensor.device
    return elsewhere or bool(kwargs.get("pin_memory"))
