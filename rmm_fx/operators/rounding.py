"""Activations in 8 or 4 bits, and masks in one, as plain tensor code for Inductor to fuse.

A float tensor is taken as a matrix. Each column is divided by its spread, so that a few large
channels do not set everyone's step. Each group of a row's entries then has one scale:

    v = (x - centre) / spread,  or x / spread if that gives the group a smaller range
    code = floor(L v / scale + L + u),  where scale = max |v| and L = (2^bits - 1) / 2
    v is restored as (code - L + 1/2 - u) scale / L

In 8 bits `u` is a half. In 4 it is uniform in [0, 1): the error of rounding to the nearest code is
alike from batch to batch, and would not average out. Taking `u` off again halves the variance.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rmm_fx import _torch
from rmm_fx.sketches.randomness import WORD

_GROUPS = {4: 32, 8: 64}
# The centre and the spread come from this many rows, and from these ranks among them.
SAMPLE_ROWS = 32
_RANKS = 3, 16, 28
# This share of the mean spread is added to each. A column may be quiet in the sample alone.
_FLOOR = 0.25
# The largest code over this is still a number.
_LEAST_SCALE = 2.0**-120


@dataclass(frozen=True)
class Packing:
    """How one tensor is stored. In memory its dimensions have this `order`."""

    bits: int
    order: tuple[int, ...]

    @classmethod
    def of(cls, like: Tensor, bits: int) -> Packing:
        strides = [_torch.hint(stride) for stride in like.stride()]
        return cls(bits, tuple(sorted(range(like.dim()), key=lambda dim: -strides[dim])))

    def matrix_shape(self, like: Tensor) -> tuple[int, int]:
        *rows, width = (like.shape[dim] for dim in self.order)
        return math.prod(rows), width

    def stored_bytes(self, like: Tensor) -> int:
        rows, width = self.matrix_shape(like)
        group = self._group(width)
        groups = _torch.hint(rows) * _torch.hint(_group_count(width, group))
        if self.bits == 1:
            return groups
        tables = 3 * width + (rows + width) * int(self.bits == 4)
        return groups * (group * self.bits // 8 + 2) + 4 * _torch.hint(tables)

    def _group(self, width: int) -> int:
        """An even size that leaves little to fill. A mask's group is a byte."""
        if self.bits == 1:
            return 8
        most = _GROUPS[self.bits]
        return (
            2 * math.ceil(width / math.ceil(width / most) / 2) if isinstance(width, int) else most
        )

    def pack(self, x: Tensor, words: Tensor | None, stream: int) -> list[Tensor]:
        """In 4 bits, `words` has a random word for each row and each column."""
        matrix = _torch.written_once(x.permute(self.order).reshape(self.matrix_shape(x)))
        if self.bits == 1:
            return [self._joined([part.float() for part in self._parts(matrix)])]
        columns, offsets = rounding_tables(matrix, words, stream)
        centres, inverses = self._parts(columns[:1]), self._parts(columns[1:2])
        values = [part.float() for part in self._parts(matrix)]
        plain = list(map(torch.mul, values, inverses))
        centred = list(map(torch.mul, map(torch.sub, values, centres), inverses))
        most, least = _largest(plain), _largest(centred)
        # A negative scale marks a group that is centred, so that one must not be zero. A NaN or an
        # inf stays in the scale.
        least = torch.maximum(least, most * 2**-16)
        scale = _at_least_in_bf16(torch.where(least < most, -least, most))
        factor, codes = self._levels / scale.abs().clamp(min=_LEAST_SCALE), []
        for at, choices in enumerate(zip(centred, plain, strict=True)):
            dither: Tensor | float = 0.5
            if words is not None:
                width = matrix.shape[1]
                dither = _dither(
                    self._parts(offsets[None, :width])[at], offsets[width:, None, None]
                )
            code = torch.where(scale < 0, *choices) * factor + self._levels + dither
            codes.append(code.floor().clamp(0, 2 * self._levels))
        return [self._joined(codes), scale.bfloat16(), columns, *[offsets] * (words is not None)]

    def unpack(self, stored: Sequence[Tensor], like: Tensor) -> Tensor:
        """Only the shape and the type of `like` are read.

        It works on whole rows: with the entries in groups, a CPU's kernel would not vectorise.
        """
        matrix, width = _split(stored[0].flatten(1), self.bits), self.matrix_shape(like)[1]
        group, parts = self._group(width), 8 // self.bits
        if self.bits > 1:
            scale, columns, *offsets = stored[1:]
            scale = scale.float()[:, None].expand(-1, parts, -1, group // parts).flatten(1)
            centre, _, spread = _filled(columns, group)
            matrix = matrix.float() - self._levels
            for part in offsets:
                matrix = (
                    matrix + 0.5 - _dither(_filled(part[None, :width], group), part[width:, None])
                )
            matrix = matrix * (scale.abs() * (1 / self._levels)) * spread
            matrix = matrix + torch.where(scale < 0, centre, 0)
        matrix = _first_columns(matrix, width).to(like.dtype)
        back = [self.order.index(dim) for dim in range(like.dim())]
        return matrix.reshape([like.shape[dim] for dim in self.order]).permute(back)

    @property
    def _levels(self) -> float:
        return (2**self.bits - 1) / 2

    def _parts(self, matrix: Tensor) -> Sequence[Tensor]:
        """The slices of the columns that share bytes, each as rows x groups x its share of a group.

        They all have the shape of the result, so one kernel finds the scales and writes the codes.
        """
        group, parts = self._group(matrix.shape[1]), 8 // self.bits
        return _filled(matrix, group).unflatten(1, (parts, -1, group // parts)).unbind(1)

    def _joined(self, codes: Sequence[Tensor]) -> Tensor:
        shifted = (part * 2 ** (self.bits * at) for at, part in enumerate(codes[1:], 1))
        return sum(shifted, codes[0]).to(torch.uint8)


@torch.library.custom_op("rmm_fx::rounding_tables", mutates_args=())
def rounding_tables(x: Tensor, words: Tensor | None, stream: int) -> tuple[Tensor, Tensor]:
    """Each column's centre, 1 / spread and spread; and this tensor's offsets, from shared words.

    As one operator, it leaves every layer with the same kernels to compile, and with no input in
    common for which Inductor would fuse those of different layers.
    """
    # An odd step does not keep to one position of every sequence. The first row is often unusual.
    step = max(len(x) // SAMPLE_ROWS - 1, 0) | 1
    sample = x[int(len(x) > 1) :: step][:SAMPLE_ROWS].sort(0).values
    if not len(sample):
        sample = x.new_zeros(1, x.shape[1])
    low, centre, high = (sample[rank * len(sample) // SAMPLE_ROWS] for rank in _RANKS)
    spread = high.float() - low
    spread = (spread / spread.mean()).float().nan_to_num_(1).add_(_FLOOR)
    columns = torch.stack([centre.float(), spread.reciprocal(), spread])
    if words is None:
        return columns, columns.new_empty(0)
    return columns, (words * (2 * stream + 1) & WORD - 1) / float(WORD)


@rounding_tables.register_fake
def _(x: Tensor, words: Tensor | None, stream: int) -> tuple[Tensor, Tensor]:
    columns = x.new_empty(3, x.shape[1], dtype=torch.float32)
    return columns, columns.new_empty(0 if words is None else words.shape[0])


def _largest(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.maximum, map(torch.abs, parts)).amax(2, keepdim=True)


def _dither(of_columns: Tensor, of_rows: Tensor) -> Tensor:
    """`u`. Sums of a column's and a row's offset are uniform and pairwise independent."""
    total = of_columns + of_rows
    return total - total.floor()


def _group_count(width: int, group: int) -> int:
    """Where the width varies there is one to spare, as Dynamo would compile again for just one."""
    return (width + group - 1) // group + int(not isinstance(width, int))


def _filled(matrix: Tensor, group: int) -> Tensor:
    """With its last column repeated to fill the last group."""
    width = matrix.shape[1]
    if _torch.known((full := group * _group_count(width, group)) == width):
        return matrix
    return matrix[:, torch.arange(full, device=matrix.device).clamp(max=width - 1)]


def _first_columns(matrix: Tensor, width: int) -> Tensor:
    """A slice would have Dynamo compile again where a varying width needs no filling."""
    if _torch.known(matrix.shape[1] == width):
        return matrix
    return matrix[:, torch.arange(width, device=matrix.device)]


def _at_least_in_bf16(scale: Tensor) -> Tensor:
    """Rounded away from zero by hand, since Inductor leaves out a cast within a kernel."""
    return ((scale * (1 + 2**-7)).view(torch.int32) & -(2**16)).view(torch.float32)


def _split(joined: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return joined
    shifts = torch.arange(0, 8, bits, device=joined.device, dtype=torch.int32)[:, None]
    return ((joined[:, None].int() >> shifts) & (2**bits - 1)).flatten(1)
