"""A test for bias that knows its own power, shared by the architecture sweep and the test suite.

Noisy draws agree with anything, so passing means two things here: the mean of the draws is the
exact value, and the same draws would have been rejected had they been slightly scaled, or zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import islice

import torch
from torch import Tensor

# An unbiased estimator stays under this many standard errors.
LIMIT = 5.0
MOST_DRAWS = 4000
# Draws are judged at least this often, which also bounds how many are held at once.
_ROUND = 32

Gradients = Mapping[str, Tensor]


class Evidence:
    """Running sums over the draws of one gradient, each against its exact value.

    Eager and compiled code round differently, and by more the narrower the type. That is allowed
    for in proportion to `size`, by default the norm of the exact value.
    """

    def __init__(self, dtype: torch.dtype, size: float | None = None) -> None:
        # The error in scale that must not go unseen. Rounding alone may take 2% in bf16.
        self.wrong_scale = 0.05 if dtype == torch.bfloat16 else 0.03
        eps = torch.finfo(dtype).eps
        self._rounding = max(2e-5, eps)
        # Along one direction, the entries' rounding errors mostly cancel.
        self._rounding_along = max(2e-5, eps / 2)
        self._size = size
        self._error_sum = torch.zeros((), dtype=torch.float64)
        self._error_squares = 0.0
        # For each draw: its length along the exact value, and the length of the exact value.
        self._along = self._exact_norms = torch.zeros(0, dtype=torch.float64)

    def add(self, samples: Tensor, exact: Tensor) -> Evidence:
        """`samples` are stacked draws. `exact` is one value for all of them, or one for each."""
        found = samples.detach().double().reshape(len(samples), -1).cpu()
        wanted = exact.detach().double().reshape(-1, found.shape[1]).cpu()
        norms = wanted.norm(dim=1)
        along = torch.linalg.vecdot(found, wanted) / norms.clamp(min=1e-300)
        self._along = torch.cat([self._along, along])
        self._exact_norms = torch.cat([self._exact_norms, norms.expand(len(found))])
        errors = found - wanted
        self._error_sum = self._error_sum + errors.sum(0)
        self._error_squares += float(errors.norm()) ** 2
        return self

    @property
    def draws(self) -> int:
        return len(self._along)

    @property
    def score(self) -> float:
        """How far the mean is from the exact value, in standard errors.

        It is the larger of two distances: along the exact value, which shows a wrong scale, and
        overall.
        """
        if not math.isfinite(self._distance):
            return math.inf
        standard_error = self._spread / max(self.draws - 1, 1) ** 0.5
        overall = self._distance / (standard_error + self._allowance(self._rounding))
        return max(overall, self._score_along(1))

    @property
    def varies(self) -> bool:
        """Whether the draws differ from each other by more than rounding."""
        return self._spread > LIMIT * self._allowance(self._rounding)

    @property
    def unseen_scales(self) -> list[float]:
        """The wrong factors that these draws could be multiplied by, and still pass."""
        if not self._exact_norms.any():
            return []  # No factor is wrong for zero.
        factors = (0, 1 - self.wrong_scale, 1 + self.wrong_scale)
        return [factor for factor in factors if self._score_along(factor) < LIMIT]

    @property
    def settled(self) -> bool:
        return self.score >= LIMIT or not self.unseen_scales

    @property
    def fault(self) -> str | None:
        """Why these draws do not show an unbiased estimator, if they do not."""
        if self.score >= LIMIT:
            return f"biased: the mean is {self.score:.1f} standard errors from the exact value"
        if self.unseen_scales:
            return (
                f"too noisy to judge: these {self.draws} draws would also pass if multiplied by "
                f"{self.unseen_scales}; draw more, or use data with more signal"
            )
        return None

    @property
    def _distance(self) -> float:
        return float(self._error_sum.norm()) / self.draws

    @property
    def _spread(self) -> float:
        return max(self._error_squares / self.draws - self._distance**2, 0) ** 0.5

    def _score_along(self, factor: float) -> float:
        errors = factor * self._along - self._exact_norms
        standard_error = float(errors.std()) / self.draws**0.5 if self.draws > 1 else 0
        return abs(float(errors.mean())) / (standard_error + self._allowance(self._rounding_along))

    def _allowance(self, share: float) -> float:
        size = float(self._exact_norms.mean()) if self._size is None else self._size
        return share * size + 1e-30


def bias_score(samples: Tensor, exact: Tensor, size: float | None = None) -> float:
    """The score of these draws alone, which says nothing of their power."""
    return Evidence(exact.dtype, size).add(samples, exact).score


def gather_evidence(
    pairs: Iterable[tuple[Gradients, Gradients]],
    least: int,
    sizes: Mapping[str, float] | None = None,
) -> dict[str, Evidence]:
    """Take at least `least` pairs of drawn and exact gradients, and more until each is settled.

    The exact gradient's type says how much rounding to allow for.
    """
    evidence: dict[str, Evidence] = {}
    remaining, taken = islice(pairs, max(least, MOST_DRAWS)), 0
    open_names: list[str] = []
    while batch := list(islice(remaining, min(least - taken, _ROUND) if taken < least else _ROUND)):
        if not evidence:
            for name, exact in batch[0][1].items():
                evidence[name] = Evidence(exact.dtype, (sizes or {}).get(name))
            open_names = list(evidence)
        for name in open_names:
            found, wanted = ([pair[side][name] for pair in batch] for side in (0, 1))
            same = all(exact is wanted[0] for exact in wanted)
            evidence[name].add(torch.stack(found), wanted[0] if same else torch.stack(wanted))
        taken += len(batch)
        if taken >= least:
            open_names = [name for name in open_names if not evidence[name].settled]
            if not open_names or any(evidence[name].score >= LIMIT for name in evidence):
                break
    assert evidence, "there are no draws to judge"
    return evidence
