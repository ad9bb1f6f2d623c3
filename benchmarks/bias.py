"""A test statistic for bias, shared by the architecture sweep and the test suite."""

from __future__ import annotations

import torch
from torch import Tensor

# An unbiased estimator stays under this. Each half of the score is in standard errors.
LIMIT = 5.0


def bias_score(samples: Tensor, exact: Tensor, size: float | None = None) -> float:
    """How far the mean of `samples` is from `exact`, in standard errors.

    It is the larger of two distances: along `exact`, which shows a wrong scale, and overall.
    Rounding is allowed for in proportion to `size`, by default the norm of `exact`.
    """
    count, samples, exact = len(samples), samples.detach(), exact.detach()
    size = float(exact.double().norm()) if size is None else size
    # Eager and compiled code round differently, and by more the narrower the type.
    rounding = (
        size * (2e-5 if exact.element_size() >= 4 else 2 * torch.finfo(exact.dtype).eps) + 1e-30
    )
    errors = (samples.double() - exact.double()).reshape(count, -1)
    along = errors @ torch.nn.functional.normalize(exact.double().flatten(), dim=0, eps=1e-300)
    overall = errors.mean(0).norm() / ((errors.var(0).sum() / count).sqrt() + rounding)
    scale = along.mean().abs() / (along.std() / count**0.5 + rounding)
    return float(torch.maximum(overall, scale).nan_to_num(float("inf"), float("inf")))
