"""What only a GPU can show."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.support.interfaces import gradients, rmm
from tests.support.models import mlp, randn, weights_of
from tests.support.statistics import assert_sketches, assert_unbiased, close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [{}, {"sketch": "countsketch"}, {"sketch": "dct"}, {"rank": 4}, {"memory_budget": 0.3}],
)
def test_cuda_graphs_capture_and_draw_anew_with_no_host_sync(options):
    model, x = mlp(width=64), randn(512, 64)
    compiled = rmm(model, compiler="inductor", mode="reduce-overhead", **options)
    exact = gradients(model, model, x)["4.weight"]
    counters.clear()

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return gradients(model, compiled, x)["4.weight"].clone()

    for _ in range(3):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = [step() for _ in range(60)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not counters["inductor"]["cudagraph_skips"]
    assert counters["inductor"]["cudagraph_recorded_non_static_inputs"]
    assert not close(samples[-1], samples[-2])
    assert_unbiased(step, exact)


@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
def test_a_matmul_that_inductor_pads_is_found(sketch):
    model = nn.Sequential(nn.Linear(67, 131), nn.GELU(), nn.Linear(131, 45)).cuda().bfloat16()
    compiled = rmm(model, compiler="inductor", sketch=sketch, force_shape_pad=True)
    assert_sketches(model, compiled, randn(509, 67).bfloat16(), weights_of(model))
