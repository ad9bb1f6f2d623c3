"""Choices that the joint pass and the pass for traced modules make alike. A shape is (out, in)."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from rmm_fx.names import Owner
from rmm_fx.report import Reason
from rmm_fx.settings import Settings
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import Estimator, Fixed
from rmm_fx.sketches.projected import Projected
from rmm_fx.sketches.sampled import Sampled
from rmm_fx.sketches.table import AUTO, COUNTSKETCH, EXACT, IMPORTANCE


@dataclasses.dataclass(frozen=True)
class Compact(Settings):
    """What `auto` saves where an input cannot be rebuilt."""


def estimator_for(settings: Settings) -> Estimator:
    rows, basis = Fixed(settings.ratio, settings.min_rows), Basis(settings.center, settings.rank)
    if settings.sketch in (AUTO, IMPORTANCE):
        return Sampled(rows, basis)
    return Projected(settings.sketch, rows, basis, 8 if isinstance(settings, Compact) else None)


def settle(owner: Owner, shape: tuple[int, int], head: bool) -> tuple[Settings, Reason | None]:
    """A layer's settings, and the reason if they give an exact gradient."""
    settings = owner.settings
    if settings.sketch == EXACT:
        return settings, Reason.POLICY
    # Each row of a head's gradient comes from the few tokens that are that word.
    if head and not owner.by_rule:
        return left_alone(settings), Reason.HEAD
    if settings.ratio == 1:
        return only_rebuilt(settings), Reason.RATIO_ONE
    if settings.sketch == AUTO and not owner.by_rule and not _is_wide(shape):
        return only_rebuilt(settings), Reason.NARROW
    return settings, None


def left_alone(settings: Settings) -> Settings:
    """An exact gradient, from what Inductor saves."""
    return dataclasses.replace(settings, sketch=EXACT)


def only_rebuilt(settings: Settings) -> Settings:
    """An exact gradient, from an input that is freed if backward can rebuild it."""
    return dataclasses.replace(settings, sketch=IMPORTANCE, ratio=1)


def may_store(settings: Settings, shapes: Iterable[tuple[int, int]]) -> bool:
    """Whether a sketch may be saved in place of the input that layers of these shapes read."""
    return all(map(_is_wide, shapes)) if settings.sketch == AUTO else settings.sketch != IMPORTANCE


def resolve_auto(settings: Settings, stored: bool) -> Settings:
    """`stored` tells that a sketch is to be saved in the input's place."""
    if settings.sketch != AUTO:
        return settings
    return (
        Compact(**{**vars(settings), "sketch": COUNTSKETCH})
        if stored
        else dataclasses.replace(settings, sketch=IMPORTANCE)
    )


def is_head(shape: tuple[int, int], vocabularies: Collection[int]) -> bool:
    """Whether a model's last layer scores a vocabulary. The embedding may be in another graph."""
    outputs, inputs = shape
    return (outputs in vocabularies and outputs > inputs) or outputs > max(8000, 4 * inputs)


def _is_wide(shape: tuple[int, int]) -> bool:
    """Whether an input is worth a sketch.

    That of `lora_B` is not: it takes few bytes, and its matmul is as quick as a read of `Y`.
    """
    outputs, inputs = shape
    return inputs > 64 or 4 * inputs >= outputs
