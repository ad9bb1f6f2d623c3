"""How a k x d sketch is held between forward and backward."""

from __future__ import annotations

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches.randomness import WORD, first_words
from rmm_fx.sketches.sums import widen

# From zero to a row's largest entry.
_STEPS = 126


def in_type_of(sketch: Tensor, x: Tensor) -> dict[str, Tensor]:
    if x.dtype != torch.float16:
        return {"sketch": sketch.to(x.dtype)}
    # A sum of rows can pass fp16's largest number where no single row does.
    scale = (sketch.abs().amax(1, keepdim=True) / 2**15).clamp(min=1)
    return {"sketch": (sketch / scale).half(), "scale": scale}


def in_eight_bits(sketch: Tensor, key: Tensor, min_rows: int, x: Tensor) -> dict[str, Tensor]:
    """With a scale for each row, and rounded at random so that it stays unbiased."""
    k, width = sketch.shape
    fractions = first_words(~key, width + k).float() / WORD
    # Sums of a row's and a column's offset are uniform and pairwise independent, which is enough.
    offsets = fractions[width:, None] + fractions[:width]
    scale = (sketch.abs().amax(1, keepdim=True) / _STEPS).clamp(min=torch.finfo(sketch.dtype).tiny)
    kept = {"sketch": (sketch / scale + offsets.frac()).floor().to(torch.int8), "scale": scale}
    if not (isinstance(x.shape[0], int) and x.shape[0] > min_rows):
        # The row count varies, and a batch of up to `min_rows` rows must be exact.
        count = _torch.clamp_size(min_rows, 0, k)
        kept["first_rows"] = sketch[torch.arange(count, device=key.device)]
    return kept


def most_noise(width: int) -> float:
    """The most variance that `in_eight_bits` gives a row of this width, over its square."""
    return width / (2 * _STEPS) ** 2


def restore(kept: dict[str, Tensor]) -> Tensor:
    sketch = kept["sketch"] * kept["scale"] if "scale" in kept else widen(kept["sketch"])
    if "first_rows" not in kept:
        return sketch
    rows, count = torch.arange(sketch.shape[0], device=sketch.device), kept["first_rows"].shape[0]
    return torch.where(rows[:, None] < count, kept["first_rows"][rows.clamp(max=count - 1)], sketch)
