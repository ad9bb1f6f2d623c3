"""The plan itself: its treatments, the graphs cut from it, and adding a treatment."""

import pytest
import torch
from torch import nn

from rmm_fx.diagnostics.memory import saved_bytes
from rmm_fx.passes import partition
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.insert import BACKWARD, FORWARD, insert
from rmm_fx.passes.plan import offers
from rmm_fx.passes.plan.decisions import Copy, Move, Recompute, Save, Summarise, Treatment
from rmm_fx.passes.rewrite.treatments import REWRITES, Stored
from tests.support.graphs import operators
from tests.support.interfaces import gradients, rmm
from tests.support.models import DEVICE, Custom, Stack, mlp, randn
from tests.support.statistics import close

# The treatment of the last layer's input.
INPUTS = {
    "gelu": (nn.GELU, {}, Recompute),
    "relu": (nn.ReLU, {}, Summarise),
    "tanh": (nn.Tanh, {}, Save),
    "gelu, named sketch": (nn.GELU, {"sketch": "dct"}, Summarise),
    "gelu, ratio 1": (nn.GELU, {"ratio": 1}, Recompute),
    "relu, ratio 1": (nn.ReLU, {"ratio": 1}, Save),
}


@pytest.mark.parametrize("case", INPUTS)
def test_the_treatment_of_a_layers_input(capture, case):
    activation, options, expected = INPUTS[case]
    plan = capture(mlp(activation), randn(256, 16), **options).plan
    assert type(plan.treatments[list(plan.gradients)[-1].activation]) is expected


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("options", [{}, {"ratio": 1}, {"sketch": "gaussian"}, {"rank": 2}])
def test_forward_saves_the_bytes_that_were_planned(capture, activation, options):
    model, x = mlp(activation, dropout=0.1), randn(256, 16)
    plan, compiled = capture(model, x, **options).plan, rmm(model, **options)
    assert saved_bytes(model, lambda: compiled(x)) == plan.saved_bytes


def test_the_seed_is_drawn_in_forward_and_the_rows_in_backward(capture):
    graphs = capture(Stack(2), randn(256, 16))
    forward, backward = operators(graphs.forward), operators(graphs.backward)
    assert (forward.count("rmm_fx::seed"), backward.count("rmm_fx::seed")) == (1, 0)
    assert (forward.count("rmm_fx::sample"), backward.count("rmm_fx::sample")) == (0, 4)


def test_a_cut_that_is_not_the_planned_one_is_an_error(monkeypatch):
    monkeypatch.setattr(partition._torch, "tag_for_partitioner", lambda *_, **__: None)
    with pytest.raises(Exception, match="did not cut the graph as rmm-fx planned"):
        rmm(Stack(3), memory_budget=0.3)(randn(256, 16))


def test_a_parameter_that_only_a_recomputation_reads_is_copied(capture):
    assert Copy in capture(mlp(), randn(256, 16)).treatments().values()


@pytest.mark.parametrize("through_data", [True, False])
@pytest.mark.parametrize("options", [{}, {"memory_budget": 0.6}])
@pytest.mark.filterwarnings("ignore:.*cannot be met")
def test_frozen_parameters_may_change_before_backward(through_data, options):
    model = Custom(lambda m, x: m.layer(m.norm(m.w[x.argmax(1)])).sin() + x)
    model.norm = nn.LayerNorm(16).to(DEVICE).requires_grad_(False)
    model.w.requires_grad_(False)
    x, compiled = randn(256, 16), rmm(model, ratio=1, **options)
    exact = gradients(model, model, x)

    def run(x):
        output = compiled(x)
        with torch.no_grad():
            for parameter in (model.w, *model.norm.parameters()):
                (parameter.data if through_data else parameter).mul_(2).add_(1)
        return output

    found = gradients(model, run, x)
    assert all(close(found[name], exact[name]) for name in exact)


class Halve(Treatment):
    """Forward saves it in bf16."""


def offer_to_halve(draft, activation):
    if activation in draft.ledger.saved and activation.op == "call_function":
        half = nodes.nbytes(activation) // 2
        yield Move(activation, Halve(stored_bytes=half, restores=True), half, seconds=0)


def halve(joint, activation, *_):
    before = activation.next
    (stored,) = insert(lambda x: [x.bfloat16()], [activation], before, FORWARD)
    (restored,) = insert(lambda x: [x.float()], [stored], before, BACKWARD)
    return Stored((stored,), restored=restored)


def test_a_new_treatment_takes_one_offer_and_one_rewrite(capture, monkeypatch):
    class Sigmoids(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(randn(16, 16) for _ in range(8))

        def forward(self, x):
            for weight in self.weights:
                x = (x @ weight.detach()).sigmoid()
            return x * 2

    model, x = Sigmoids(), randn(256, 16, requires_grad=True)
    before = capture(model, x, memory_budget=1).plan
    monkeypatch.setattr(offers, "FOR_BUDGET", (offer_to_halve,))
    monkeypatch.setitem(REWRITES, Halve, halve)
    graphs = capture(model, x, memory_budget=0.75)
    assert list(graphs.treatments().values()).count(Halve) == 4
    assert graphs.plan.peak.highest < before.peak.highest
    compiled = rmm(model, memory_budget=0.75)
    assert saved_bytes(model, lambda: compiled(x)) == 0.75 * before.saved_bytes
    found, exact = (gradients(model, run, x)["input"] for run in (compiled, model))
    assert 0 < (found - exact).norm() < 0.02 * exact.norm()
