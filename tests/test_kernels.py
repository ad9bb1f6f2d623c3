"""Each Triton kernel against the plain code."""

import pytest
import torch

from rmm_fx.sketches import sampling

pytestmark = pytest.mark.gpu


@pytest.fixture
def kernels():
    from rmm_fx.sketches import kernels

    return kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "widths"), [(67, [5]), (4099, [768, 130]), (16384, [2048, 512, 512])]
)
def test_moments_match(kernels, dtype, rows, widths):
    ys = [torch.randn(width, rows, device="cuda").to(dtype).T for width in widths]
    torch.testing.assert_close(
        kernels.moments(ys), sampling.moments([y.float() for y in ys]), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    ("rows", "k", "share"), [(67, 64, 1), (5003, 700, 0.6), (40000, 5000, 0.1)]
)
def test_draws_match(kernels, layers, centred, rows, k, share):
    with torch.device("cuda"):
        x_squares = torch.randn(rows).mul(2).exp()
        y_squares = torch.randn(layers, rows).mul(2).exp() * (torch.rand(rows) < share)
        centre = torch.randn(1, 50) / 7 if centred else None
        arguments = x_squares, centre, y_squares, k, 3, torch.randint(2**62, ()), 5

    def by_row(draw):
        drawn, weights = draw(*arguments)
        assert (drawn.diff() >= 0).all()
        assert (weights[k:] == 0).all()
        return torch.zeros_like(x_squares).index_add(0, drawn, weights)

    tuned, plain = by_row(kernels.draw), by_row(sampling.draw)
    # Rounding moves the spans a little, and so a few marks into a neighbouring row.
    both = (tuned > 0) & (plain > 0)
    assert both.sum() >= 0.99 * max((plain > 0).sum(), (tuned > 0).sum())
    torch.testing.assert_close(tuned[both], plain[both], rtol=1e-4, atol=0)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("side", [0, 1])
def test_a_draw_passes_on_what_is_not_finite(kernels, bad, side):
    squares = torch.rand(2, 500, device="cuda")
    squares[side, 77] = bad
    seed = torch.tensor(3, device="cuda")
    drawn, weights = kernels.draw(squares[0], None, squares[1:], 64, 1, seed, 0)
    assert weights.isnan().all()
    assert ((drawn >= 0) & (drawn < 500)).all()
