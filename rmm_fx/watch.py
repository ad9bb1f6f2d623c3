"""Follow compiled calls, to find the moment at which `notices` can judge a whole model.

One graph cannot know: a rule may match in the next graph, and a graph with no linear layer is no
fault. So the check waits for the end of the first backward pass, when all graphs have run.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rmm_fx import _torch, notices
from rmm_fx.names import Holder, live_names
from rmm_fx.passes.pipeline import GraphReport
from rmm_fx.policy import Policy
from rmm_fx.report import Report

# Parameters that are made anew for each call would otherwise be looked up for ever.
_MOST_MODELS = 1024


@dataclass(frozen=True)
class _Call:
    """Weak, because Dynamo keeps a compiled graph for longer than the user may keep the model."""

    report: Report
    reached: list[tuple[weakref.ref[nn.Module], str]]
    found: list[tuple[weakref.ref[nn.Module], str]]


@dataclass
class _Process:
    graphs_run: int = 0
    unchecked: dict[Policy, list[_Call]] = field(default_factory=lambda: defaultdict(list))


_process = _Process()


class WatchedGraph:
    """Runs a compiled graph, and has a check follow its first backward pass for each model."""

    def __init__(
        self,
        compiled: Callable[..., Any],
        policy: Policy,
        result: GraphReport | None,
        weights: Sequence[int],
    ) -> None:
        self._compiled, self._policy, self._result = compiled, policy, result
        self._weights = weights
        self._seen: dict[tuple[int, ...], list[weakref.ref[Any]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        _process.graphs_run += 1
        outputs = self._compiled(*inputs)
        if self._result is None:
            return outputs
        key = tuple(id(inputs[index]) for index in self._weights)
        # An id can be that of a parameter since freed.
        known = key in self._seen and all(ref() is not None for ref in self._seen[key])
        if not known and len(self._seen) < _MOST_MODELS:
            self._seen[key] = [weakref.ref(inputs[index]) for index in self._weights[:1]]
            _process.unchecked[self._policy].append(_describe(self._result, inputs, self._weights))
        if _process.unchecked and self._policy in _process.unchecked:
            for step in filter(None, {getattr(output, "grad_fn", None) for output in outputs}):
                step.register_prehook(lambda _: _torch.after_backward(self._check))
        return outputs

    def _check(self) -> None:
        if calls := _process.unchecked.pop(self._policy, None):
            _judge(self._policy, calls)


def check_now(
    policy: Policy, result: GraphReport, inputs: Sequence[Any], weights: Sequence[int]
) -> None:
    """For a graph that is the whole of a model."""
    _judge(policy, [_describe(result, inputs, weights)])


def _describe(result: GraphReport, inputs: Sequence[Any], weights: Sequence[int]) -> _Call:
    names = live_names([inputs[index] for index in weights])
    reached, found = (
        [
            (weakref.ref(module), name)
            for at in indices
            for module, name in names.holders(inputs[at])
        ]
        for indices in (weights, result.weights)
    )
    return _Call(result.report, reached, found)


def _judge(policy: Policy, calls: list[_Call]) -> None:
    def alive(holders: list[tuple[weakref.ref[nn.Module], str]]) -> list[Holder]:
        return [(module, name) for ref, name in holders if (module := ref()) is not None]

    calls = [call for call in calls if alive(call.reached) or not call.reached]
    notices.check(
        policy,
        Report.combine([call.report for call in calls]),
        [holder for call in calls for holder in alive(call.reached)],
        [holder for call in calls for holder in alive(call.found)],
    )


class WatchedCalls:
    """The context of each call of one result of `torch.compile`."""

    def __init__(self) -> None:
        self._checked = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before = _process.graphs_run
        with _torch.tracing_through_checkpoints():
            yield
        # Dynamo leaves this context as if all were well while an exception is on its way out.
        if not self._checked and torch.is_grad_enabled() and sys.exception() is None:
            self._checked = True
            if _process.graphs_run == before:
                notices.warn(notices.NOTHING_COMPILED)
