"""Properties that every sketch in the table has, checked on the estimator alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rmm_fx
from benchmarks.bias import LIMIT, MOST_DRAWS, Evidence, bias_score
from rmm_fx.sketches import table
from rmm_fx.sketches.basis import Basis
from rmm_fx.sketches.estimator import Fixed
from rmm_fx.sketches.projected import Projected
from rmm_fx.sketches.sampled import Sampled
from tests.support.models import DEVICE, randn
from tests.support.statistics import assert_unbiased

every_sketch = pytest.mark.parametrize("sketch", [table.IMPORTANCE, *table.PROJECTIONS, "8-bit"])


def estimator_named(sketch, ratio=4, min_rows=1, center=True, rank=0):
    rows, basis = Fixed(ratio, min_rows), Basis(center, rank)
    if sketch == "8-bit":
        return Projected(table.COUNTSKETCH, rows, basis, bits=8)
    return Sampled(rows, basis) if sketch == table.IMPORTANCE else Projected(sketch, rows, basis)


def estimates(x, y, draws, **keywords):
    chosen = estimator_named(**keywords)
    results = []
    for draw in range(draws):
        seed = torch.tensor(1000 * draw, device=DEVICE)
        kept = chosen.summarise(x, seed, 3)
        factors = chosen.factorise(kept, [y], x.__getitem__, seed, 3)
        results.append(factors.lefts[0].T @ factors.right)
    return torch.stack(results)


def assert_estimates(x, y, exact=None, draws=60, **keywords):
    """The estimates are unbiased, over enough draws that a wrong scale would show."""
    exact = y.T @ x if exact is None else exact
    while True:
        evidence = Evidence(exact.dtype).add(estimates(x, y, draws, **keywords), exact)
        if evidence.settled or draws >= MOST_DRAWS:
            break
        draws *= 3
    assert not evidence.fault, evidence.fault


def correlated(rows, width=6):
    """A gradient that stands well above the noise, so that a wrong scale shows.

    The wider it is, the more of the noise cancels along it.
    """
    x = randn(rows, width) * randn(rows, 1).abs().add(0.5) + 3 / width
    return x, x[:, :-2] + 0.3 * randn(rows, width - 2)


@every_sketch
@settings(max_examples=6)
@given(
    kept=st.integers(40, 70),
    ratio=st.floats(1.05, 20),
    center=st.booleans(),
    rank=st.sampled_from([0, 0, 2]),
)
def test_is_unbiased(sketch, kept, ratio, center, rank):
    torch.manual_seed(kept)
    x, y = correlated(int(kept * ratio), width=64)
    assert_estimates(x, y, sketch=sketch, ratio=ratio, center=center, rank=rank)


@every_sketch
@pytest.mark.parametrize(("rows", "ratio", "rank"), [(17, 4, 2), (61, 70, 0)])
def test_is_unbiased_with_a_few_rows_kept_or_one(sketch, rows, ratio, rank):
    """With a diagonal input, each entry of the estimate is one entry of `S S^T`."""
    x = torch.linspace(1, 1.5, rows, device=DEVICE).diag()
    assert_estimates(x, x, sketch=sketch, ratio=ratio, center=rank > 0, rank=rank)


@every_sketch
@pytest.mark.parametrize("factor", [0.97, 1.03, 0])
def test_a_wrong_scale_would_be_caught(sketch, factor):
    x, y = correlated(200, width=64)
    with pytest.raises(AssertionError, match="biased"):
        assert_estimates(x, factor * y, y.T @ x, sketch=sketch)


@pytest.mark.parametrize("sketch", table.PROJECTIONS)
def test_another_sketch_in_backward_would_be_caught(sketch):
    x, y = correlated(200)
    keys = torch.arange(41, device=DEVICE)
    samples = [
        table.project(y, 50, keys[i + 1], sketch).T @ table.project(x, 50, keys[i], sketch)
        for i in range(40)
    ]
    assert bias_score(torch.stack(samples), y.T @ x) > LIMIT


@pytest.mark.parametrize("sketch", table.PROJECTIONS)
@given(rows=st.integers(2, 3000), ratio=st.floats(1, 5000))
def test_keeps_ceil_of_rows_over_ratio(sketch, rows, ratio):
    chosen = estimator_named(sketch, ratio)
    kept = chosen.summarise(randn(rows, 3), torch.tensor(0, device=DEVICE), 0)
    assert kept["sketch"].shape == (chosen.rows.kept(rows), 3)
    assert rows / ratio * 0.999 <= chosen.rows.kept(rows) < rows / ratio * 1.001 + 1


@every_sketch
@given(rows=st.integers(1, 64), rank=st.sampled_from([0, 9]))
@settings(max_examples=6)
def test_is_exact_up_to_min_rows(sketch, rows, rank):
    x, y = correlated(rows)
    found = estimates(x, y, 1, sketch=sketch, min_rows=64, rank=rank)[0]
    torch.testing.assert_close(found, y.T @ x, rtol=1e-4, atol=1e-3)


@every_sketch
@pytest.mark.parametrize("live", [0, 1, 50])
def test_padding_is_harmless(sketch, live):
    x, y = correlated(251, width=32)
    y[live:] = 0
    x[live:] *= 0.1  # or their noise would drown the gradient of a single row
    x[7] = 0
    assert_estimates(x, y, sketch=sketch, ratio=2)
    if sketch == table.IMPORTANCE:
        found = estimates(x, y, 1, sketch=sketch)[0]
        torch.testing.assert_close(found, y.T @ x, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("sketch", [table.IMPORTANCE, table.COUNTSKETCH, "rademacher"])
def test_a_million_rows(sketch):
    x, y = correlated(1_000_003)
    exact = y.double().T @ x.double()
    found = estimates(x, y, 4, sketch=sketch, ratio=64).double()
    # With 15,626 rows kept, the relative error is about 0.02.
    assert (found[0] - exact).norm() < 0.1 * exact.norm()
    # Along the gradient the mean is far closer. Within 1.5%, it would fail if 3% larger or smaller.
    assert (found.mean(0) * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.015)


@every_sketch
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@given(
    side=st.integers(0, 1),
    row=st.integers(0, 129),
    center=st.booleans(),
    rank=st.sampled_from([0, 2]),
)
@settings(max_examples=8)
def test_passes_on_what_is_not_finite(sketch, bad, side, row, center, rank):
    pair = correlated(130)
    pair[1][row] = 0
    pair[side][row, 1] = bad
    assert not estimates(*pair, 1, sketch=sketch, center=center, rank=rank).isfinite().all()


@every_sketch
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("swap", [False, True])
def test_fp16_outliers_do_not_overflow(sketch, rank, swap):
    large, small = randn(512, 6), 1e-3 + 3e-4 * randn(512, 6)
    large[:, 0] = 60000 * torch.where(torch.rand(512, device=DEVICE) < 1 / 32, -1, 1)
    x, y = (small.half(), large.half()) if swap else (large.half(), small.half())
    exact = (y.float().T @ x.float()).half()
    assert_estimates(x, y, exact, 30, sketch=sketch, ratio=8, rank=rank)


@pytest.mark.parametrize("sketch", ["gaussian", "rademacher"])
def test_variance_matches_the_formula(sketch):
    x, y = correlated(24)
    total, exact = x.square().sum() * y.square().sum(), y.T @ x
    diagonal = (x.square().sum(1) * y.square().sum(1)).sum()
    expected = (total + exact.square().sum() - 2 * diagonal * (sketch == "rademacher")) / 6
    errors = (estimates(x, y, 3000, sketch=sketch, center=False) - exact).square().sum((1, 2))
    standard_error = errors.std() / 3000**0.5
    assert abs(errors.mean() - expected) < 4 * standard_error
    # The paper's Lemma 2 has the other sign.
    assert (
        sketch != "gaussian"
        or abs(errors.mean() - (total - exact.square().sum()) / 6) > 4 * standard_error
    )


@pytest.mark.parametrize("sketch", ["dct", "dft"])
@given(rows=st.integers(3, 200))
@settings(max_examples=8)
def test_transforms_are_orthogonal(sketch, rows):
    k = rows - 1
    matrix = table.project(
        torch.eye(rows, device=DEVICE), k, torch.tensor(1, device=DEVICE), sketch
    )
    torch.testing.assert_close(
        matrix @ matrix.T, torch.eye(k, device=DEVICE) * rows / k, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("shared", "holds"), [(0, True), (0.7, True), (4, False)])
def test_theorem_1_holds_unless_the_rows_nearly_agree(shared, holds):
    """`gradient_noise` measures both sides of it on the real Gaussian sketch."""
    x, y = randn(50, 6) + shared, randn(50, 4) + shared
    (layer,) = rmm_fx.gradient_noise(
        torch.nn.Linear(6, 4).to(DEVICE),
        lambda model, x: (model(x) * y).sum(),
        [x] * 4,
        rmm_fx.Policy("gaussian", ratio=5, min_rows=1, center=False),
    ).layers
    total, signal = x.square().sum() * y.square().sum(), (y.T @ x).square().sum()
    diagonal = (x.square().sum(1) * y.square().sum(1)).sum()
    assert (2 * signal <= 50 * diagonal) == holds
    assert (layer.scaled_noise <= layer.bound) == holds
    assert layer.bound == pytest.approx(float((total + signal) / signal), rel=1e-4)
    # The mean of 256 squared errors or fewer, each of which is about as large as its deviation.
    expected = float((total + signal) / (50 * diagonal - signal))
    assert layer.scaled_noise == pytest.approx(expected, rel=0.3)


@every_sketch
def test_centring_and_directions_lower_the_variance(sketch):
    x = 5 + randn(512, 2) @ randn(2, 24) + 0.2 * randn(512, 24)
    y = randn(512, 8)
    plain, centred, ranked = (
        estimates(x, y, 10, sketch=sketch, center=center, rank=rank).var(0).sum()
        for center, rank in [(False, 0), (True, 0), (True, 2)]
    )
    assert plain > 4 * centred > 16 * ranked


def test_twice_the_rows_in_eight_bits_at_least_halve_the_variance():
    x, y = randn(1024, 64).relu(), randn(1024, 16)
    wide, compact = (estimates(x, y, 20, sketch=s).var(0).sum() for s in ("countsketch", "8-bit"))
    assert compact < 0.5 * wide


def test_eight_bit_rounding_keeps_small_entries_unbiased():
    x, y = torch.tensor([[1000.0, 1.0]], device=DEVICE).expand(20000, 2), randn(20000, 1).abs()
    samples = estimates(x, y, 200, sketch="8-bit", ratio=2, center=False)
    assert_unbiased(samples[:, :, 1], (y.T @ x)[:, 1])


def test_one_huge_row_does_not_spoil_the_centre():
    x, y = randn(64, 8), randn(64, 8)
    x[0], y[0] = 1e4, 0
    plain, centred = (
        estimates(x, y, 20, sketch="importance", center=c).var(0).sum() for c in (False, True)
    )
    assert centred < 2 * plain


def test_a_sketch_of_the_wrong_kind_is_refused(monkeypatch):
    class Short:
        def project(self, x, k, key):
            return x[:1]

    monkeypatch.setattr(table, "PROJECTIONS", dict(table.PROJECTIONS))
    for name, sketch, message in [
        ("dct", Short(), "already"),
        ("Big", Short(), "lower-case"),
        ("new", Short, "project"),
    ]:
        with pytest.raises(ValueError, match=message):
            rmm_fx.register_sketch(name, sketch)
    rmm_fx.register_sketch("short", Short())
    with pytest.raises(ValueError, match="returned shape"):
        estimates(*correlated(20), 1, sketch="short")
