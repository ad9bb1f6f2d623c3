"""Matmuls over a number of rows that is known only as they run.

Each is one operator whose results have fixed shapes. So a compiled graph never sees the count, and
never compiles again for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches import limit, meters
from rmm_fx.sketches.basis import exact_rows
from rmm_fx.sketches.factors import cast_for_matmul
from rmm_fx.sketches.sums import column_sums, widen

# A CPU gathers this many rows at a time, and multiplies them while they are in its cache.
CHUNK_ROWS = 1024
# Buffers come in this many sizes, so that an allocator can use them again.
_SIZES = 16


class Payoff(NamedTuple):
    """When leaving rows out is quicker than the whole matmul."""

    # A batch with fewer rows is not looked at.
    least_rows: int = 0
    # With a larger share of the rows, gathering them takes more time than it saves.
    most_share: float = 1.0


@torch.library.custom_op("rmm_fx::weight_gradients", mutates_args=())
def weight_gradients(
    x: Tensor,
    x_sizes: Tensor,
    centre: Tensor | None,
    directions: Tensor | None,
    coordinates: Tensor | None,
    output_grads: list[Tensor],
    y_sizes: Tensor,
    seed: Tensor,
    stream: int,
    max_noise: float,
    min_rows: int,
    least_rows: int,
    most_share: float,
    labels: list[int],
) -> list[Tensor]:
    """`Y^T X` for each `Y`, from the rows that `limit` draws. `labels` are for `meters`.

    An empty tensor ends the list, because Inductor's C++ wrapper crashes on a list of one.
    """
    rows = None
    if len(x) > max(min_rows, least_rows) and not _torch.is_capturing(x):
        # Rounded first, so that a row's chance is exactly the inverse of the weight that it gets.
        weights = limit.row_weights(x_sizes, y_sizes, max_noise, min_rows).to(x.dtype)
        # This must not depend on the draw, or it would bias the result. NaN fails it too.
        pays = weights.reciprocal().mean(dtype=torch.float32) < most_share
        drawn = limit.draw(weights.double(), seed + stream)
        rows = drawn.nonzero()[:, 0] if pays else None
    meters.note(labels, 1 if rows is None else len(rows) / len(x))
    with torch.autocast(x.device.type, enabled=False):
        if rows is None:
            return [*(y.T @ x for y in output_grads), x.new_empty(0)]
        parts = {"centre": centre, "directions": directions, "coordinates": coordinates}
        basis = {name: part for name, part in parts.items() if part is not None}
        return [*_from_rows(x, basis, output_grads, rows, weights), x.new_empty(0)]


@weight_gradients.register_fake
def _(x: Tensor, *arguments: object) -> list[Tensor]:
    output_grads = arguments[4]
    assert isinstance(output_grads, list)
    return [*(x.new_empty(y.shape[1], x.shape[1]) for y in output_grads), x.new_empty(0)]


def _from_rows(
    x: Tensor, basis: dict[str, Tensor], ys: list[Tensor], rows: Tensor, weights: Tensor
) -> list[Tensor]:
    if basis:
        sums = [column_sums(y) for y in ys] if "centre" in basis else None
        lefts, right = cast_for_matmul(*exact_rows(basis, ys, sums), x.dtype)
        results = [left.T @ right for left in lefts]
    else:
        results = [x.new_zeros(y.shape[1], x.shape[1]) for y in ys]
    for chunk in _chunks(rows, x) if sums_in_chunks(x) else [rows]:
        right = _gathered(x, chunk)
        right = widen(right) if x.dtype == torch.float16 else right
        if "centre" in basis:
            right -= basis["centre"].to(right.dtype)
        if "directions" in basis:
            along = basis["coordinates"][chunk].to(right.dtype)
            right.addmm_(along, basis["directions"].to(right.dtype), alpha=-1)
        right *= weights[chunk, None]
        lefts, right = cast_for_matmul([_gathered(y, chunk) for y in ys], right, x.dtype)
        for result, left in zip(results, lefts, strict=True):
            result.addmm_(left.T, right)
    return results


@torch.library.custom_op("rmm_fx::input_gradient", mutates_args=())
def input_gradient(
    y: Tensor,
    weight: Tensor,
    peaks: Tensor,
    least_rows: int,
    most_share: float,
    after: Tensor | None = None,
) -> Tensor:
    """`y @ weight`, exactly, from the rows whose largest entry, in `peaks`, is not zero.

    `after` is not read. It only keeps a compiler from running this before that exists.
    """
    rows = peaks.nonzero()[:, 0] if len(y) > least_rows and not _torch.is_capturing(y) else None
    with torch.autocast(y.device.type, enabled=False):
        if rows is None or len(rows) >= most_share * len(y):
            return y @ weight
        result = y.new_empty(len(y), weight.shape[1])
        result.index_fill_(0, (peaks == 0).nonzero()[:, 0], 0)
        for chunk in _chunks(rows, y):
            result.index_copy_(0, chunk, _gathered(y, chunk) @ weight)
        return result


@input_gradient.register_fake
def _(y: Tensor, weight: Tensor, *_: object) -> Tensor:
    return y.new_empty(y.shape[0], weight.shape[1])


def sums_in_chunks(like: Tensor) -> bool:
    """Whether a weight gradient takes `CHUNK_ROWS` at a time. In 16 bits each would round it."""
    return like.is_cpu and like.element_size() > 2


def _chunks(rows: Tensor, like: Tensor) -> Iterator[Tensor]:
    if len(rows):
        yield from rows.tensor_split(-(-len(rows) // CHUNK_ROWS) if like.is_cpu else 1)


def _gathered(matrix: Tensor, rows: Tensor) -> Tensor:
    step = -(-len(matrix) // _SIZES)
    buffer = matrix.new_empty(-(-len(rows) // step) * step, matrix.shape[1])
    return torch.index_select(matrix, 0, rows, out=buffer[: len(rows)])
