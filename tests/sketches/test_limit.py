"""The noise limit on plain tensors: the rows that it picks, and the estimate from them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rmm_fx.sketches import limit, live_rows, storage
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import WithinNoise
from rmm_fx.sketches.limited import Limited
from rmm_fx.sketches.live_rows import Payoff
from rmm_fx.sketches.sizes import peaks
from tests.support.models import DEVICE, randn
from tests.support.statistics import assert_unbiased, close, varies


def uneven(rows, width, dtype=torch.float32):
    return (randn(rows, width) * randn(rows, 1).exp()).to(dtype)


def estimates(estimator, x, ys, seed=0):
    seed = torch.tensor(seed, device=DEVICE)
    summary = estimator.summarise(x, seed, 0)
    return estimator.factorise(summary, ys, x.__getitem__, seed, 0).gradients


def limited(max_noise=0.05, min_rows=1, basis=None, **more):
    return Limited(WithinNoise(max_noise, min_rows), basis or Basis(), **more)


@given(
    rows=st.integers(2, 300),
    layers=st.integers(1, 3),
    spread=st.floats(0, 4),
    max_noise=st.floats(0.001, 2),
    seed=st.integers(0, 99),
)
def test_the_noisiest_layer_is_at_the_limit(rows, layers, spread, max_noise, seed):
    torch.manual_seed(seed)
    x, y = (spread * torch.randn(rows)).exp(), (spread * torch.randn(layers, rows)).exp()
    weights = limit.row_weights(torch.stack([x, x]), y, max_noise, min_rows=1)
    squares = (x.double() * y).square()
    noise = (squares * (weights - 1)).sum(1) / squares.sum(1)
    assert noise.max() <= max_noise * (1 + 1e-5)
    # Short of it, only one row is left or some row is as unlikely as a row may be.
    assert noise.max() > 0.999 * max_noise or weights.max() == 1024 or (1 / weights).sum() < 1.001


def test_a_limit_of_zero_drops_only_rows_that_add_nothing():
    x, y = torch.rand(50) + 0.1, torch.rand(2, 50) + 0.1
    y[:, :10], y[0, 10:20] = 0, 0
    weights = limit.row_weights(torch.stack([x, x]), y, 0, min_rows=1)
    assert weights.float().tolist() == [torch.inf] * 10 + [1] * 40


def test_at_least_min_rows_are_expected():
    sizes = torch.randn(3, 500).exp()
    weights = limit.row_weights(sizes[:2], sizes[2:], 100, min_rows=64)
    assert float((1 / weights).sum()) == pytest.approx(64, rel=1e-3)


ESTIMATORS = {
    "centred": limited(),
    "bare": limited(basis=Basis(center=False)),
    "with directions": limited(basis=Basis(rank=3)),
    "from 8 bits": limited(run_length=16),
    "only rounded": limited(payoff=None, run_length=16),
}


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unbiased_and_within_the_limit(name, dtype, monkeypatch):
    monkeypatch.setattr(live_rows, "CHUNK_ROWS", 100)
    x, ys = uneven(400, 32, dtype) + 1, [uneven(400, width, dtype) for width in (8, 12)]
    ys[0][::3] = 0
    draws = [estimates(ESTIMATORS[name], x, ys, seed) for seed in range(100)]
    for index, y in enumerate(ys):
        exact, samples = y.double().T @ x.double(), [draw[index] for draw in draws]
        assert not torch.equal(samples[0], samples[1])
        assert_unbiased(samples, exact.to(dtype))
        minibatch = (x.double().square().sum(1) * y.double().square().sum(1)).sum()
        errors = (torch.stack(samples).double() - exact).square().sum((1, 2))
        assert errors.mean() - 3 * errors.std() / 10 <= 0.05 * minibatch


def test_rows_near_their_mean_do_not_flatter_the_limit():
    x, y = uneven(400, 32), uneven(400, 8)
    near, far = (
        torch.stack([estimates(limited(), x + shift, [y], seed)[0] for seed in range(60)]).var(0)
        for shift in (0, 100)
    )
    assert far.sum() < 2 * near.sum()


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1e18), (1, 1e-23), (1e20, 1e-23)])
def test_the_whole_range_of_fp32(x_scale, y_scale):
    x, y = uneven(300, 16), uneven(300, 8)
    y[100:] = 0
    (found,) = estimates(limited(0), x * x_scale, [y * y_scale])
    assert close((found.double() / x_scale / y_scale).float(), y.T @ x)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_inf_or_nan_reaches_the_gradient(name, side, value):
    both = uneven(300, 16), uneven(300, 8)
    both[1 - side][77] = 0
    both[side][77, 3] = value
    assert not estimates(ESTIMATORS[name], both[0], [both[1]])[0].isfinite().all()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("side", [0, 1])
def test_all_zeros(name, side):
    both = uneven(300, 16), uneven(300, 8)
    both[side].zero_()
    assert not estimates(ESTIMATORS[name], both[0], [both[1]])[0].any()


def test_fp16_does_not_overflow_where_the_exact_gradient_does_not():
    x, y = uneven(300, 16) / 1000, uneven(300, 8).clamp(-5, 5) * 10000
    x[:, 0] *= 10
    assert (y.T @ x).abs().max() < 2**15
    assert all(estimates(limited(1), x.half(), [y.half()], s)[0].isfinite().all() for s in range(9))


@pytest.mark.parametrize(
    ("payoff", "sampled"), [(Payoff(), True), (Payoff(300, 1), False), (Payoff(0, 0.1), False)]
)
def test_where_gathering_would_not_pay_the_gradient_is_exact(payoff, sampled):
    x, y = uneven(300, 16), uneven(300, 8)
    samples = [estimates(limited(payoff=payoff), x, [y], seed)[0] for seed in range(4)]
    assert varies(samples) == sampled
    assert close(samples[0], y.T @ x) != sampled


def test_rounding_stays_within_its_stated_variance():
    x = torch.full((64, 128), 0.5 / 126, device=DEVICE)
    x[:, 0] = 1
    key = torch.tensor(3, device=DEVICE)
    error = storage.restore(storage.in_eight_bits(x, key, 1, x)) - x
    assert 0.9 < error.square().sum() / x.square().sum() / storage.most_noise(128) <= 1


@given(rows=st.integers(0, 70), share=st.floats(0, 1), scale=st.sampled_from([1, 1e-30]))
def test_the_input_gradient_is_exact_whichever_rows_are_zero(rows, share, scale):
    y, weight = randn(rows, 8) * scale, randn(8, 5)
    y[torch.rand(rows) < share] = 0
    found = live_rows.input_gradient(y, weight, peaks(y), *Payoff())
    torch.testing.assert_close(found / scale, y @ weight / scale)
