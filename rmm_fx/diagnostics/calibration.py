"""`calibrate`: the fastest policy whose noise stays under a limit."""

from __future__ import annotations

import dataclasses
import glob
import numbers
from collections.abc import Iterable
from typing import Any

from torch import nn

from rmm_fx.diagnostics.noise import Tally, tally
from rmm_fx.diagnostics.probe import LossFunction
from rmm_fx.names import Owner
from rmm_fx.passes.choose import Exact, choose
from rmm_fx.passes.plan.groups import Group
from rmm_fx.policy import Policy
from rmm_fx.settings import NAMED_RATIO, Settings
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import Estimator, ratio_of
from rmm_fx.sketches.table import IMPORTANCE

_RATIOS = (16, 8, 4, 3, 2, 1.5)
_RANK = 16
# Principal directions cost three thin matmuls, each as slow as one of about this inner size.
_THIN_MATMUL = 48
# The least share of a sketch's noise that principal directions are taken to leave.
_LEFT_BY_DIRECTIONS = 0.2


def calibrate(
    model: nn.Module,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    max_noise: float = 0.1,
    *,
    progress: bool = True,
) -> Policy:
    """A policy under which no layer's sketch variance passes `max_noise` times its minibatch's.

    Centring and principal directions help less as a model learns. So the limit must also hold with
    no gain from the first, and at most a fivefold one from the second.

    A layer that no sketch suits, or that the batches do not reach, gets `ratio=1`: its gradient is
    exact, and its input is still freed wherever backward can rebuild it. The model, its gradients
    and the random number generators are left as they were.
    """
    if isinstance(max_noise, bool) or not isinstance(max_noise, numbers.Real) or not max_noise >= 0:
        raise ValueError(f"max_noise must be a number from 0 up, not {max_noise!r}")
    label = "rmm-fx: calibrating" if progress else None
    tallies = tally(model, loss_fn, batches, Policy(ratio=NAMED_RATIO), _measured, label)

    rules: dict[str, dict[str, Any]] = {}
    for name, total in tallies.items():
        # Layers that share a draw get one setting, or they would no longer share it.
        siblings = [tallies[sibling] for sibling in total.siblings]
        tried = [] if isinstance(total.planned, Exact) else _candidates(total.group, total.planned)
        chosen = next((one for one in tried if _suits(one, siblings, max_noise)), None)
        rule: dict[str, Any] = {"ratio": 1}
        if chosen is not None:
            rule = {"sketch": chosen.sketch, "ratio": ratio_of(chosen)} | (
                {"rank": chosen.basis.rank} if chosen.basis.rank else {}
            )
        rules[glob.escape(name) or "*"] = rule
    # A rule covers the layers inside its module too, so theirs must come first.
    ordered = sorted(
        rules,
        key=lambda pattern: (
            pattern == "*",
            -sum(prefix in rules for prefix in _prefixes(pattern)),
        ),
    )
    return Policy(ratio=1, layers={pattern: rules[pattern] for pattern in ordered})


def _prefixes(pattern: str) -> list[str]:
    parts = pattern.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _suits(estimator: Estimator, siblings: list[Tally], max_noise: float) -> bool:
    # A gradient that is all zeros, as LoRA's first half has at the start, shows nothing.
    return all(
        total.minibatch > 0
        and estimator in total.variances
        and _lasting_noise(estimator, total) <= max_noise
        for total in siblings
    )


def _lasting_noise(estimator: Estimator, total: Tally) -> float:
    """The noise to expect through training, and not just now.

    That of a bare sketch changes little. But a young model's activations lie near their mean and a
    few directions, so what those remove can shrink a hundredfold as it learns.
    """
    share = _LEFT_BY_DIRECTIONS if estimator.basis.rank else 1
    return max(total.noise(estimator), share * total.noise(_bare(estimator)))


def _bare(estimator: Any) -> Estimator:
    return dataclasses.replace(estimator, basis=Basis(center=False))


def _measured(group: Group, planned: Estimator) -> list[Estimator]:
    candidates = _candidates(group, planned)
    return list(dict.fromkeys([*candidates, *map(_bare, candidates)]))


def _candidates(group: Group, planned: Estimator) -> list[Estimator]:
    """Fastest first, except that a sketch that frees the input comes before one that keeps it."""
    inputs = group.layers[0].activation.width
    outputs = sum(layer.output_grad.width for layer in group.layers)
    ranks = (0, _RANK) if inputs > 4 * _RANK else (0,)

    def time(estimator: Estimator) -> float:
        """As a share of the exact gradient's."""
        ratio = ratio_of(estimator)
        thin = _THIN_MATMUL * (inputs + outputs + inputs / ratio) / (inputs * outputs)
        return 1 / ratio + (thin if estimator.basis.rank else 0)

    found = []
    for sketch in dict.fromkeys([planned.sketch, IMPORTANCE]):
        rules = [Settings(sketch, ratio, None, rank=rank) for ratio in _RATIOS for rank in ranks]
        given = [choose(Owner("", rule, by_rule=True), group.facts).with_input for rule in rules]
        estimators = dict.fromkeys(one for one in given if not isinstance(one, Exact))
        found += sorted((one for one in estimators if time(one) < 1 and group.pays(one)), key=time)
    return found
