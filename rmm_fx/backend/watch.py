"""Follow compiled graphs, to find the moment at which `notices` can judge a whole model.

One graph cannot know: a rule may match in the next graph, and a graph with no linear layer is no
fault. So the check waits for the end of the first backward pass, when all graphs have run.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rmm_fx import _torch, notices
from rmm_fx.backend import calls
from rmm_fx.backend.state import ModelState, Place, locate, models_of
from rmm_fx.names import Names, within
from rmm_fx.passes.describe import GraphReport, combine
from rmm_fx.policy import Policy
from rmm_fx.report import LayerReport
from rmm_fx.sketches import meters

# Parameters that are made anew for each call would otherwise be looked up for ever.
_MOST_MODELS = 1024


@dataclass
class _Waiting:
    """The models that have run under one policy, and not yet been judged."""

    states: weakref.WeakSet[ModelState] = field(default_factory=weakref.WeakSet)
    backward_ran: bool = False

    def on_backward(self, policy: Policy) -> None:
        self.backward_ran = True
        # Compiled autograd traces hooks, and takes no callbacks. The next forward pass judges.
        if not torch.compiler.is_compiling():
            _torch.after_backward(lambda: _judge_waiting(policy))


# One backward pass may run through several models, which then share their rules.
_waiting: dict[Policy, _Waiting] = defaultdict(_Waiting)


class WatchedGraph:
    """Runs a compiled graph, and has a check follow its first backward pass for each model."""

    def __init__(
        self,
        compiled: Callable[..., Any],
        policy: Policy,
        report: GraphReport | None,
        weights: Sequence[int],
    ) -> None:
        self._compiled, self._policy, self._report = compiled, policy, report
        self._weights = weights
        self._seen: dict[tuple[int, ...], list[weakref.ref[Any]]] = {}
        self._state = ModelState()

    def __call__(self, *inputs: Any) -> Any:
        if call := calls.current():
            call.graphs_run += 1
        if self._report is None:
            return self._compiled(*inputs)
        with _torch.hooks_restoring_types():
            outputs = self._compiled(*inputs)
        if _waiting and self._policy in _waiting and _waiting[self._policy].backward_ran:
            _judge_waiting(self._policy)
        self._meter(inputs, outputs)
        if self._is_new(inputs):
            fallback = call.state if call else self._state
            state = record(self._policy, self._report, inputs, self._weights, fallback)
            _waiting[self._policy].states.add(state)
        if _waiting and self._policy in _waiting:
            waiting, policy = _waiting[self._policy], self._policy
            _before_backward(outputs, lambda _: waiting.on_backward(policy))
        return outputs

    def _meter(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Have this call's backward pass note each layer's share of rows under the right weight."""
        assert self._report is not None
        if not self._report.weights:
            return
        labels = {index: meters.watch(inputs[index]) for index in self._report.weights}
        weights, layers = self._report.weights, self._report.report.layers

        def before_backward(_: Any) -> None:
            if not torch.compiler.is_compiling():
                meters.expect(labels)
                note_planned_shares(weights, layers)

        _before_backward(outputs, before_backward)

    def _is_new(self, inputs: Sequence[Any]) -> bool:
        key = tuple(id(inputs[index]) for index in self._weights)
        # An id can be that of a parameter since freed.
        known = key in self._seen and all(ref() is not None for ref in self._seen[key])
        if known or len(self._seen) >= _MOST_MODELS:
            return False
        self._seen[key] = [weakref.ref(inputs[index]) for index in self._weights[:1]]
        return True


def _before_backward(outputs: Sequence[Any], hook: Callable[[Any], None]) -> None:
    for step in filter(None, {getattr(output, "grad_fn", None) for output in outputs}):
        step.register_prehook(hook)


def note_planned_shares(labels: Sequence[int], layers: Sequence[LayerReport]) -> None:
    """A layer that chooses its rows as it runs then notes its own."""
    for label, layer in zip(labels, layers, strict=True):
        meters.note([label], layer.rows_kept / max(layer.rows, 1))


def record(
    policy: Policy,
    report: GraphReport,
    inputs: Sequence[Any],
    weights: Sequence[int],
    fallback: ModelState,
) -> ModelState:
    """Enter a graph in the history of the model whose `weights` it ran on."""
    state, names = locate([inputs[index] for index in weights], thorough=False)

    def places(indices: Iterable[int]) -> set[Place]:
        return {(id(module), name) for at in indices for module, name in names.holders(inputs[at])}

    state = state or fallback
    history = state.histories[policy]
    history.unjudged.append(report)
    history.reached |= places(weights)
    history.found |= places(report.weights)
    return state


def _judge_waiting(policy: Policy) -> None:
    if (waiting := _waiting.pop(policy, None)) and waiting.states:
        judge(policy, list(waiting.states))


def judge(policy: Policy, states: Sequence[ModelState]) -> None:
    """Tell the user whatever is wrong with these models' latest graphs, and has not been told."""
    histories, models = [state.histories[policy] for state in states], models_of(states)
    graphs = [graph for history in histories for graph in history.unjudged]
    report = combine(graphs)
    outcome = notices.Outcome(
        report,
        [reason for graph in graphs for reason in graph.skipped.values()],
        reached=set().union(*(history.reached for history in histories)),
        found=set().union(*(history.found for history in histories)),
        active=notices.is_active(report) or any(history.active for history in histories),
        rounded=any(t.bits > 1 for t in report.rounded) or any(h.rounded for h in histories),
    )
    messages = notices.about_a_run(policy, outcome, models, Names(within(models)))
    # Figures in a message differ between batches; its first clause does not.
    topics = {message.partition(":")[0]: message for message in messages}
    told = set().union(*(history.told for history in histories))
    for history in histories:
        history.unjudged.clear()
        history.active, history.rounded = outcome.active, outcome.rounded
        history.told.update(topics)
    for topic, message in topics.items():
        if topic not in told:
            notices.warn(message)
