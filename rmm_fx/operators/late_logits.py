"""The logits that a compiled model returns. They are computed only if they are read, and
`F.cross_entropy` takes them in chunks without reading them.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rmm_fx import _torch
from rmm_fx.operators import views
from rmm_fx.operators.lazy import Family, LazyTensor, Promise
from rmm_fx.operators.logits import CrossEntropy, Logits
from rmm_fx.operators.products import summed_linears
from rmm_fx.operators.views import Call
from rmm_fx.sketches.sums import widen

_WATCHERS = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)


@dataclass(frozen=True)
class _Origin:
    """The formula of a lazy tensor that only views and casts separate from the head."""

    logits: Logits
    # These go once the logits have been read.
    snapshots: Sequence[weakref.ref[_Snapshot]]
    class_dim: int
    chunk_rows: int


class _Snapshot:
    """A weight as forward read it: in a copy if something is likely to change it."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, changes: bool) -> None:
        self._tensor = weight.detach().to(dtype, copy=True) if changes else weight.detach()
        self._version = _torch.version(self._tensor)

    def read(self) -> Tensor:
        if _torch.version(self._tensor) != self._version:
            raise RuntimeError(
                "these logits are computed when they are first read, and the frozen weight of "
                "their head has changed since forward. Read them earlier, or set chunk_loss=False"
            )
        return self._tensor


class LateLogits(LazyTensor):
    origin: _Origin | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            with _torch.without_function_overrides():
                return function(*args, **kwargs)
        return _intercept(function, types, args, kwargs)


def late_logits(logits: Logits, dtype: torch.dtype, chunk_rows: int, sharded: bool) -> Tensor:
    """A tensor of type `dtype`. `sharded` says that even frozen weights may not stay in memory."""
    # Merging an adapter changes the frozen weight beside it, through `.data`.
    changes = sharded or any(weight.requires_grad for weight in logits.weights)
    snapshots = [_Snapshot(w, logits.hiddens[0].dtype, changes) for w in logits.weights]
    result = _Deferred.apply(snapshots, dtype, *_tensors(logits))
    result.origin = _Origin(logits, list(map(weakref.ref, snapshots)), -1, chunk_rows)
    return result


def _tensors(logits: Logits) -> tuple[Any, ...]:
    return logits.bias, logits.cap, *logits.hiddens, *logits.weights


