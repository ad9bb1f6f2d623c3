"""A noisy gradient never passes a step that would bias it, and never reaches a bias."""

import pytest
import torch
from torch import nn

import rmm_fx
from rmm_fx import Reason
from tests.support.interfaces import rmm, warnings_over_steps
from tests.support.models import DEVICE, Custom, randn
from tests.support.statistics import assert_sketches, noisy_names


def matmul_with(on_input=lambda x: x, on_gradient=lambda gradient: gradient):
    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return on_input(x) @ w

        @staticmethod
        def backward(ctx, y):
            x, w = ctx.saved_tensors
            return y @ w.T, on_gradient(x.T @ y)

    return Matmul.apply


NOT_LINEAR = {
    "integers": lambda t: t.to(torch.int32).float(),
    "booleans": lambda t: t.bool().float(),
    "fp8": lambda t: t.to(torch.float8_e5m2).float(),
    "bits": lambda t: t.view(torch.int32).float() / 2**30,
    "floor division": lambda t: torch.div(t, 2, rounding_mode="floor"),
}


@pytest.mark.parametrize("step", NOT_LINEAR)
@pytest.mark.parametrize("side", ["on_input", "on_gradient"])
def test_a_step_that_is_not_linear_is_not_looked_through(side, step):
    matmul = matmul_with(**{side: NOT_LINEAR[step]})
    model = Custom(lambda m, x: matmul(m.layer(x.detach()).detach() + x, m.w) + m.layer(x))
    compiled, x = rmm(model, ratio=2), randn(288, 16)
    noisy = noisy_names(model, compiled, x)
    assert noisy <= {"layer.weight", *["w"] * (side == "on_input")}
    assert_sketches(model, compiled, x, noisy, draws=40)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.other(x) @ m.layer(m.w).T,
        lambda m, x: m.other(x) @ m.layer(m.w[:1].expand(16, 16) * m.mask),
    ],
    ids=["learned queries", "hypernetwork"],
)
def test_biases_behind_a_computed_weight_stay_exact(function):
    model = Custom(function)
    model.other = nn.Linear(16, 16).to(DEVICE)
    assert noisy_names(model, rmm(model), randn(256, 16)) == {"other.weight"}


def looped(m, x):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    body = lambda count, x: (count + 1, m.layer(x))  # noqa: E731
    return torch.while_loop(lambda count, _: count < 2, body, (count, x))[1]


REASONS = {
    Reason.COMPLEX: lambda: Custom(
        lambda m, x: m.layer(x.to(torch.cfloat)).abs(), nn.Linear(16, 16, dtype=torch.cfloat)
    ),
    Reason.MIXED_WEIGHT: lambda: Custom(
        lambda m, x: nn.functional.linear(x, m.layer.weight * (x[:16] > 0))
    ),
    Reason.NO_BATCH: lambda: Custom(lambda m, x: x + m.layer(m.mask.sum(0) * m.w).sum()),
    Reason.CONTROL_FLOW: lambda: Custom(looped),
}


@pytest.mark.parametrize("reason", REASONS, ids=lambda reason: reason.name)
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_layer_that_is_left_alone_has_its_true_reason(reason):
    model = REASONS[reason]()
    layers = rmm_fx.explain(model, randn(128, 16, requires_grad=True)).layers
    assert {layer.name: layer.reason for layer in layers}["layer"] is reason
    (message,) = warnings_over_steps(model, rmm(model), lengths=[128])
    assert str(reason) in message


def test_a_wide_head_is_known_by_an_embedding_in_another_graph():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(32000, 8192), nn.Linear(8192, 32000)

        def forward(self, ids):
            hidden = self.embedding(ids)
            torch._dynamo.graph_break()
            return self.head(hidden)

    with torch.device("meta"):
        report = rmm_fx.explain(Model(), torch.zeros(512, dtype=torch.long))
    assert [layer.reason for layer in report.layers] == [Reason.HEAD]
