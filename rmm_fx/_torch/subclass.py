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
        self = Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)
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
        return cls.dispatch(operator, args, kwargs or {})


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


def gives_one_view(operator: Any) -> bool:
    results = operator._schema.returns
    return operator.is_view and len(results) == 1 and isinstance(results[0].type, torch.TensorType)


def on_meta(tensor: Tensor) -> Tensor:
    """A tensor with no memory, in the same layout."""
    memory = torch.empty(0, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def is_view(tensor: Tensor) -> bool:
    return Tensor._is_view(tensor)


def version(tensor: Tensor) -> int:
    """How often a tensor's memory has been changed in place, but for changes through `.data`."""
    return tensor._version


def is_plain(value: Any) -> bool:
    """A dense tensor, real or fake, of no subclass that changes what operators do."""
    kinds = (Tensor, torch.nn.Parameter, need("_subclasses", "FakeTensor"))
    return type(value) in kinds and value.layout == torch.strided