def _formula(tensors: Sequence[Any]) -> Logits:
    bias, cap, *terms = tensors
    return Logits(terms[: len(terms) // 2], terms[len(terms) // 2 :], bias, cap)


def _computed(logits: Logits) -> Tensor:
    first, dtype = logits.hiddens[0], logits.hiddens[0].dtype
    hiddens = [hidden.flatten(0, -2).to(dtype) for hidden in logits.hiddens]
    bias = None if logits.bias is None else logits.bias.to(dtype)
    with torch.autocast(first.device.type, enabled=False):
        result = summed_linears(hiddens, [weight.to(dtype) for weight in logits.weights], bias)
    if logits.cap is not None:
        result = result.tanh_() * logits.cap
    return result.unflatten(0, first.shape[:-1])


class _Deferred(torch.autograd.Function):
    """The head, for whatever reads its logits whole."""

    @staticmethod
    def forward(ctx: Any, snapshots: list[_Snapshot], dtype: torch.dtype, *tensors: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        values = _formula([None if tensor is None else tensor.detach() for tensor in tensors])
        first, classes = values.hiddens[0], len(values.weights[0])
        values = dataclasses.replace(values, weights=())

        def compute() -> Tensor:
            weights = [snapshot.read() for snapshot in snapshots]
            return _computed(dataclasses.replace(values, weights=weights)).to(dtype)

        like = torch.empty(*first.shape[:-1], classes, dtype=dtype, device="meta")
        return LateLogits.of(Promise(compute, Family(like.numel())), like, first.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        logits = _formula(ctx.saved_tensors)
        dtype, terms = logits.hiddens[0].dtype, len(logits.hiddens)
        if logits.cap is not None:
            uncapped = _computed(dataclasses.replace(logits, cap=None))
            grad = grad * logits.cap * (1 - widen(uncapped).tanh().square())
        grad = grad.flatten(0, -2).to(dtype)
        hidden_grads: list[Tensor | None] = [None] * terms
        weight_grads = hidden_grads.copy()
        with torch.autocast(grad.device.type, enabled=False):
            for at, (hidden, weight) in enumerate(zip(logits.hiddens, logits.weights, strict=True)):
                if wanted[2 + at]:
                    hidden_grads[at] = (grad @ weight.to(dtype)).view(hidden.shape)
                if wanted[2 + terms + at]:
                    weight_grads[at] = grad.T @ hidden.flatten(0, -2).to(dtype)
        return None, None, grad.sum(0) if wanted[0] else None, None, *hidden_grads, *weight_grads


@_torch.never_traced
def _intercept(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(LateLogits, kind) for kind in types) and not _torch.is_in_a_compile():
        # Another subclass has its own say.
        leaves, nest = _torch.flatten((args, kwargs))
        args, kwargs = nest(t.plain() if isinstance(t, LateLogits) else t for t in leaves)
        return function(*args, **kwargs)
    with _torch.without_function_overrides():
        _note_watchers(function, args, kwargs)
        if function is functional.cross_entropy:
            call = CrossEntropy(*args, **kwargs)
            origin = _origin_of(call.input)
            if origin and views.is_plain_loss(call, origin.class_dim):
                return _loss(origin, call)
        result = function(*args, **kwargs)
        if isinstance(result, LateLogits) and args and result is not args[0]:
            _inherit(Call(views.bare_name(function), args[1:], kwargs), args[0], result)
        return result


def _note_watchers(function: Any, args: Any, kwargs: Any) -> None:
    if function in _WATCHERS and not _is_fsdp_hook(args):
        watched = kwargs.get("inputs") if function is torch.autograd.backward else args
        for tensor in _torch.flatten(watched)[0]:
            if isinstance(tensor, LateLogits) and tensor.promise:
                tensor.promise.family.watched = True


def _inherit(view: Call, source: Any, result: LateLogits) -> None:
    if (origin := _origin_of(source)) is None:
        return
    if view.name == "detach" and source.numel() < origin.logits.weights[0].numel():
        # This is how logits are kept for later, and these are smaller than their snapshot.
        result.plain()
    elif (dim := views.class_dim_after(view, source, result, origin.class_dim)) is not None:
        logits = origin.logits.on_rows(view.on_hidden)
        result.origin = dataclasses.replace(origin, logits=logits, class_dim=dim)


def _is_fsdp_hook(args: Any) -> bool:
    """It waits for backward to begin, and does not look at the gradient."""
    return len(args) == 2 and str(getattr(args[1], "__module__", "")).startswith(
        "torch.distributed"
    )


def _origin_of(tensor: Any) -> _Origin | None:
    """None unless a loss may bypass this tensor."""
    if not (isinstance(tensor, LateLogits) and tensor.promise and tensor.grad_fn):
        return None
    # A checkpoint must take the same way again, and by then the logits may have been read.
    free = torch.is_grad_enabled() and not _torch.in_a_checkpoint()
    return (
        tensor.origin if free and tensor.is_unread and not tensor.promise.family.watched else None
    )


def _loss(origin: _Origin, call: CrossEntropy) -> Tensor:
    logits = origin.logits
    snapshots: list[Any] = [reference() for reference in origin.snapshots]
    weights = list(map(_InPlaceOfWeight.apply, logits.weights, (s.read() for s in snapshots)))
    loss = dataclasses.replace(logits, weights=weights).loss(call, origin.chunk_rows)
    if not torch.is_autocast_enabled(loss.device.type):
        loss = loss.to(call.input.dtype)
    options = call._replace(input=None, target=None, weight=None)
    return _Bypass.apply(options, loss, call.input, call.target, call.weight, *_tensors(logits))


class _InPlaceOfWeight(torch.autograd.Function):
    """A snapshot's values, whose gradient goes to the weight."""

    @staticmethod
    def forward(_: Any, weight: Tensor, snapshot: Tensor) -> Tensor:
        return snapshot.detach()

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Any:
        return grad, None


class _Bypass(torch.autograd.Function):
    """Sends a loss's gradient past the logits, unless theirs is wanted after all, or its own."""

    @staticmethod
    def forward(ctx: Any, call: CrossEntropy, loss: Tensor, logits: Any, *tensors: Any) -> Tensor:
        ctx.call, ctx.family = call, logits.promise.family
        ctx.save_for_backward(*tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rest = (None,) * (len(ctx.needs_input_grad) - 3)
        twice = torch.is_grad_enabled()
        if not (ctx.family.watched or twice):
            return None, grad, None, *rest
        labels, class_weights, *tensors = ctx.saved_tensors
        formula = _formula(tensors).on_rows(lambda hidden: hidden.movedim(1, -1))
        logits = widen(_computed(formula)).movedim(-1, 1).requires_grad_()
        weight = None if class_weights is None else class_weights.to(logits.dtype)
        with torch.enable_grad():
            loss = functional.cross_entropy(
                *ctx.call._replace(input=logits, target=labels, weight=weight)
            )
        return (
            None,
            None,
            torch.autograd.grad(loss, logits, grad.to(loss.dtype), create_graph=twice)[0],
            *rest,
        )
