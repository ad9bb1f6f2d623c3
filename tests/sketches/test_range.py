"""Entries so large or small that their squares leave fp32's range, while the gradient does not."""

import pytest
import torch
from torch import nn

from rmm_fx.sketches import sizes
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import Fixed
from rmm_fx.sketches.projected import Projected
from rmm_fx.sketches.sampled import Sampled
from tests.support.interfaces import rmm, through_apply
from tests.support.models import DEVICE

ROWS = Fixed(4, 1)
ESTIMATORS = {
    "importance": Sampled(ROWS, Basis()),
    "importance, uncentred": Sampled(ROWS, Basis(center=False)),
    "importance, rank 2": Sampled(ROWS, Basis(rank=2)),
    "countsketch": Projected("countsketch", ROWS, Basis()),
    "8 bits": Projected("countsketch", ROWS, Basis(), bits=8),
    "gaussian, rank 2": Projected("gaussian", ROWS, Basis(rank=2)),
}
# Powers of two scale every rounding error too. 2**60 is 1e18, and 2**-77 is 7e-24.
POWERS = [(0, 60), (0, -77), (60, 0), (-77, 0), (100, -100), (-105, 105), (-50, -50), (52, 52)]


@pytest.fixture
def device():
    return DEVICE


def estimate(estimator, x, ys):
    seed = torch.tensor(5, device=x.device)
    factors = estimator.factorise(estimator.summarise(x, seed, 3), ys, x.__getitem__, seed, 3)
    return [left.cpu().double().T @ factors.right.cpu().double() for left in factors.lefts]


def problem(rows=200):
    x = torch.randn(rows, 40) * torch.randn(rows, 1).exp() + 0.5
    return x, x[:, :24] + torch.randn(rows, 24)


def assert_near(found, wanted, tolerance):
    assert (found - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(("x_power", "y_power"), POWERS)
def test_the_estimate_scales_with_its_inputs(name, x_power, y_power, device):
    x, y = (part.to(device) for part in problem())
    (plain,) = estimate(ESTIMATORS[name], x, [y])
    (scaled,) = estimate(ESTIMATORS[name], x * 2.0**x_power, [y * 2.0**y_power])
    assert_near(scaled / 2.0 ** (x_power + y_power), plain, 1e-4)


@pytest.mark.parametrize(("dtype", "power"), [(torch.bfloat16, 100), (torch.float64, 600)])
@pytest.mark.parametrize("sign", [1, -1])
def test_other_types_keep_their_range(dtype, power, sign, device):
    x, y = (part.to(device, dtype) for part in problem())
    # With fewer live rows than slots, the estimate is exact.
    y[40:] = 0
    scale = 2.0 ** (sign * power)
    (found,) = estimate(ESTIMATORS["importance"], x * scale, [y / scale])
    assert_near(found, y.cpu().double().T @ x.cpu().double(), 2e-2 if power == 100 else 1e-6)


def test_layers_that_share_a_draw_may_differ_in_scale(device):
    x, y = (part.to(device) for part in problem())
    ys, scales = [y, y.flip(0), y.roll(7, 0)], [2.0**70, 2.0**-90, 1]
    plain = estimate(ESTIMATORS["importance"], x, ys)
    scaled = estimate(ESTIMATORS["importance"], x, [y * s for y, s in zip(ys, scales, strict=True)])
    for found, wanted, scale in zip(scaled, plain, scales, strict=True):
        assert_near(found / scale, wanted, 1e-4)


@pytest.mark.parametrize("power", [80, -80])
def test_a_tiny_row_with_a_huge_partner_is_drawn_like_any_other(power, device):
    x, y = problem()
    x[9], y[9] = 30 * x[9], 30 * y[9]
    tilt = torch.ones(len(x), 1).index_fill(0, torch.tensor(9), 2.0**power)
    estimator = ESTIMATORS["importance, uncentred"]
    (plain,) = estimate(estimator, x.to(device), [y.to(device)])
    (tilted,) = estimate(estimator, (x * tilt).to(device), [(y / tilt).to(device)])
    assert_near(tilted, plain, 1e-4)


def test_the_cpu_reads_no_row_twice_in_an_ordinary_padded_batch(monkeypatch):
    reread, scaled_sizes = [], sizes.scaled_sizes
    monkeypatch.setattr(sizes, "scaled_sizes", lambda x: reread.append(len(x)) or scaled_sizes(x))
    x, y = problem()
    y[90:] = 0
    estimate(ESTIMATORS["importance"], x, [1e-9 * y])
    assert sum(reread) == 0
    estimate(ESTIMATORS["importance"], x, [1e-23 * y])
    assert sum(reread) == len(y)


@pytest.mark.parametrize("way", ["aot_eager", "inductor", "apply"])
def test_a_model_gets_the_same_gradient_at_any_scale(way):
    model = nn.Sequential(nn.Linear(40, 48, bias=False), nn.ReLU(), nn.Linear(48, 24, bias=False))
    model, (x, y) = model.to(DEVICE), (part.to(DEVICE) for part in problem())
    # With fewer live rows than slots, the estimate is exact.
    y[40:] = 0
    options = {"sketch": "importance"}
    run = through_apply(model, **options) if way == "apply" else rmm(model, compiler=way, **options)
    for x_scale, y_scale in [(1, 1e18), (1, 1e-23), (1e20, 1), (1e-23, 1)]:
        found, wanted = (
            torch.autograd.grad(forward(x * x_scale), list(model.parameters()), y * y_scale)
            for forward in (run, model)
        )
        for pair in zip(found, wanted, strict=True):
            assert_near(pair[0].double(), pair[1].double(), 1e-4)
