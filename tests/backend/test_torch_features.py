"""Features of torch that work under plain `torch.compile`, and so must work here."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from rmm_fx import RMMWarning
from rmm_fx.backend.compile import compile_graph
from tests.support.interfaces import gradients, rmm
from tests.support.models import DEVICE, Custom, mlp, randn, weights_of
from tests.support.statistics import assert_sketches, close, noisy_names


def test_compiled_autograd():
    model, x = mlp(), randn(256, 16)
    exact = gradients(model, model, x)
    model.zero_grad()
    with torch._dynamo.config.patch(compiled_autograd=True):
        rmm(lambda x: model(x).square().sum().backward())(x)
    noisy = {name for name, p in model.named_parameters() if not close(p.grad, exact[name])}
    assert noisy == weights_of(model)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="a newer torch's"
)
def test_a_region_with_torchs_own_budget():
    def function(m, x):
        with torch.autograd.graph.region_activation_memory_budget(0.5):
            return m.layer(x)

    model = Custom(function, mlp())
    assert noisy_names(model, rmm(model), randn(256, 16), model.layer.forward) == weights_of(model)


def test_the_cpp_wrapper():
    model = mlp()
    compiled = rmm(model, compiler="inductor", cpp_wrapper=True, layers={"4": {"max_noise": 0.1}})
    assert_sketches(model, compiled, randn(256, 16), weights_of(model))


@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
@pytest.mark.parametrize("floats_only", [True, False])
def test_saved_tensor_hooks_that_pack_in_fp16(sketch, floats_only):
    model, x = nn.Sequential(nn.GELU(), nn.Linear(16, 16)).to(DEVICE), randn(256, 16)
    x[0] *= 300
    compiled = rmm(model, sketch=sketch)
    plain = gradients(model, compiled, x, seed=1)

    def pack(tensor):
        return tensor.half() if tensor.is_floating_point() or not floats_only else tensor

    def unpack(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        packed = gradients(model, compiled, x, seed=1)
    assert (packed["1.weight"] - plain["1.weight"]).norm() < 0.02 * plain["1.weight"].norm()


def test_inference_leaves_training_its_recompile_limit():
    model = mlp()
    compiled = rmm(model)
    for rank in range(10):
        with torch.no_grad():
            x = randn(*[2] * rank, 16)
            assert close(compiled(x), model(x))
        assert noisy_names(model, compiled, randn(256, 16)) == weights_of(model)


def test_each_policy_of_a_sweep_is_compiled():
    model, x = mlp(), randn(256, 16)
    counters.clear()
    for ratio in range(2, 14):
        assert noisy_names(model, rmm(model, ratio=ratio), x) == weights_of(model)
    assert counters["stats"]["unique_graphs"] == 12


def test_training_past_the_recompile_limit_is_reported():
    compiled = rmm(mlp(), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled(randn(100, 16))
        compiled(randn(101, 16))
        with pytest.warns(RMMWarning, match="recompile_limit"):
            compiled(randn(102, 16))


def test_a_backend_that_hides_ours_is_told_what_it_loses():
    def wrapped(graph, inputs):
        return compile_graph(graph, inputs, options={"compiler": "aot_eager"})

    with pytest.warns(RMMWarning, match="did not run the backend's set-up"):
        torch.compile(mlp(), backend=wrapped)(randn(128, 16))
