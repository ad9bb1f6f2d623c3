"""The backend end to end: gradients, saved tensors, precisions, shapes and options."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import rmm_fx
from rmm_fx import _torch
from rmm_fx.diagnostics.memory import saved_bytes, saved_tensors
from tests.support.interfaces import (
    NOISY_SKETCHES,
    gradients,
    rmm,
    through_apply,
    through_functorch,
)
from tests.support.models import DEVICE, Block, Stack, mlp, randn, rng_state, weights_of
from tests.support.statistics import assert_sketches, close, noisy_names


@pytest.mark.parametrize("sketch", ["auto", *NOISY_SKETCHES])
@pytest.mark.parametrize("interface", [rmm, through_functorch, through_apply])
def test_only_weight_gradients_change_and_they_are_unbiased(interface, sketch):
    model = mlp()
    assert_sketches(
        model, interface(model, sketch=sketch, ratio=2.5), randn(4, 33, 16), weights_of(model)
    )


@pytest.mark.parametrize(
    ("sketch", "rank"),
    [
        ("auto", 0),
        pytest.param("auto", 3, marks=pytest.mark.slow),
        pytest.param("gaussian", 0, marks=pytest.mark.slow),
    ],
)
def test_through_inductor_with_odd_transposed_and_varying_inputs(sketch, rank):
    model = nn.Sequential(*mlp(), nn.ReLU(), nn.Linear(16, 7)).to(DEVICE)
    compiled = rmm(model, dynamic=True, compiler="inductor", sketch=sketch, rank=rank, ratio=2.5)
    for rows in (131, 67):
        assert_sketches(model, compiled, randn(16, rows).T, weights_of(model))
    assert not noisy_names(model, compiled, randn(16, 5).T)


@pytest.mark.parametrize("sketch", ["auto", "countsketch", "dct"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_precisions(dtype, sketch):
    model = mlp().to(dtype)
    assert_sketches(
        model,
        rmm(model, sketch=sketch, ratio=2),
        randn(128, 16, dtype=dtype),
        weights_of(model),
        draws=40,
    )


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(24, size) for size in (16, 16, 16))
        self.to(DEVICE)

    def forward(self, x):
        return self.q(x).tanh() + self.k(x).tanh() * self.v(x)


@pytest.mark.parametrize("interface", [rmm, through_apply])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_siblings_share_one_sketch(interface, dtype):
    model, x = Siblings(), randn(200, 24)
    autocast = torch.autocast(DEVICE, dtype, cache_enabled=False)
    run = autocast(interface(model, sketch="countsketch").__call__)
    shapes = [tuple(tensor.shape) for tensor in saved_tensors(model, lambda: run(x))]
    assert shapes.count((50, 24)) == 1
    assert (200, 24) not in shapes
    assert_sketches(model, run, x, weights_of(model), draws=60, autocast=dtype)


@pytest.mark.parametrize("sketch", NOISY_SKETCHES[1:])
@pytest.mark.parametrize("ratio", [1.1, 8])
def test_a_forward_sketch_is_saved_in_place_of_the_input(sketch, ratio):
    model, x = nn.Linear(64, 8).to(DEVICE), randn(4096, 64)
    compiled = rmm(model, sketch=sketch, ratio=ratio)
    assert saved_bytes(model, lambda: compiled(x)) == pytest.approx(x.nbytes / ratio, rel=0.01)


def test_auto_rebuilds_after_gelu_and_stores_a_sketch_after_relu():
    x = randn(256, 16)
    for activation, expected in [(nn.GELU, "importance"), (nn.ReLU, "countsketch")]:
        model = mlp(activation)
        report = rmm_fx.explain(model, x, policy=rmm_fx.Policy(ratio=4))
        assert [layer.sketch for layer in report.layers] == ["importance", expected]
        compiled = rmm(model, min_rows=64)
        assert saved_bytes(model, lambda compiled=compiled: compiled(x)) == report.saved_bytes
        assert report.saved_share < 0.7


@pytest.mark.parametrize("sketch", ["auto", "importance", "countsketch", "dft"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_never_saves_more_than_inductor_but_for_the_seed(sketch, activation):
    model = nn.Sequential(activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 16)).to(
        DEVICE
    )
    x = randn(256, 16, requires_grad=True)
    report = rmm_fx.explain(model, x, policy=rmm_fx.Policy(sketch, ratio=1.1))
    assert all(layer.sketched and sketch in (layer.sketch, "auto") for layer in report.layers)
    assert report.saved_bytes <= report.inductor_saved_bytes + 8
    assert_sketches(model, rmm(model, sketch=sketch, ratio=1.1), x, weights_of(model), draws=40)


@pytest.mark.parametrize("interface", [rmm, through_apply])
@pytest.mark.parametrize(
    ("policy", "sketched"),
    [({}, False), ({"sketch": "importance"}, True), ({"layers": {"1": {}}}, True)],
)
def test_auto_leaves_a_narrow_input_exact_unless_asked(interface, policy, sketched):
    model = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 64)).to(DEVICE)
    noisy = noisy_names(model, interface(model, **policy), randn(256, 64))
    assert noisy == ({"0.weight", "1.weight"} if sketched else {"0.weight"})


@pytest.mark.parametrize("interface", [rmm, through_apply])
@pytest.mark.parametrize("layers", [{}, {"q": {"sketch": "exact"}}])
def test_no_sketch_is_stored_beside_an_input_that_an_exact_sibling_keeps(interface, layers):
    class Unlike(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(64, 512), nn.Linear(64, 64)

        def forward(self, x):
            x = x + 1
            return self.q(x), self.k(x)

    model, x = Unlike().to(DEVICE), randn(1024, 64, requires_grad=True)
    run = interface(model, layers=layers)
    assert saved_bytes(model, lambda: run(x)) <= x.nbytes + 16


def test_ratio_one_is_exact_and_still_saves_memory():
    model, x = mlp(), randn(256, 16)
    assert not noisy_names(model, rmm(model, ratio=1), x)
    assert rmm_fx.explain(model, x, policy=rmm_fx.Policy(ratio=1)).saved_share < 0.6


@pytest.mark.filterwarnings("ignore::rmm_fx.RMMWarning")
@pytest.mark.parametrize("sketch", ["auto", "countsketch", "gaussian"])
def test_fifty_lengths_compile_twice_and_a_short_start_does_not_end_sketching(sketch):
    model = mlp()
    compiled = rmm(model, sketch=sketch, min_rows=64)
    counters.clear()
    for length in range(3, 153, 3):
        noisy = noisy_names(model, compiled, randn(2, length, 16))
        assert noisy == (weights_of(model) if 2 * length > 64 else set())
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.filterwarnings("ignore::rmm_fx.RMMWarning")
@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_or_one(rows):
    model = mlp()
    found, exact = (
        gradients(model, run, randn(1, 16)[:rows] * 0 + 1)
        for run in (rmm(model, min_rows=1), model)
    )
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("sketch", ["auto", "countsketch"])
def test_grad_scaler_skips_a_step_that_overflowed(sketch):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD([model[4].weight], 0.1)
    scaler, weights = torch.amp.GradScaler(DEVICE), torch.ones(128, 16, device=DEVICE)
    weights[77, 3] = float("inf")
    scaler.scale((rmm(model, sketch=sketch)(randn(128, 16)) * weights).sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), before)


def test_blocks_with_equal_policies_compile_once():
    model = Stack(32)
    counters.clear()
    for block in model.layers:
        block.compile(
            backend="rmm", options={"policy": rmm_fx.Policy(min_rows=8), "compiler": "aot_eager"}
        )
    assert noisy_names(
        model, model, randn(64, 16), reference=lambda x: eager_stack(model, x)
    ) == weights_of(model)
    assert counters["stats"]["unique_graphs"] == 1


def eager_stack(model, x):
    for block in model.layers:
        x = Block.forward(block, x)
    return x


@pytest.mark.parametrize("situation", ["no_grad", "inference", "frozen"])
def test_without_training_nothing_is_drawn_or_said(situation):
    model, x = mlp(), randn(128, 16)
    model.requires_grad_(situation != "frozen")
    state = rng_state()
    with (
        torch.inference_mode(situation == "inference"),
        torch.set_grad_enabled(situation == "frozen"),
    ):
        assert close(rmm(model)(x), model(x))
    assert torch.equal(state, rng_state())


def test_a_frozen_model_that_passes_gradients_on_is_left_alone():
    model = mlp().requires_grad_(False)
    assert not noisy_names(model, rmm(model), randn(128, 16))


def test_a_wrong_option_fails_before_compiling():
    counters.clear()
    with pytest.raises(Exception, match="did you mean 'ratio'"):
        rmm(mlp(), ration=2)(randn(128, 16))
    assert not counters["aot_autograd"]


class CountingPass(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        CountingPass.calls += 1

    def uuid(self):
        return None


def test_inductor_options_and_a_joint_pass_of_the_user_work():
    model, x = mlp(dropout=0.5), randn(128, 16)
    compiled = rmm(
        model, compiler="inductor", fallback_random=True, joint_custom_post_pass=CountingPass()
    )
    found, exact = gradients(model, compiled, x, seed=1), gradients(model, model, x, seed=1)
    assert CountingPass.calls
    assert {name for name in exact if not close(found[name], exact[name])} == weights_of(model)


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite"]
)
def test_every_mode_trains(mode):
    model = nn.Linear(16, 16).to(DEVICE)
    compiled = torch.compile(model, backend="rmm", mode=mode)
    assert noisy_names(model, compiled, randn(128, 16)) == {"weight"}
    assert _torch.inductor_config(mode, {}) == rmm_fx.backend.options.parse_options(mode).inductor


def test_a_torch_that_lacks_a_name_gets_a_clear_error(monkeypatch):
    monkeypatch.delattr("torch._functorch.partitioners.min_cut_rematerialization_partition")
    with pytest.raises(Exception, match=r"rmm-fx needs torch\._functorch.*which torch 2\..* lacks"):
        rmm(mlp())(randn(128, 16))
