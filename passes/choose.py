"""From what the policy asks of a layer to how it gets its weight gradient.

The backend, `apply` and the diagnostics all decide here.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from rmm_fx.names import Owner
from rmm_fx.report import Reason
from rmm_fx.sketches import storage
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import Estimator, Fixed, WithinNoise
from rmm_fx.sketches.limited import Limited
from rmm_fx.sketches.projected import Projected
from rmm_fx.sketches.sampled import Sampled
from rmm_fx.sketches.table import AUTO, COUNTSKETCH, EXACT, IMPORTANCE

# Above this size, an embedding is taken to be of words and not of positions.
LARGE_VOCABULARY = 8000
_STILL_FREED = (Reason.RATIO_ONE, Reason.NARROW, Reason.NO_GAIN, Reason.EXPERTS, Reason.CUDA_GRAPHS)
# An input in 8 bits has a scale for each run of about this many entries.
_RUN_LENGTHS = range(128, 15, -1)
# Rounding may take this share of a noise limit.
_ROUNDING_SHARE = 0.25


@dataclass(frozen=True)
class Exact:
    reason: Reason

    @property
    def frees_input(self) -> bool:
        """Whether the input is still dropped where backward can cheaply recompute it."""
        return self.reason in _STILL_FREED


Gradient = Exact | Estimator


@dataclass(frozen=True)
class Facts:
    """What a pass knows of one call of a linear layer."""

    # (outputs, inputs)
    shape: tuple[int, int]
    head: bool = False
    complex: bool = False
    grouped: bool = False
    batched: bool = False
    cuda_graphs: bool = False
    replicated: bool = False
    data_dependent: bool = False
    # The most rows that any batch can have, where that is known.
    rows: int | None = None


@dataclass(frozen=True)
class Choice:
    """A layer's gradient, for each thing that may become of its input."""

    # Where backward has the input, or recomputes it.
    with_input: Gradient
    # Where a sketch is saved in the input's place; None if that may not be.
    without_input: Estimator | None = None
    # Whether the policy names the sketch. If not, a pass may find that it does not pay.
    named: bool = False
    # Whether the policy gives a noise limit, and not a ratio.
    limited: bool = False


def choose(owner: Owner, facts: Facts) -> Choice:
    settings = owner.settings
    if reason := _reason_to_be_exact(owner, facts):
        return Choice(Exact(reason), limited=settings.ratio is None and reason in _STILL_FREED)
    basis = Basis(settings.center, settings.rank)
    if settings.ratio is None:
        limit = WithinNoise(float(settings.max_noise or 0), settings.min_rows)
        named = settings.sketch == IMPORTANCE
        stored = None if named else _rounded(limit, basis, facts.shape)
        return Choice(Limited(limit, basis), stored, named, limited=True)
    rows = Fixed(settings.ratio, settings.min_rows)
    if facts.grouped:
        # Centring needs each expert's column sums, which would cost another grouped matmul.
        return Choice(Sampled(rows, Basis(center=False)), named=True)
    if settings.sketch == IMPORTANCE:
        return Choice(Sampled(rows, basis), named=True)
    if settings.sketch == AUTO:
        compact = Projected(COUNTSKETCH, rows, basis, bits=8)
        return Choice(Sampled(rows, basis), compact if _is_wide(facts.shape) else None)
    projected = Projected(settings.sketch, rows, basis)
    return Choice(projected, projected, named=True)


def _rounded(limit: WithinNoise, basis: Basis, shape: tuple[int, int]) -> Limited | None:
    """The estimator that stores its input in 8 bits, if the limit has room for that."""
    fitting = (
        length
        for length in _RUN_LENGTHS
        if shape[1] % length == 0
        and storage.most_noise(length) <= _ROUNDING_SHARE * limit.max_noise
    )
    length = next(fitting, None) if _is_wide(shape) else None
    return None if length is None else Limited(limit, basis, run_length=length)


def _reason_to_be_exact(owner: Owner, facts: Facts) -> Reason | None:
    settings = owner.settings
    reasons = {
        Reason.POLICY: settings.sketch == EXACT,
        # Each row of a head's gradient comes from the few tokens that are that word.
        Reason.HEAD: facts.head and not owner.by_rule,
        Reason.COMPLEX: facts.complex,
        Reason.DATA_DEPENDENT: facts.data_dependent,
        Reason.REPLICATED: facts.replicated,
        Reason.FEW_ROWS: facts.rows is not None and facts.rows <= settings.min_rows,
        Reason.GROUPED: facts.grouped and settings.sketch not in (AUTO, IMPORTANCE),
        Reason.EXPERTS: settings.ratio is None and (facts.grouped or facts.batched),
        Reason.CUDA_GRAPHS: settings.ratio is None and facts.cuda_graphs,
        Reason.RATIO_ONE: settings.ratio == 1,
        Reason.NARROW: settings.sketch == AUTO and not (owner.by_rule or _is_wide(facts.shape)),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_head(shape: tuple[int, int], vocabularies: Collection[int]) -> bool:
    """Whether a model's last layer scores a vocabulary, given the sizes of its embeddings."""
    outputs, inputs = shape
    return (outputs in vocabularies and outputs > inputs) or outputs > max(
        LARGE_VOCABULARY, 4 * inputs
    )


def _is_wide(shape: tuple[int, int]) -> bool:
    """Whether an input is worth a sketch.

    That of `lora_B` is not: it takes few bytes, and its matmul is as quick as a read of `Y`.
    """
    outputs, inputs = shape
    return inputs > 64 or 4 * inputs >= outputs
