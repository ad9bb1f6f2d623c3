"""Tell the user, once, when something they asked for did not happen.

One graph cannot know: a rule may match in the next graph, and a graph with no linear layer is no
fault. So the checks wait for the end of the first backward pass, when all graphs have run.
"""

from __future__ import annotations

import difflib
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rmm_fx import _torch
from rmm_fx.names import Names, linear_weights, live_names, matrix_parameters
from rmm_fx.policy import Policy, matches
from rmm_fx.report import Reason, Report, RMMWarning
from rmm_fx.sketches.table import AUTO

# A module, and the attribute under which it holds a weight.
Holder = tuple[nn.Module, str]

# The reasons for which a layer stays exact whatever the policy says.
_OVERRULING = (Reason.DATA_DEPENDENT, Reason.REPLICATED, Reason.GROUPED)


@dataclass
class _History:
    """What has happened to one model so far."""

    active: bool = False
    compiled: set[tuple[int, str]] = field(default_factory=set)
    told: set[str] = field(default_factory=set)


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[Watch] = weakref.WeakSet()


class Watch:
    """Runs a compiled graph, and notes its calls until the first backward pass has been checked."""

    def __init__(
        self, compiled: Callable[..., Any], policy: Policy, report: Report, weights: Iterable[int]
    ) -> None:
        self.compiled, self.policy, self.report = compiled, policy, report
        self.weights = list(weights)
        # Weak, because Dynamo keeps a compiled graph for longer than the user may keep the model.
        self.calls: dict[tuple[int, ...], list[tuple[weakref.ref[nn.Module], str]]] = {}
        _watched.add(self)

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.compiled(*inputs)
        if self in _watched:
            parameters = [inputs[index] for index in self.weights]
            if (key := tuple(map(id, parameters))) not in self.calls:
                self.calls[key] = [(weakref.ref(m), name) for m, name in holders_of(parameters)]
            for step in filter(None, {getattr(output, "grad_fn", None) for output in outputs}):
                step.register_prehook(lambda _: _torch.after_backward(self._check))
        return outputs

    def _check(self) -> None:
        if self not in _watched:
            return
        watches = [watch for watch in _watched if watch.policy == self.policy and watch.calls]
        _watched.difference_update(watches)
        calls = [(watch.report, call) for watch in watches for call in watch.calls.values()]
        holders = [(m, name) for _, call in calls for ref, name in call if (m := ref()) is not None]
        check(self.policy, Report.combine([report for report, _ in calls]), holders)


def holders_of(parameters: Sequence[Tensor]) -> list[Holder]:
    names = live_names(parameters)
    return [holder for parameter in parameters for holder in names.holders(parameter)]


def check(policy: Policy, report: Report, holders: Sequence[Holder]) -> None:
    """Warn of whatever is wrong with a pass over the model that these layers belong to."""
    names = live_names()
    modules = [module for module, _ in holders]
    models = names.outermost(modules)
    history = _histories.setdefault(models[0], _History()) if models else _History()
    history.compiled.update((id(module), attribute) for module, attribute in holders)
    history.active |= is_active(report)

    compiled = filter(_torch.is_compiled, names.around(modules))
    missed = [
        names.of_layer(module, attribute)[0]
        for module, attribute, weight in linear_weights(_within(compiled))
        if weight.grad is not None and (id(module), attribute) not in history.compiled
    ]
    messages = [
        *unused_rules(policy, names, _within(models)),
        _overruled(policy, report),
        report.missed_budget,
        None if history.active or asks_for_nothing(policy) else nothing_sketched(report),
        _never_compiled(missed),
    ]
    for message in filter(None, messages):
        # Figures in a message differ between batches; its first clause does not.
        if (topic := message.partition(":")[0]) not in history.told:
            history.told.add(topic)
            warn(message)


def _within(modules: Iterable[nn.Module]) -> Iterable[nn.Module]:
    return {id(inner): inner for module in modules for inner in module.modules()}.values()


def _overruled(policy: Policy, report: Report) -> str | None:
    layers = [layer for layer in report.layers if layer.reason in _OVERRULING]
    if not layers or (policy.sketch == AUTO and not policy.layers):
        return None
    reasons = "; ".join(dict.fromkeys(str(layer.reason) for layer in layers))
    return (
        "some layers stay exact whatever the policy says: "
        f"{some([layer.name for layer in layers])} ({reasons})"
    )


def warn(message: str) -> None:
    warnings.warn(f"rmm-fx: {message}", RMMWarning, stacklevel=3)


def is_active(report: Report) -> bool:
    return any(layer.ratio > 1 for layer in report.layers) or report.saved_share < 1


def asks_for_nothing(policy: Policy) -> bool:
    return all(policy.settings(rule).ratio == 1 for rule in (None, *policy.layers))


def nothing_sketched(report: Report) -> str:
    causes = Counter(layer.reason for layer in report.layers)
    found = "; ".join(f"{count} x {reason}" for reason, count in causes.most_common())
    none = "the compiled code has no linear layer whose weight is a trainable nn.Parameter"
    return f"no layer is sketched: {found or none}"


def _never_compiled(layers: Sequence[str]) -> str | None:
    if not layers:
        return None
    return (
        f"some layers never reach the backend, and train exactly: {some(layers)}. Dynamo skipped "
        "their code; run with TORCH_LOGS=graph_breaks to see why"
    )


def unused_rules(policy: Policy, names: Names, modules: Iterable[nn.Module]) -> list[str]:
    """A message for each rule that decides no trainable layer among the modules."""
    layers = [
        names.of_layer(module, attribute)
        for module, attribute, weight in matrix_parameters(modules if policy.layers else ())
        if weight.requires_grad
    ]
    used = {policy.rule_for(layer) for layer in layers}
    messages = []
    for pattern in policy.layers:
        if pattern in used:
            continue
        if any(matches(pattern, layer) for layer in layers):
            messages.append(
                f"the layers rule {pattern!r} has no effect: earlier rules take every layer "
                "that it matches"
            )
        else:
            nearest = _nearest(pattern, [layer[0] for layer in layers])
            messages.append(
                f"the layers rule {pattern!r} matches no trainable linear layer: the nearest "
                f"names are {', '.join(nearest) or 'none'}"
            )
    return messages


def _nearest(pattern: str, names: list[str]) -> list[str]:
    """Compare part by part, since a pattern is usually far shorter than a name."""
    wanted = [part for part in pattern.replace("*", ".").split(".") if part]

    def likeness(name: str) -> float:
        parts = name.split(".")
        return sum(
            max(difflib.SequenceMatcher(None, want, part).ratio() for part in parts)
            for want in wanted
        )

    return sorted(dict.fromkeys(names), key=likeness, reverse=True)[:3]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_rules(policy: Policy, model: nn.Module, names: Names) -> None:
    """Warn of each rule that decides no layer of the model."""
    for message in unused_rules(policy, names, model.modules()):
        warn(message)
