"""The context in which each call of a result of `torch.compile` runs."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import torch

from rmm_fx import _torch, notices
from rmm_fx.backend import recompiles
from rmm_fx.backend.state import ModelState
from rmm_fx.operators import lazy
from rmm_fx.policy import Policy


class Calls:
    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy
        self._frames: dict[bool, set[int]] = {False: set(), True: set()}
        self._told = False
        self.graphs_run = 0
        # Stands in for a model, where no module holds the weights.
        self.state = ModelState()

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self._policy,)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if current() is not None:
            # The outer call has made every setting already.
            yield
            return
        before, training = self.graphs_run, torch.is_grad_enabled()
        token = _current.set(self)
        try:
            with (
                _torch.tracing_through_checkpoints(),
                lazy.staying_lazy(),
                recompiles.own_limit(self._policy, training, self._frames[training]),
            ):
                yield
        finally:
            _current.reset(token)
        # Dynamo leaves this context as if all were well while an exception is on its way out.
        unserved = training and self.graphs_run == before and sys.exception() is None
        if unserved and not self._told and _torch.compiles_by_default():
            self._told = True
            notices.warn(notices.nothing_compiled(before > 0 or _torch.hit_a_recompile_limit()))


_current: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


def current() -> Calls | None:
    return _current.get()
