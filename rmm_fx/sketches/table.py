"""The sketches by name."""

from __future__ import annotations

import torch
from torch import Tensor

from rmm_fx.sketches import projections
from rmm_fx.sketches.projections import BlockDiagonal, CountSketch, Projection
from rmm_fx.sketches.sums import widen

AUTO = "auto"
EXACT = "exact"
IMPORTANCE = "importance"
COUNTSKETCH = "countsketch"

PROJECTIONS: dict[str, Projection] = {
    COUNTSKETCH: CountSketch(),
    "gaussian": BlockDiagonal(projections.gaussian),
    "rademacher": BlockDiagonal(projections.rademacher),
    "dct": BlockDiagonal(projections.dct),
    "dft": BlockDiagonal(projections.dft),
}


def sketch_names() -> list[str]:
    return [AUTO, EXACT, IMPORTANCE, *PROJECTIONS]


def register_sketch(name: str, sketch: Projection) -> None:
    """Make `sketch` available to every policy under `name`."""
    if not isinstance(name, str) or not name.isidentifier() or name != name.lower():
        raise ValueError(f"a sketch's name must be a lower-case identifier, not {name!r}")
    if name in sketch_names():
        raise ValueError(f"there is already a sketch named {name!r}")
    if isinstance(sketch, type) or not isinstance(sketch, Projection):
        raise ValueError(f"{sketch!r} is not an object with a method project(x, k, key)")
    PROJECTIONS[name] = sketch


@torch.library.custom_op("rmm_fx::project", mutates_args=())
def project(x: Tensor, k: int, key: Tensor, name: str) -> Tensor:
    """`S^T x` as one operator. It sees real sizes, so a sketch's code need not be traceable."""
    if k >= x.shape[0]:
        return widen(x).clone(memory_format=torch.contiguous_format)
    with torch.autocast(x.device.type, enabled=False):
        sketch = PROJECTIONS[name].project(x, k, key)
    if sketch.shape != (k, x.shape[1]):
        raise ValueError(
            f"the sketch {name!r} returned shape {tuple(sketch.shape)}, not {(k, x.shape[1])}"
        )
    return sketch.to(widen(x[:0]).dtype).contiguous()


@project.register_fake
def _(x: Tensor, k: int, key: Tensor, name: str) -> Tensor:
    return widen(x.new_empty(k, x.shape[1]))
