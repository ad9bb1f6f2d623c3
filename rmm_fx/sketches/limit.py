"""The fewest rows whose sampling stays within a noise limit.

Row i of a layer adds a term of size `w_i = |x_i| |y_i|` to its gradient. Drawn on its own with
probability `p_i = min(1, s_i / t)`, it gives the estimate the variance

    V(t) = sum_i w_i^2 (1 / p_i - 1) = t A(t) - C(t)

where `A` sums `w_i^2 / s_i`, and `C` sums `w_i^2`, over the rows with `s_i < t`. The score `s` is
`w` itself for one layer, and a blend for layers that share the draw. `V` is the largest of the
lines `t A_j - C_j` for the j lowest scores, so the `t` that reaches a limit has a closed form.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rmm_fx.sketches.randomness import WORD, random_words

# No row's weight is larger, so that one unlikely draw cannot swamp a step.
_MOST_WEIGHT = 1024


def row_weights(x_sizes: Tensor, y_sizes: Tensor, max_noise: float, min_rows: int) -> Tensor:
    """1 / probability for each row: inf for one that adds nothing, NaN if a size is not finite.

    `x_sizes` has two rows: the sizes of what is sampled, and of `X` before it was centred.
    `y_sizes` has a row for each layer.
    """
    squares = (_near_one(x_sizes.flatten()).view(2, 1, -1) * _near_one(y_sizes)).square()
    totals = squares.sum(2, keepdim=True)
    units = totals[0].clamp(min=torch.finfo(totals.dtype).tiny)
    # The minibatch's variance is about the second total. While a young model's rows lie near their
    # mean, that one flatters it.
    allowed = max_noise * totals.amin(0) / units
    shares = squares[0] / units
    scores = shares.amax(0).sqrt()

    ascending, order = scores.sort()
    shares = shares[:, order]
    slopes = (shares / ascending).nan_to_num(0).cumsum(1)
    limits = ((allowed + shares.cumsum(1)) / slopes).where(slopes > 0, torch.inf)
    # In the same way, the largest t at which `min_rows` rows can be expected.
    sums = ascending.cumsum(0)[-min_rows:]
    enough = sums / torch.arange(1, len(sums) + 1, device=sums.device)
    threshold = torch.minimum(limits.min(), enough.min())
    weights = (threshold / scores).clamp(1, _MOST_WEIGHT).where(scores > 0, torch.inf)
    return weights + 0 * totals.sum()


def _near_one(sizes: Tensor) -> Tensor:
    sizes = sizes.double()
    return sizes / sizes.amax(-1, keepdim=True).clamp(min=torch.finfo(sizes.dtype).tiny)


def draw(weights: Tensor, key: Tensor) -> Tensor:
    """Whether each row is drawn."""
    words = random_words(key, torch.arange(len(weights), device=weights.device))
    return (words.double() + 0.5) * weights < WORD
