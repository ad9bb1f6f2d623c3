"""Choices that the joint pass and the pass for traced modules make alike. A shape is (out, in)."""

from __future__ import annotations

from collections.abc import Collection

from rmm_fx.names import Owner
from rmm_fx.report import Reason
from rmm_fx.sketches.table import EXACT


def reason_to_stay_exact(owner: Owner, head: bool) -> Reason | None:
    if owner.settings.sketch == EXACT:
        return Reason.POLICY
    # Each row of a head's gradient comes from the few tokens that are that word.
    return Reason.HEAD if head and not owner.by_rule else None


def is_head(shape: tuple[int, int], vocabularies: Collection[int]) -> bool:
    """Whether a model's last layer scores a vocabulary. The embedding may be in another graph."""
    outputs, inputs = shape
    return (outputs in vocabularies and outputs > inputs) or outputs > max(8000, 4 * inputs)


def is_wide(shape: tuple[int, int]) -> bool:
    """Whether an input is worth a stored sketch's extra noise. That of `lora_B` is not."""
    outputs, inputs = shape
    return inputs > 64 or 4 * inputs >= outputs
