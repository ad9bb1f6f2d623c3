"""The share of its rows that each weight's latest gradient was formed from.

An operator knows its layers only by labels. Where a graph belongs to one model, a label is the id
of a weight. A compiled graph may serve any block of any model, so there a label is the position of
an input, and each backward pass first says which weights those are.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping

from torch import Tensor

# By the id of the weight.
_shares: dict[int, float | None] = {}
_running = threading.local()


def watch(weight: Tensor, owner: object = None) -> int:
    """Keep a weight's share for as long as it lives, or else its `owner`. Returns its label.

    Under Dynamo a weight has weak references anyway. Elsewhere one would stop `swap_tensors`.
    """
    if id(weight) not in _shares:
        _shares[id(weight)] = None
        weakref.finalize(weight if owner is None else owner, _shares.pop, id(weight))
    return id(weight)


def expect(labels: Mapping[int, int]) -> None:
    """The graph that this thread runs next uses these labels for the weights' own."""
    _running.labels = labels


def note(labels: Iterable[int], share: float) -> None:
    own = getattr(_running, "labels", {})
    for label in labels:
        if (key := own.get(label, label)) in _shares:
            _shares[key] = share


def latest(weight: Tensor) -> float | None:
    return _shares.get(id(weight))
