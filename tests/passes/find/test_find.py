"""Which matmuls are taken for a weight gradient, and which are not."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import rmm_fx
from rmm_fx import Reason
from rmm_fx.passes import machine
from tests.support.interfaces import rmm
from tests.support.models import DEVICE, Custom, mlp, randn
from tests.support.statistics import assert_sketches


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, clip):
        ctx.save_for_backward(x, w)
        ctx.clip = clip
        return x @ w

    @staticmethod
    def backward(ctx, y):
        x, w = ctx.saved_tensors
        return y @ w.T, (x.T @ y).clamp(-1, 1) if ctx.clip else x.T @ y, None


def twice_with_attention(m, x):
    h = m.layer(x.detach())
    return m.layer(h) + (h @ h.T).softmax(-1) @ h + x


LAYER = {"layer.weight"}
FOUND = {
    "linear": (lambda m, x: functional.linear(x, m.w), (288, 16), {"w"}),
    "x @ w": (lambda m, x: x @ m.w, (3, 96, 16), {"w"}),
    "w @ x.T": (lambda m, x: m.w @ x.T, (288, 16), {"w"}),
    "einsum": (lambda m, x: torch.einsum("bti,oi->bto", x, m.w), (3, 96, 16), {"w"}),
    "4-d": (lambda m, x: m.layer(x), (2, 3, 16, 16), LAYER),
    "not contiguous": (lambda m, x: m.layer(x.transpose(0, 1)), (3, 96, 16), LAYER),
    "called twice": (lambda m, x: m.layer(m.layer(x).sin()), (288, 16), LAYER),
    "tied": (lambda m, x: m.layer(x).sin() @ m.layer.weight, (288, 16), LAYER),
    "pruned": (lambda m, x: x @ (m.w * m.mask), (288, 16), {"w"}),
    "sliced": (lambda m, x: x @ m.w[:, :5], (288, 16), {"w"}),
    "product of weights": (lambda m, x: x @ (m.w @ m.layer.weight), (288, 16), {"w", *LAYER}),
    "batched experts": (lambda m, x: torch.bmm(x, m.experts), (3, 48, 16), {"experts"}),
    "custom function": (lambda m, x: Matmul.apply(x, m.w, False), (288, 16), {"w"}),
    "broadcast input": (
        lambda m, x: m.layer(x.sin() * x[:1].cos() * x[..., :1]),
        (3, 96, 16),
        LAYER,
    ),
    # In the rest, a near miss sits beside a real layer.
    "x @ x.T": (lambda m, x: m.layer(x).square().mean() + (x @ x.T).sin(), (288, 16), LAYER),
    "x.T @ x": (lambda m, x: m.layer(x) @ (x.T @ x).sin(), (288, 16), LAYER),
    "two activations": (lambda m, x: m.layer(x).T @ x.sin(), (288, 16), LAYER),
    "attention": (lambda m, x: (m.layer(x) @ x.mT).softmax(-1) @ x, (3, 96, 16), LAYER),
    "attention on a shared input": (twice_with_attention, (288, 16), LAYER),
    "computed weight": (lambda m, x: m.layer(x) @ (m.w * x.mean()), (288, 16), LAYER),
    "clipped gradient": (lambda m, x: Matmul.apply(m.layer(x), m.w, True), (288, 16), LAYER),
    "bias from an activation": (lambda m, x: torch.addmm(x.mean(0), x, m.w), (288, 16), {"w"}),
}


@pytest.mark.parametrize("case", FOUND)
@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
def test_finds_weight_gradients_and_nothing_else(case, sketch):
    function, shape, expected = FOUND[case]
    model = Custom(function)
    # Keeping half of the rows shows a wrong scale in a third of the draws.
    assert_sketches(model, rmm(model, sketch=sketch, ratio=2), randn(*shape), expected, draws=60)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Conv1D(8, 16), {"weight"}),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 8)),
            {"parametrizations.weight.original0", "parametrizations.weight.original1"},
        ),
        (lambda: nn.utils.weight_norm(nn.Linear(16, 8)), {"weight_g", "weight_v"}),
    ],
)
def test_other_linear_modules(make, expected):
    model = Custom(lambda m, x: m.layer(x), make())
    assert_sketches(model, rmm(model), randn(960, 16), {f"layer.{name}" for name in expected})


@pytest.mark.parametrize("cross", [False, True])
def test_multihead_attention(cross):
    model = Custom(
        lambda m, x: m.layer(x, *[x.sin() if cross else x] * 2)[0], nn.MultiheadAttention(16, 2)
    )
    assert_sketches(
        model,
        rmm(model, ratio=2),
        randn(32, 12, 16),
        {"layer.in_proj_weight", "layer.out_proj.weight"},
    )


@pytest.mark.parametrize("ends", [[40, 64, 128], [0, 128, 128]])
def test_grouped_experts_even_with_no_rows(ends):
    offsets = torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    model = Custom(lambda m, x: functional.grouped_mm(x.sin(), m.experts, offs=offsets)).bfloat16()
    assert_sketches(model, rmm(model), randn(128, 16).bfloat16(), {"experts"})


def test_data_dependent_rows_stay_exact_with_a_reason():
    model = Custom(lambda m, x: m.layer(x[x[:, 0] > 0]).mean() + x @ m.w)
    x = randn(288, 16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_sketches(model, rmm(model), x, {"w"})
        reasons = {layer.name: layer.reason for layer in rmm_fx.explain(model, x).layers}
    assert reasons == {"layer": Reason.DATA_DEPENDENT, "w": None}


@torch.library.custom_op("rmm_fx_tests::fused_loss", mutates_args=())
def fused_loss(x: torch.Tensor, w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    y = x @ w.T
    return y.square().mean(), 2 * y @ w / y.numel(), 2 * y.T @ x / y.numel()


fused_loss.register_fake(lambda x, w: (x.new_empty(()), torch.empty_like(x), torch.empty_like(w)))
fused_loss.register_autograd(
    lambda ctx, grad, *_: tuple(grad * saved for saved in ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output[1:]),
)


def test_a_fused_loss_stays_exact_with_a_reason():
    model = Custom(lambda m, x: fused_loss(x @ m.w, m.layer.weight)[0])
    assert_sketches(model, rmm(model), randn(96, 16), {"w"})
    reasons = {layer.name: layer.reason for layer in rmm_fx.explain(model, randn(96, 16)).layers}
    assert reasons == {"w": None, "layer": Reason.NOT_FOUND}


def test_an_input_changed_in_place_is_not_rebuilt_from_its_new_value():
    def function(m, x):
        h = m.layer(x * m.mask[0])
        m.mask.mul_(-1)
        return h

    model = Custom(function)

    def restoring(run):
        def call(x):
            model.mask = model.mask.abs()
            return run(x)

        return call

    model.function = lambda m, x: function(m, x.detach()) + x
    assert_sketches(model, restoring(rmm(model)), randn(96, 16), LAYER, reference=restoring(model))


def test_a_buffer_may_change_between_forward_and_backward():
    model, x = Custom(lambda m, x: m.layer(x.sin() + m.mask[0])), randn(96, 16)
    compiled = rmm(model)

    def changing(run):
        def call(x):
            model.mask.fill_(1)
            output = run(x)
            model.mask.add_(5)
            return output

        return call

    assert_sketches(model, changing(compiled), x, LAYER, reference=changing(model))


def padded(x, rows, columns):
    x = torch.cat([x, x.new_zeros(rows, x.shape[1])]) if rows else x
    return torch.cat([x, x.new_zeros(x.shape[0], columns)], 1) if columns else x


class AlignedMatmul(torch.autograd.Function):
    """Pads both matmuls as Inductor does on a GPU."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (padded(x, 3, 3) @ padded(w, 3, 0))[:-3]

    @staticmethod
    def backward(ctx, y):
        x, w = ctx.saved_tensors
        return y @ w.T, (padded(x.T, 3, 3) @ padded(y, 3, 0))[:-3]


@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
def test_padded_matmuls_are_found_and_the_models_own_padding_is_harmless(sketch):
    model = Custom(lambda m, x: m.layer(padded(AlignedMatmul.apply(x.sin(), m.w), 3, 0)))
    assert_sketches(model, rmm(model, sketch=sketch), randn(381, 16), {"w"})


def test_where_launches_cost_time_auto_leaves_small_layers_exact(monkeypatch):
    monkeypatch.setattr(machine, "machine_for", lambda _: machine.Machine(1e9, 1e12, 1e-4))
    policy = rmm_fx.Policy(ratio=4)
    small, large = (rmm_fx.explain(mlp(), randn(rows, 16), policy=policy) for rows in (128, 16384))
    assert [layer.reason for layer in small.layers] == [Reason.NO_GAIN] * 2
    assert [layer.sketched for layer in large.layers] == [True] * 2
    named = rmm_fx.explain(mlp(), randn(128, 16), policy=rmm_fx.Policy("importance"))
    assert [layer.sketched for layer in named.layers] == [True] * 2
