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
_RAW_METHODS = (
    "numpy",
    "tolist",
    "data_ptr",
    "untyped_storage",
    "storage",
    "__array__",
    "__dlpack__",
    "__format__",
)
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
    def __init__(
        self, compute: Callable[[], Tensor], family: Family, is_view: bool = False
    ) -> None:
        self._compute: Callable[[], Tensor] | None = compute
        self.family, self._is_view = family, is_view
        family.promises.add(self)

    def value(self) -> Tensor:
        if self._compute is not None:
            # The values outlive the mode in which they happen to be read.
            with torch.inference_mode(False):
                self._value = self._compute()
            self._compute, self.family.read = None, True
        return self._value

    def own_copy(self) -> Tensor:
        """The values in the same layout, in memory that nothing else holds."""
        if self._compute is not None and not self._is_view:
            return self._compute()
        value = self.value()
        ends = ((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
        memory = value.as_strided([1 + sum(ends) if value.numel() else 0], [1]).clone()
        return memory.as_strided(value.shape, value.stride())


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
    return handle.untyped_storage().promise.own_copy()  # type: ignore[attr-defined]


@_read.register_fake
def _(_: Tensor, size: list[int], stride: list[int], dtype: Any, device: Any) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


class LazyTensor(_torch.WrapperTensor):
    """While Dynamo traces one, it has no `promise`: it wraps a fake `value`, or a fake `handle`."""

    promise: Promise | None = None
    _inner: Tensor | None = None
    _handle: Tensor | None = None

    @classmethod
    def of(cls, promise: Promise, like: Tensor, device: torch.device) -> Self:
        """`like` has the layout and type that the values will have."""
        self = cls.empty(like.shape, like.stride(), like.storage_offset(), like.dtype, device)
        self.promise = promise
        return self

    @property
    def is_unread(self) -> bool:
        return self.promise is not None and not self.promise.family.read

    @classmethod
    def dispatch(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else None
        if isinstance(first, LazyTensor) and first._defers(operator, kwargs):
            return first._deferred(operator, args[1:], kwargs)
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
        if self.promise:
            self.promise.family.settle()

    def _defers(self, operator: Any, kwargs: Any) -> bool:
        if self.promise is None:
            return operator is aten.detach.default
        # A small part is copied to let go of the rest, which a lazy copy would hold on to.
        large = self.is_unread and 2 * self.numel() >= self.promise.family.entries
        return operator.is_view or (large and operator in _COPIES and not _moves(self, kwargs))

    def _deferred(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if (source := self.promise) is None:
            (name,), context = self.__tensor_flatten__()
            inner = {name: getattr(self, name).detach()}
            return self.__tensor_unflatten__(inner, context, self.shape, self.stride())

        def part(like: Tensor, index: int | None) -> LazyTensor:
            def compute() -> Tensor:
                result = operator(source.value(), *args, **kwargs)
                return result if index is None else result[index]

            return self.of(Promise(compute, source.family, operator.is_view), like, self.device)

        on_meta = {key: value for key, value in kwargs.items() if key != "device"}
        likes = operator(_torch.on_meta(self), *args, **on_meta)
        if isinstance(likes, Tensor):
            return part(likes, None)
        return [part(like, index) for index, like in enumerate(likes)]

    # What Dynamo and AOTAutograd see: either the `value`, or a `handle` to read it by.

    @property
    def value(self) -> Tensor:
        if self.promise:
            return self.promise.value()
        if self._inner is not None:
            return self._inner
        return _read(self.handle, self.shape, self.stride(), self.dtype, self.device)

    @property
    def handle(self) -> Tensor:
        if self._handle is None:
            self._handle = torch.zeros(1, device="cpu")
            self._handle.untyped_storage().promise = self.promise  # type: ignore[attr-defined]
        return self._handle

    def stays_lazy(self) -> bool:
        """Whether compiled code is now to take this by its handle."""
        if self.promise is None:
            return self._inner is None
        return _staying_lazy.get() and self.is_unread and not self.promise.family.watched

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if self.stays_lazy():
            return ["handle"], (_torch.hint(self.storage_offset()), self.dtype, self.device)
        return ["value"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, context: Any, size: Any, stride: Any) -> Self:
        like = inner.get("value")
        self = cls.empty(
            size, stride, *(context or (like.storage_offset(), like.dtype, like.device))
        )
        self._inner, self._handle = inner.get("value"), inner.get("handle")
        return self

    # What reaches a tensor's memory with no operator.

    def plain(self) -> Tensor:
        """A plain tensor in the same memory, whose gradient goes to this one."""
        self._settle()
        return _Plain.apply(self)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach() if _torch.is_in_a_compile() else self.plain().detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "the .data of late logits takes only a tensor of their shape, type and device. "
                "Assign to the variable instead, or set chunk_loss=False"
            )
        self.data.copy_(value.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        if _torch.is_in_a_compile():
            return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"
        return self.plain().__repr__(**options)


def _on_plain(name: str) -> Callable[..., Any]:
    def method(self: LazyTensor, *args: Any, **kwargs: Any) -> Any:
        owner = super(LazyTensor, self) if _torch.is_in_a_compile() else self.plain()
        return getattr(owner, name)(*args, **kwargs)

    return method


for _name in _RAW_METHODS:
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
