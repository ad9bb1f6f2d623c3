"""Each Triton kernel against the plain code, which runs on the CPU.

`tests/simulated` runs these too, under Triton's interpreter.
"""

import pytest
import torch

from rmm_fx.sketches import basis, sampling, sizes

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def on_gpu(step, *arguments):
    def moved(value):
        if isinstance(value, list):
            return [moved(item) for item in value]
        return value.cuda() if isinstance(value, torch.Tensor) else value

    result = step(*map(moved, arguments))
    return result.cpu() if isinstance(result, torch.Tensor) else [part.cpu() for part in result]


def matrix(rows, width, dtype=torch.float32, transposed=False):
    values = (torch.randn(rows, width) * torch.randn(rows, 1).exp()).to(dtype)
    return values.T.contiguous().T if transposed else values


@every_type
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_are_right_over_the_whole_range_of_the_type(dtype, transposed):
    limits = torch.finfo(dtype)
    scales = torch.logspace(0, 1, 131, limits.max / limits.tiny / 64, dtype=torch.float64)
    x = ((2 * torch.rand(131, 300) - 1) * 64 * limits.tiny * scales[:, None] * 0.99).to(dtype)
    x[77] = 0
    x = x.T.contiguous().T if transposed else x
    wanted = x.double().square().mean(1).sqrt()
    torch.testing.assert_close(on_gpu(sizes.row_sizes, x).double(), wanted, rtol=1e-5, atol=0)


@every_type
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("rows", "width", "transposed"), [(5, 3, False), (1000, 300, True)])
def test_centres_match(dtype, known, rows, width, transposed):
    x = matrix(rows, width, dtype, transposed)
    x[1] = 0
    arguments = x, sizes.scaled_sizes(x) if known else None
    torch.testing.assert_close(on_gpu(basis.centre, *arguments), basis.centre(*arguments))


@every_type
@pytest.mark.parametrize(
    ("rows", "widths"), [(67, [5]), (4099, [768, 130]), (1100, [2048, 512, 512])]
)
def test_moments_match(dtype, rows, widths):
    ys = [matrix(rows, width, dtype, transposed=bool(at % 2)) for at, width in enumerate(widths)]
    rest = 64, 1, torch.tensor(3), 0
    found = on_gpu(sampling.sample, torch.ones(rows), None, ys, *rest)
    wanted = sampling.sample(torch.ones(rows), None, [y.float() for y in ys], *rest)
    torch.testing.assert_close(found[2:], list(wanted[2:]), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("rows", "k", "share"), [(67, 64, 1), (5003, 700, 0.6), (9000, 1125, 0.1)])
def test_draws_match(layers, centred, rows, k, share):
    live = torch.rand(rows, 1) < share
    ys = [matrix(rows, 2) * live for _ in range(layers)]
    centre = torch.randn(1, 50) if centred else None
    arguments = torch.randn(rows).exp(), centre, ys, k, 3, torch.randint(2**62, ()), 5

    def by_row(drawn, weights, *_):
        assert (drawn.diff() >= 0).all()
        assert (weights[k:] == 0).all()
        return torch.zeros(rows).index_add(0, drawn, weights)

    tuned, plain = (
        by_row(*on_gpu(sampling.sample, *arguments)),
        by_row(*sampling.sample(*arguments)),
    )
    # Rounding moves the spans a little, and so a few marks into a neighbouring row.
    both = (tuned > 0) & (plain > 0)
    assert both.sum() >= 0.99 * max((plain > 0).sum(), (tuned > 0).sum())
    torch.testing.assert_close(tuned[both], plain[both], rtol=1e-4, atol=0)


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("side", [0, 1, 2])
def test_a_draw_passes_on_what_is_not_finite(bad, side):
    x, *ys = matrices = [matrix(500, 4) for _ in range(3)]
    matrices[side][77, 1] = bad
    x_sizes = on_gpu(sizes.row_sizes, x)
    drawn, weights, *_ = on_gpu(sampling.sample, x_sizes, None, ys, 64, 1, torch.tensor(3), 0)
    assert weights.isnan().all()
    assert ((drawn >= 0) & (drawn < 500)).all()


@pytest.mark.parametrize("side", [0, 1])
def test_a_draw_from_zeros_uses_no_slot(side):
    x_sizes, y = torch.ones(100) * side, matrix(100, 4) * (1 - side)
    drawn, weights, *_ = on_gpu(sampling.sample, x_sizes, None, [y], 8, 1, torch.tensor(3), 0)
    assert (weights == 0).all()
    assert (drawn == 99).all()
