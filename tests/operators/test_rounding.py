"""Packing a tensor into 8 or 4 bits, or a mask into one, and unpacking it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rmm_fx.operators.rounding import Packing
from rmm_fx.sketches.randomness import first_words
from tests.support.statistics import assert_unbiased

every_width = pytest.mark.parametrize("bits", [8, 4])
shapes = st.lists(st.integers(1, 70), min_size=2, max_size=3)


def stored(x, bits, seed=0):
    packing = Packing.of(x, bits)
    words = first_words(torch.tensor(seed), sum(packing.matrix_shape(x))) if bits == 4 else None
    return packing, packing.pack(x, words, seed % 5)


def round_trip(x, bits, seed=0):
    packing, parts = stored(x, bits, seed)
    return packing.unpack(parts, x)


def error(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


@settings(max_examples=60)
@given(
    shape=shapes,
    bits=st.sampled_from([8, 4, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    transposed=st.booleans(),
)
def test_any_tensor_comes_back_in_its_layout_from_the_planned_bytes(shape, bits, dtype, transposed):
    torch.manual_seed(0)
    x = torch.randn(shape).transpose(0, int(transposed)).to(dtype)
    x = x > 0 if bits == 1 else x
    packing, parts = stored(x, bits)
    found = packing.unpack(parts, x)
    assert sum(part.nbytes for part in parts) == packing.stored_bytes(x)
    assert (found.shape, found.dtype) == (x.shape, x.dtype)
    assert found.stride() == x.stride() or 1 in shape
    assert found.equal(x) if bits == 1 else error(found, x) < {8: 0.02, 4: 0.35}[bits]


def test_rounding_to_4_bits_is_unbiased():
    x, seeds = torch.randn(40, 50) + 3 * torch.randn(50), iter(range(10**6))
    assert_unbiased(lambda: round_trip(x, 4, next(seeds)), x, draws=200)


@every_width
def test_outlier_channels_and_rows_do_not_swamp_the_others(bits):
    x = torch.randn(256, 128)
    plain = error(round_trip(x, bits), x)
    x[:, 5] += 1000
    x[:, 40] *= 50
    x[[0, 1, 128]] *= 1000
    others = [column for column in range(128) if column not in (5, 40)]
    assert error(round_trip(x, bits)[2:128, others], x[2:128, others]) < 1.5 * plain


@every_width
def test_rows_of_zeros_and_of_any_size_keep_their_own_precision(bits):
    x = torch.randn(64, 64) + 5
    x[3], x[4], x[5] = 0, x[4] * 1e-25, x[5] * 1e25
    found = round_trip(x, bits)
    assert not found[3].any()
    assert max(error(found[row], x[row]) for row in (4, 5)) < {8: 0.01, 4: 0.2}[bits]
    assert not round_trip(torch.zeros(64, 64), bits).any()


@every_width
def test_rows_that_are_all_alike_come_back(bits):
    x = torch.randn(64).repeat(64, 1)
    assert error(round_trip(x, bits), x) < 1e-4


@every_width
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("row", [0, 1])
def test_what_is_not_finite_stays_so(bits, value, row):
    x = torch.randn(64, 70)
    x[row, 69] = value
    assert not round_trip(x, bits)[row, 69].isfinite()
