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
from rmm_fx.passes.plan import Group, pays
from rmm_fx.policy import Policy
from rmm_fx.settings import Settings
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
    tallies = tally(model, loss_fn, batches, Policy(), _measured, label)

    rules: dict[str, dict[str, Any]] = {}
    for name, total in tallies.items():
        assert total.group is not None
        # Layers that share a draw get one setting, or they would no longer share it.
        siblings = [tallies[sibling] for sibling in total.siblings]
        chosen = next((s for s in _candidates(total.group) if _suits(s, siblings, max_noise)), None)
        rule: dict[str, Any] = {"ratio": 1}
        if chosen is not None:
            rule = {"sketch": chosen.sketch, "ratio": chosen.ratio} | (
                {"rank": chosen.rank} if chosen.rank else {}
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


def _suits(settings: Settings, siblings: list[Tally], max_noise: float) -> bool:
    # A gradient that is all zeros, as LoRA's first half has at the start, shows nothing.
    return all(
        total.minibatch > 0
        and settings in total.variances
        and _lasting_noise(settings, total) <= max_noise
        for total in siblings
    )


def _lasting_noise(settings: Settings, total: Tally) -> float:
    """The noise to expect through training, and not just now.

    That of a bare sketch changes little. But a young model's activations lie near their mean and a
    few directions, so what those remove can shrink a hundredfold as it learns.
    """
    share = _LEFT_BY_DIRECTIONS if settings.rank else 1
    return max(total.noise(settings), share * total.noise(_bare(settings)))


def _bare(settings: Settings) -> Settings:
    return dataclasses.replace(settings, center=False, rank=0)


def _measured(group: Group) -> list[Settings]:
    candidates = _candidates(group)
    return list(dict.fromkeys([*candidates, *map(_bare, candidates)]))


def _candidates(group: Group) -> list[Settings]:
    """Fastest first, except that a sketch that frees the input comes before one that keeps it."""
    if group.reason is not None:
        return []
    inputs = group.layers[0].activation.width
    outputs = sum(layer.output_grad.width for layer in group.layers)
    ranks = (0, _RANK) if group.layers[0].offsets is None and inputs > 4 * _RANK else (0,)

    def time(settings: Settings) -> float:
        """As a share of the exact gradient's."""
        thin = _THIN_MATMUL * (inputs + outputs + inputs / settings.ratio) / (inputs * outputs)
        return 1 / settings.ratio + (thin if settings.rank else 0)

    found = []
    for sketch in dict.fromkeys([group.settings.sketch, IMPORTANCE]):
        options = [
            Settings(sketch, ratio, center=group.settings.center, rank=rank)
            for ratio in _RATIOS
            for rank in ranks
        ]
        found += sorted(
            (s for s in options if time(s) < 1 and pays(dataclasses.replace(group, settings=s))),
            key=time,
        )
    return found
