"""Tensor subclasses that hold no memory of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from rmm_fx._torch.lookup import need

Function = TypeVar("Function", bound=Callable[..., Any])

without_function_overrides = torch._C.DisableTorchFunctionSubclass


def never_traced(function: Function) -> Function:
    """`torch.compiler.disable`, without importing Dynamo before the first call."""
    return cast(Function, torch._disable_dynamo(function))


class WrapperTensor(Tensor):
    """A subclass defines `dispatch`, which gets every operator below autograd."""

    @classmethod
    def empty(cls, size: Any, stride: Any, offset: Any, dtype: Any, device: Any) -> Self:
        # A view of a normal tensor is a normal tensor, even in inference mode.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, size, stride, offset, dtype=dtype, device=device
            )
        return cast(Self, self)

    def _is_view(self) -> bool:
        # Dynamo would trace a view from its base, which fails for a subclass if sizes vary.
        return False

    def _stable_hash_for_caching(self) -> str:
        names, context = self.__tensor_flatten__()  # type: ignore[attr-defined]
        metadata = need("_inductor.codecache", "extract_tensor_metadata_for_cache_key")
        return repr((context, metadata(self), [metadata(getattr(self, name)) for name in names]))

    @classmethod
    def dispatch(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # In inference mode the likes of `to` and `reshape` arrive whole.
        result = operator.decompose(*args, **kwargs or {}) if operator.is_view else NotImplemented
        return cls.dispatch(operator, args, kwargs or {}) if result is NotImplemented else result


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that a call changes in place."""
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    return list(need("utils._pytree", "tree_leaves")(written))


def follow_view_in_place(operator: Any, wrapper: Tensor, value: Tensor) -> None:
    """After the likes of `unsqueeze_`, give a wrapper the layout that its value now has."""
    if torch.Tag.inplace_view in operator.tags:
        with need("utils._mode_utils", "no_dispatch")(), without_function_overrides():
            wrapper.as_strided_(value.shape, value.stride(), value.storage_offset())


def on_meta(tensor: Tensor) -> Tensor:
    """A tensor with no memory, in the same layout."""
    memory = torch.empty(0, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def version(tensor: Tensor) -> int:
    """How often a tensor's memory has been changed in place, but for changes through `.data`."""
    return tensor._version


def is_plain(value: Any) -> bool:
    """A dense tensor, real or fake, of no subclass that changes what operators do."""
    kinds = (Tensor, torch.nn.Parameter, need("_subclasses", "FakeTensor"))
    return type(value) in kinds and value.layout == torch.strided
