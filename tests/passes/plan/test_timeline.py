"""The predicted peak."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rmm_fx
from rmm_fx import Policy
from rmm_fx.diagnostics.memory import peak_bytes
from rmm_fx.passes.plan.liveness import Kind, Step, liveness
from tests.support.interfaces import rmm
from tests.support.models import DEVICE, Stack, randn

KERNEL, POINTWISE, REDUCTION, VIEW = Kind.KERNEL, Kind.POINTWISE, Kind.REDUCTION, Kind.VIEW

# Each program starts with the 100 bytes of "x", and ends with "z".
PROGRAMS = {
    "kernels hold input and output": (
        [("y", KERNEL, "x", 10), ("z", KERNEL, "y", 1)],
        [110, 11, 1],
    ),
    "pointwise work fuses into a reduction": (
        [("y", POINTWISE, "x", 400), ("z", REDUCTION, "y", 1)],
        [100, 101, 1],
    ),
    "but not into a kernel": (
        [("y", POINTWISE, "x", 400), ("z", KERNEL, "y", 1)],
        [500, 401, 1],
    ),
    "it writes over a dead input": ([("z", POINTWISE, "x", 100)], [100, 100]),
    "but not over a live one": (
        [("y", POINTWISE, "x", 100), ("z", KERNEL, "xy", 1)],
        [200, 201, 1],
    ),
    "a view keeps its base alive": (
        [("v", VIEW, "x", 0), ("y", KERNEL, "", 10), ("z", KERNEL, "vy", 1)],
        [100, 110, 111, 1],
    ),
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_live_bytes(case):
    program, expected = PROGRAMS[case]
    steps = [Step(key, kind, tuple(inputs), size) for key, kind, inputs, size in program]
    assert liveness(steps, {"x": 100}, ["z"]).totals() == expected


def test_an_output_of_forward_is_not_written_over():
    step = Step("z", POINTWISE, ("x",), 100)
    assert liveness([step], {"x": 100}, ["z"], borrowed=["x"]).totals() == [200, 100]


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(300, 32), Stack(2, width=32)
        self.to(DEVICE)

    def forward(self, ids):
        logits = self.body(self.embedding(ids)) @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits, ids), logits


def test_the_prediction_is_within_a_tenth_of_inductors_real_peak():
    model, ids = TiedModel(), torch.randint(300, (4096,), device=DEVICE)
    compiled = rmm(model, compiler="inductor")

    def step():
        compiled(ids)[0].backward()
        model.zero_grad()

    step()
    predicted = rmm_fx.explain(model, ids).peak_bytes
    assert predicted == pytest.approx(peak_bytes(step, ids.device), rel=0.1)


@settings(max_examples=3)
@given(depth=st.integers(1, 3), dropout=st.sampled_from([0.0, 0.1]), ratio=st.sampled_from([1, 4]))
def test_the_prediction_never_rises_as_the_budget_falls(depth, dropout, ratio):
    model, x = Stack(depth, dropout=dropout), randn(512, 16)
    reports = [
        rmm_fx.explain(model, x, policy=Policy(ratio=ratio, memory_budget=budget))
        for budget in (1, 0.4, 0.2, 0)
    ]
    for higher, lower in itertools.pairwise(reports):
        assert lower.peak_bytes <= higher.peak_bytes
        assert lower.saved_bytes <= higher.saved_bytes


def test_a_block_compiled_alone_saves_little_although_its_own_peak_rises():
    model, x = Stack(8), randn(512, 16, requires_grad=True)
    for block in model.layers:
        block.compile(backend="rmm", options={"memory_budget": 0.2, "compiler": "aot_eager"})
    # A budget that is not met would warn, and fail the test.
    model(x).sum().backward()
    alone = rmm_fx.explain(Stack(1), x, policy=Policy(memory_budget=0.2))
    assert "only with a higher peak" in alone.missed_budget


def test_an_embeddings_gradient_is_scattered_into_its_zeros():
    steps = [
        Step("zeros", Kind.POINTWISE, (), 100),
        Step("z", Kind.KERNEL, ("zeros",), 100, scatters=True),
    ]
    assert max(liveness(steps, {}, ["z"]).totals()) == 100
