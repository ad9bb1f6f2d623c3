"""Tell the user, once, when something they asked for did not happen."""

from __future__ import annotations

import difflib
import warnings
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn

from rmm_fx import _torch
from rmm_fx.names import Holder, Names, linear_weights, live_names, matrix_parameters
from rmm_fx.policy import Policy, matches
from rmm_fx.report import Reason, Report, RMMWarning
from rmm_fx.sketches.table import AUTO, EXACT

NOTHING_COMPILED = (
    "no layer is sketched: Dynamo gave the backend no graph. It skips the code of torch.nn's own "
    "classes under model.compile(), so for those use model = torch.compile(model, ...). Otherwise, "
    "run with TORCH_LOGS=graph_breaks to see why"
)

# The reasons for which a layer stays exact whatever the policy says.
_OVERRULING = (Reason.DATA_DEPENDENT, Reason.REPLICATED, Reason.GROUPED)


@dataclass
class _History:
    """What has happened to one model so far."""

    active: bool = False
    reached: set[str] = field(default_factory=set)
    found: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)


_histories: weakref.WeakKeyDictionary[nn.Module | Policy, _History] = weakref.WeakKeyDictionary()


def check(
    policy: Policy, report: Report, reached: Sequence[Holder], found: Sequence[Holder]
) -> None:
    """Warn of whatever is wrong with a pass over a model.

    `reached` holds the parameters that the graphs read, and `found` those of their linear layers.
    """
    names = live_names()
    modules = [module for module, _ in reached]
    models = names.outermost(modules)
    history = _histories.setdefault(models[0] if models else policy, _History())
    history.reached.update(names.of_layer(*holder)[0] for holder in reached)
    history.found.update(names.of_layer(*holder)[0] for holder in found)
    history.active |= is_active(report)

    compiled = filter(_torch.is_compiled, names.around(modules))
    missed = [
        name
        for module, attribute, weight in linear_weights(_within(compiled))
        if weight.grad is not None
        and (name := names.of_layer(module, attribute)[0]) not in history.reached
    ]
    messages = [
        *_unused_rules(policy, names, _within(models), history.reached - history.found),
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
    return any(layer.sketched for layer in report.layers) or report.saved_share < 1


def asks_for_nothing(policy: Policy) -> bool:
    every = map(policy.settings, (None, *policy.layers))
    return all(settings.ratio == 1 or settings.sketch == EXACT for settings in every)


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


def _unused_rules(
    policy: Policy, names: Names, modules: Iterable[nn.Module], not_linear: Collection[str]
) -> list[str]:
    """A message for each rule that decides no trainable layer among the modules."""
    layers, used = [], set()
    for module, attribute, weight in matrix_parameters(modules if policy.layers else ()):
        known_as, rule = (
            names.of_layer(module, attribute),
            names.rule_for(policy, module, attribute),
        )
        # What the pass did not take for a linear layer is exact, and so obeys a rule that says so.
        if weight.requires_grad and (
            known_as[0] not in not_linear or policy.settings(rule).sketch == EXACT
        ):
            layers.append(known_as)
            used.add(rule)
    messages = []
    for pattern in [pattern for pattern in policy.layers if pattern not in used]:
        if any(matches(pattern, layer) for layer in layers):
            problem = "has no effect: earlier rules take every layer that it matches"
        else:
            nearest = ", ".join(_nearest(pattern, [layer[0] for layer in layers])) or "none"
            problem = f"matches no trainable linear layer: the nearest names are {nearest}"
        messages.append(f"the layers rule {pattern!r} {problem}")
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


def check_rules(
    policy: Policy, model: nn.Module, names: Names, not_linear: Collection[str] = ()
) -> None:
    """Warn of each rule that decides no layer of the model."""
    for message in _unused_rules(policy, names, model.modules(), not_linear):
        warn(message)
