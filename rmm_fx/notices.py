"""What to tell the user when something they asked for did not happen. It keeps no state."""

from __future__ import annotations

import difflib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from rmm_fx import _torch
from rmm_fx.names import Names, linear_weights, matrix_parameters, within
from rmm_fx.policy import Policy, matches
from rmm_fx.report import Reason, Report, RMMWarning
from rmm_fx.sketches.table import AUTO, EXACT

HOOK_DID_NOT_RUN = (
    "torch.compile did not run the backend's set-up: checkpointed layers may train eagerly, and "
    'inference counts towards the recompile limit of training. Pass backend="rmm" itself, not a '
    "function that calls it; if you do, this version of torch is not supported"
)

NOTHING_ROUNDED = (
    "bits has no effect: no saved activation is large enough, and read only in ways that are safe "
    "to round. Use a larger batch, or a memory_budget"
)

# The reasons for which a layer stays exact whatever the policy says.
_OVERRULING = (Reason.DATA_DEPENDENT, Reason.REPLICATED, Reason.GROUPED)
# And those for which it does under a noise limit.
_OVERRULING_A_LIMIT = (Reason.EXPERTS, Reason.CUDA_GRAPHS)


@dataclass(frozen=True)
class Outcome:
    """What the backend did with a model. A parameter is its module's id and its attribute."""

    report: Report
    # Why matrices that look like layers' weights were not taken for any.
    skipped: Sequence[Reason]
    # The parameters that the graphs read, and those of their linear layers.
    reached: Collection[tuple[int, str]]
    found: Collection[tuple[int, str]]
    # Whether any graph so far has sketched a layer or saved fewer bytes.
    active: bool
    rounded: bool


def about_a_run(
    policy: Policy, outcome: Outcome, models: Sequence[nn.Module], names: Names
) -> list[str]:
    modules, report = within(models), outcome.report
    running = [module for module in modules if any(p in outcome.reached for p in _places(module))]
    compiled = within(filter(_torch.is_compiled, names.around(running)))
    missed = [
        names.of_layer(module, attribute)[0]
        for module, attribute, weight in linear_weights(compiled)
        if weight.grad is not None and (id(module), attribute) not in outcome.reached
    ]
    not_linear = {
        names.of_layer(module, place[1])[0]
        for module in running
        for place in _places(module)
        if place in outcome.reached and place not in outcome.found
    }
    idle = not (outcome.active or policy.rounds or asks_for_nothing(policy))
    messages = [
        *_unused_rules(policy, names, modules, not_linear),
        _overruled(policy, report),
        report.missed_budget,
        NOTHING_ROUNDED if policy.rounds and not outcome.rounded else None,
        nothing_sketched(report, outcome.skipped) if idle else None,
        _never_compiled(missed),
    ]
    return [message for message in messages if message]


def _places(module: nn.Module) -> list[tuple[int, str]]:
    return [(id(module), attribute) for attribute in _torch.own_parameters(module)]


def nothing_compiled(at_limit: bool) -> str:
    if at_limit:
        return (
            "a training step ran without the backend: Dynamo has reached its recompile_limit, or "
            "given up on new inputs. Run with TORCH_LOGS=recompiles to see why"
        )
    return (
        "no layer is sketched: Dynamo gave the backend no graph. It skips the code of torch.nn's "
        "own classes under model.compile(), so for those use model = torch.compile(model, ...). "
        "Otherwise, run with TORCH_LOGS=graph_breaks to see why"
    )


def _overruled(policy: Policy, report: Report) -> str | None:
    asked = policy.sketch != AUTO or any("max_noise" in rule for rule in policy.layers.values())
    overruling = _OVERRULING + _OVERRULING_A_LIMIT * asked
    layers = [layer for layer in report.layers if layer.reason in overruling]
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
    chunked = any(head.reason is None for head in report.heads)
    return chunked or any(layer.sketched for layer in report.layers) or report.saved_share < 1


def asks_for_nothing(policy: Policy) -> bool:
    every = map(policy.settings, (None, *policy.layers))
    return all(settings.ratio == 1 or settings.sketch == EXACT for settings in every)


def nothing_sketched(report: Report, skipped: Iterable[Reason] = ()) -> str:
    causes = Counter([*(layer.reason for layer in report.layers), *skipped])
    found = "; ".join(f"{count} x {reason}" for reason, count in causes.most_common())
    none = "the compiled code has no linear layer whose weight is a trainable nn.Parameter"
    return f"no layer is sketched: {found or none}"


def _never_compiled(layers: Sequence[str]) -> str | None:
    if not layers:
        return None
    return (
        f"some layers never reach the backend, and train exactly: {some(layers)}. Dynamo skipped "
        "their code or reached its recompile_limit; TORCH_LOGS=graph_breaks,recompiles says which"
    )


def _unused_rules(
    policy: Policy, names: Names, modules: Iterable[nn.Module], not_linear: Collection[str]
) -> list[str]:
    """A message for each rule that decides no trainable layer among the modules."""
    layers, used, modules = [], set[str | None](), list(modules) if policy.layers else []
    # Of a rule's keys, only `bits` concerns a convolution.
    for module in (m for m in modules if hasattr(m, "kernel_size") and hasattr(m, "weight")):
        rule = names.rule_for(policy, module, "weight")
        if rule and "bits" in policy.layers[rule]:
            used.add(rule)
    for module, attribute, weight in matrix_parameters(modules):
        known_as, rule = (
            names.of_layer(module, attribute),
            names.rule_for(policy, module, attribute),
        )
        # What the pass did not take for a linear layer is exact, and so obeys a rule that says so.
        sketchable = known_as[0] not in not_linear or policy.settings(rule).sketch == EXACT
        if (weight.requires_grad and sketchable) or "bits" in policy.layers.get(rule or "", ()):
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
