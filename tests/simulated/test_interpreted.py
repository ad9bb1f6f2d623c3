"""The tests of the kernels and of their range, on the simulated device."""

import pytest

from rmm_fx.sketches import opaque
from tests.operators import test_loss
from tests.sketches import test_kernels, test_range

pytestmark = pytest.mark.usefixtures("interpreter")


def _tests_of(module, *, taking=None):
    return {
        name: staticmethod(test)
        for name, test in vars(module).items()
        if name.startswith("test_") and (taking is None or taking in test.__code__.co_varnames)
    }


@pytest.fixture
def device():
    return "cuda"


TestKernels = type("TestKernels", (), _tests_of(test_kernels))
TestLoss = type("TestLoss", (), _tests_of(test_loss, taking="device"))
TestRange = type("TestRange", (), _tests_of(test_range, taking="device"))


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1), (1e20, 1e-23), (1e-23, 1e18)])
def test_the_plain_steps_serve_where_triton_does_not(
    triton, x_scale, y_scale, interpreter, monkeypatch
):
    monkeypatch.setattr(opaque, "triton_works", lambda: triton)
    x, y = test_range.problem()
    # With fewer live rows than slots, the estimate is exact.
    y[40:] = 0
    x, y = x * x_scale, y * y_scale
    (found,) = test_range.estimate(test_range.ESTIMATORS["importance"], x.cuda(), [y.cuda()])
    test_range.assert_near(found, y.double().T @ x.double(), 1e-4)
    kernels = ["check_sizes", "weighted_mean", "moments", "draw"]
    assert interpreter.kernels_run == (kernels if triton else [])
