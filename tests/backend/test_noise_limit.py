"""The default, end to end: rows chosen at each step from `max_noise`."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import rmm_fx
from rmm_fx import Policy, Reason
from rmm_fx.diagnostics.memory import saved_bytes
from rmm_fx.passes.plan import groups
from tests.support.graphs import operators
from tests.support.interfaces import gradients, rmm, through_apply, through_functorch
from tests.support.models import (
    DEVICE,
    Custom,
    Stack,
    checkpointed,
    mlp,
    randn,
    weights_of,
)
from tests.support.statistics import (
    assert_right_under_dropout,
    assert_sketches,
    close,
    noisy_names,
)

LIMIT = {"max_noise": 0.05}
every_interface = pytest.mark.parametrize("interface", [rmm, through_functorch, through_apply])


def padded(run, live=0.5):
    """Only the first rows get a gradient."""

    def call(x):
        output = run(x)
        return output * (torch.arange(len(x), device=DEVICE) < live * len(x))[:, None]

    return call


@every_interface
@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
def test_only_weight_gradients_change_and_they_are_unbiased(interface, activation):
    model = mlp(activation)
    run = padded(interface(model, **LIMIT))
    assert_sketches(model, run, randn(300, 16), weights_of(model), reference=padded(model))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_neither_the_length_nor_the_rows_kept_compile_again(compiler):
    model = mlp(nn.ReLU)
    compiled = rmm(model, dynamic=True, compiler=compiler, **LIMIT)
    counters.clear()
    for rows, live in [(301, 1), (150, 0.3)]:
        run, reference = padded(compiled, live), padded(model, live)
        assert_sketches(model, run, randn(rows, 16), weights_of(model), 40, reference)
        assert 0.5 * live < rmm_fx.rows_kept(model)["1"] <= live
    assert not noisy_names(model, compiled, randn(5, 16))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.4}, {"rank": 2}])
@pytest.mark.parametrize("call", [lambda block, x: block(x), checkpointed])
def test_with_dropout_checkpoints_and_a_budget(call, options):
    model = Stack(2, call, dropout=0.3)
    options = {} if call is checkpointed and "memory_budget" in options else options
    assert_right_under_dropout(model, rmm(model, **LIMIT, **options), model, randn(256, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(dtype):
    model = mlp()
    run = rmm(model, max_noise=0.5)
    assert_sketches(model, run, randn(256, 16), weights_of(model), 40, autocast=dtype)


def test_a_step_repeats_from_a_seed():
    model, x = mlp(nn.ReLU), randn(256, 16)
    compiled = rmm(model, **LIMIT)
    first, again, other = (gradients(model, compiled, x, seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not close(first["4.weight"], other["4.weight"])


@every_interface
def test_at_zero_only_rows_with_no_gradient_are_dropped(interface):
    model = mlp(nn.ReLU)
    run = padded(interface(model, max_noise=0), 0.25)
    assert not noisy_names(model, run, randn(256, 16), padded(model, 0.25))
    assert rmm_fx.rows_kept(model) == {"1": 0.25, "4": 0.25}


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
@pytest.mark.parametrize("max_noise", [0.02, 0.3])
def test_gradient_noise_finds_each_layer_near_the_limit(activation, max_noise):
    model, x = mlp(activation), randn(1024, 16)
    target = randn(1024, 16) * randn(1024, 1).exp()
    report = rmm_fx.gradient_noise(
        model, lambda m, x: (m(x) * target).sum(), [x], Policy(max_noise=max_noise)
    )
    # Its draws leave a standard error of 4%.
    assert all(0.3 < layer.noise / max_noise < 1.12 for layer in report.layers)


def test_an_input_that_cannot_be_rebuilt_is_saved_in_eight_bits():
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 16)).to(DEVICE)
    x = randn(512, 16)
    report, compiled = rmm_fx.explain(model, x), rmm(model, min_rows=64, **LIMIT)
    assert saved_bytes(model, lambda: compiled(x)) == report.saved_bytes
    assert report.saved_share < 0.55
    assert rmm_fx.explain(model, x, policy=Policy(max_noise=0)).saved_share == pytest.approx(
        1, 1e-3
    )


def test_frozen_layers_leave_dead_rows_out_of_the_input_gradient(capture):
    model, x = mlp().requires_grad_(False), randn(256, 16, requires_grad=True)
    assert operators(capture(model, x, **LIMIT).backward).count("rmm_fx::input_gradient") == 2
    assert not noisy_names(model, padded(rmm(model, **LIMIT)), x, padded(model))
    for options in ({"ratio": 4}, {"sketch": "exact", **LIMIT}):
        assert "rmm_fx::input_gradient" not in operators(capture(model, x, **options).backward)


def test_both_gradients_of_a_layer_share_one_search_of_its_rows(capture):
    model = nn.Sequential(nn.GELU(), nn.Linear(16, 16)).to(DEVICE)
    graphs = capture(model, randn(256, 16, requires_grad=True), center=False, **LIMIT)
    # One is for the input's rows, and one for the output gradient's.
    assert operators(graphs.backward).count("amax") == 2


@pytest.mark.real_costs
@every_interface
@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
def test_tiny_layers_are_exact(interface, activation):
    model = mlp(activation)
    assert not noisy_names(model, interface(model, **LIMIT), randn(256, 16))
    assert rmm_fx.rows_kept(model) == {"1": 1, "4": 1}


@pytest.mark.real_costs
def test_on_a_cpu_thin_layers_are_exact_and_wide_ones_are_sampled():
    layers = nn.Linear(512, 16), nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512)
    report = rmm_fx.explain(
        nn.Sequential(nn.GELU(), *layers), torch.randn(2048, 512).requires_grad_()
    )
    assert [layer.reason for layer in report.layers] == [Reason.NO_GAIN, Reason.NARROW, None]
    assert "noise <= 0.05" in str(report)


@pytest.mark.real_costs
def test_naming_importance_samples_a_layer_of_any_size():
    model = mlp()
    compiled = rmm(model, sketch="importance", **LIMIT)
    assert noisy_names(model, compiled, randn(256, 16)) == weights_of(model)


def test_experts_and_cuda_graphs_are_exact_with_a_reason(monkeypatch):
    experts = Custom(lambda m, x: torch.bmm(x.sin(), m.experts))
    assert rmm_fx.explain(experts, randn(3, 96, 16)).layers[0].reason is Reason.EXPERTS
    monkeypatch.setattr(groups, "_in_cuda_graphs", lambda _: True)
    report = rmm_fx.explain(mlp(), randn(256, 16))
    assert {layer.reason for layer in report.layers} == {Reason.CUDA_GRAPHS}
    assert report.saved_share < 0.6


def test_rows_kept_tells_apart_blocks_that_share_a_graph():
    model = Stack(3, lambda block, x: padded(block, block.live)(x) + x.detach())
    options = {"compiler": "aot_eager", "min_rows": 8, "max_noise": 0}
    for block, live in zip(model.layers, (0.25, 0.5, 0.75), strict=True):
        block.live = live
        block.compile(backend="rmm", options=options)
    assert rmm_fx.rows_kept(model) == {}
    gradients(model, model, randn(256, 16))
    assert rmm_fx.rows_kept(model) == {
        f"layers.{index}.{name}": (index + 1) / 4 for index in range(3) for name in ("up", "down")
    }


@every_interface
def test_rules_mix_limits_and_ratios(interface):
    model = mlp()
    run = interface(model, ratio=8, layers={"4": {"max_noise": 0}})
    assert noisy_names(model, padded(run), randn(256, 16), padded(model)) == {"1.weight"}
    assert rmm_fx.rows_kept(model) == {"1": 1 / 8, "4": 0.5}


def test_at_zero_rows_that_equal_their_mean_still_count():
    model = Custom(lambda m, x: m.layer((x > -99).float()) * x)
    assert not noisy_names(model, rmm(model, max_noise=0), randn(256, 16))


@pytest.mark.parametrize("options", [LIMIT, {"ratio": 4}])
def test_draws_do_not_depend_on_the_default_type(options):
    model, x = mlp(nn.ReLU), randn(256, 16)
    usual = gradients(model, through_apply(model, **options), x, seed=1)
    torch.set_default_dtype(torch.float16)
    try:
        found = gradients(model, through_apply(model, **options), x, seed=1)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, usual)


def test_an_einsum_is_a_plain_layer():
    model = Custom(lambda m, x: torch.einsum("bti,io->bto", x.sin(), m.w))
    assert_sketches(model, rmm(model, **LIMIT), randn(3, 96, 16), {"w"}, 40)


def test_a_limit_that_was_asked_for_and_cannot_apply_is_reported():
    model = Custom(lambda m, x: torch.bmm(x.sin(), m.experts))
    with pytest.warns(rmm_fx.RMMWarning, match="stay exact .* only at a fixed ratio"):
        gradients(model, rmm(model, sketch="importance", **LIMIT), randn(3, 96, 16))


class WideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        return x @ w.bfloat16()

    @staticmethod
    def backward(ctx, y):
        return None, ctx.saved_tensors[0].float().T @ y.float()


@pytest.mark.parametrize("rows", [256, 6])
@pytest.mark.filterwarnings("ignore:.*no layer is sketched")
def test_a_gradient_in_another_type_than_its_input(rows):
    model = Custom(lambda m, x: WideGradient.apply(x.detach().bfloat16(), m.w) + x)
    x, compiled = randn(rows, 16), rmm(model, dynamic=True, max_noise=0)
    # Inductor may drop the rounding of the output gradient to bf16.
    assert close(*(gradients(model, run, x)["w"].bfloat16() for run in (compiled, model)))


def test_the_output_width_may_vary():
    model, x = Custom(None), randn(256, 16)
    compiled = rmm(lambda x, like: x.sin() @ model.w[:, : len(like)], **LIMIT)
    counters.clear()
    for width in (5, 9):
        like = torch.empty(width)
        torch._dynamo.mark_dynamic(like, 0)
        compiled(x, like).sum().backward()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.real_costs
def test_small_batches_of_varying_size_get_no_operator_of_ours(capture):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).to(DEVICE)
    graphs = capture(model, randn(100, 256), dynamic=True, **LIMIT)
    assert not [
        name for name in operators(graphs.forward) + operators(graphs.backward) if "::" in name
    ]


@pytest.mark.real_costs
def test_the_result_of_apply_compiles_for_varying_shapes_and_loads_by_swapping():
    model = nn.Sequential(nn.GELU(), nn.Linear(512, 512)).to(DEVICE)
    applied, x = through_apply(model, **LIMIT), randn(1500, 512)
    exact = gradients(model, model, x)["input"]
    assert close(gradients(model, applied, x)["input"], exact)
    model.zero_grad()
    torch.utils.swap_tensors(model[1].weight, nn.Parameter(model[1].weight.detach().clone()))
    compiled = torch.compile(applied, backend="aot_eager", dynamic=True, fullgraph=True)
    assert close(gradients(model, compiled, x)["input"], exact)
