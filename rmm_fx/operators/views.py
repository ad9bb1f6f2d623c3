"""Which calls on logits can be made on their hidden states instead, and which are a plain loss.

Everything here reads shapes and types alone, of real tensors or of Dynamo's fake ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.operators.logits import CrossEntropy

CASTS = {"float", "double", "half", "bfloat16", "to", "type", "type_as"}
# These change nothing that the formula of the logits holds.
_KEEP_THE_ROWS = CASTS | {"contiguous", "clone"}
_RESHAPES = {"view", "reshape"}
_TRANSPOSES = {"transpose", "permute", "movedim"}
NAMES = _KEEP_THE_ROWS | _RESHAPES | _TRANSPOSES | {"flatten", "unsqueeze", "squeeze", "getitem"}


class Call(NamedTuple):
    """A method or function by its bare name, and its arguments after the logits."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def on_hidden(self, hidden: Tensor) -> Tensor:
        """The same view of a hidden tensor. Check it with `class_dim_after` first."""
        if self.name in _KEEP_THE_ROWS:
            return hidden
        if self.name in _RESHAPES:
            return hidden.reshape(*_listed(self.args)[:-1], hidden.size(-1))
        if self.name == "getitem":
            return hidden[self.args[0]]
        return getattr(hidden, self.name)(*self.args, **self.kwargs)


def bare_name(function: Any) -> str:
    """`getitem` for `Tensor.__getitem__`, for `operator.getitem` and for the string."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    return name.removeprefix("__").removesuffix("__")


def class_dim_after(call: Call, before: Tensor, after: Any, class_dim: int) -> int | None:
    """Where the classes are after a view or cast, counted from the end. None for any other call."""
    name, args, kwargs = call
    if name not in NAMES or not isinstance(after, Tensor) or after.dim() < 2:
        return None
    if name in _KEEP_THE_ROWS:
        precise = after.is_floating_point() and after.element_size() > 1
        return class_dim if precise and after.device == before.device else None
    if class_dim != -1 or after.dtype != before.dtype:
        return None
    if name in _TRANSPOSES:
        if kwargs or not all(isinstance(dim, int) for dim in _listed(args)):
            return None
        # Each dimension's size tells where it came from.
        marked = call.on_hidden(torch.empty(*range(1, before.dim() + 1), device="meta"))
        return marked.shape.index(before.dim()) - before.dim()
    if name in _RESHAPES and (kwargs or len(_listed(args)) != after.dim()):
        return None
    if name == "getitem" and not _takes_whole_rows(args[0], before.dim()):
        return None
    if name == "squeeze" and not (args or kwargs):
        return None
    return -1 if _torch.known(after.shape[-1] == before.shape[-1]) else None


def is_plain_loss(call: CrossEntropy, class_dim: int) -> bool:
    """Whether `Logits.loss` gives what torch would. Wrong arguments are left for torch to name."""
    logits, labels, weight = call.input, call.target, call.weight
    if not _torch.is_plain(labels) or (labels.dtype, labels.device) != (torch.int64, logits.device):
        return False
    rows = [size for dim, size in enumerate(logits.shape) if dim != 1]
    return (
        logits.dim() + class_dim == 1
        and labels.dim() == len(rows)
        and all(_torch.hint(a) == _torch.hint(b) for a, b in zip(labels.shape, rows, strict=True))
        and (weight is None or _is_class_weight(weight, logits))
        and call.size_average is call.reduce is None
        and call.reduction in ("mean", "sum", "none")
        and isinstance(call.ignore_index, int | torch.SymInt)
        and not isinstance(call.label_smoothing, Tensor)
        and (isinstance(call.label_smoothing, torch.SymFloat) or 0 <= call.label_smoothing <= 1)
    )


def _is_class_weight(weight: Any, logits: Tensor) -> bool:
    return (
        _torch.is_plain(weight)
        and not weight.requires_grad
        and weight.device == logits.device
        and [*map(_torch.hint, weight.shape)] == [_torch.hint(logits.shape[1])]
    )


def _listed(args: Sequence[Any]) -> Sequence[Any]:
    """`view(2, 3)` and `view((2, 3))` are the same."""
    return args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args


def _takes_whole_rows(index: Any, dims: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    basic = int | torch.SymInt | slice | type(...) | None
    if not all(isinstance(item, basic) and not isinstance(item, bool) for item in items):
        return False
    given = [item for item in items if item is not None]
    reaches_last = len(given) == dims or any(item is ... for item in given[:-1])
    if not reaches_last or given[-1] is ...:
        return True
    last = given[-1]
    return isinstance(last, slice) and last.start is last.stop is last.step is None
