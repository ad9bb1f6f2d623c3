"""`memory_budget`: saved bytes, real peak memory, and gradients."""

import itertools

import pytest
import torch
from torch import nn

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy, RMMWarning
from rmm_fx.diagnostics.memory import peak_bytes, saved_bytes
from tests.support.interfaces import gradients, rmm
from tests.support.models import DEVICE, Stack, checkpointed, randn
from tests.support.statistics import assert_right_under_dropout, close


def peak_of(model, run, x):
    def step():
        run(x).sum().backward()
        model.zero_grad()

    step()
    return peak_bytes(step, x.device)


def test_saved_bytes_and_peak_fall_with_the_budget_down_to_checkpointing():
    model, x = Stack(8, width=32), randn(2048, 32)
    inductor = rmm_fx.explain(model, x).inductor_saved_bytes
    peaks = []
    for budget in (0.5, 0.35, 0.2, 0.11):
        compiled = rmm(model, memory_budget=budget)
        assert (
            0.75 * budget * inductor
            < saved_bytes(model, lambda run=compiled: run(x))
            <= budget * inductor
        )
        peaks.append(peak_of(model, compiled, x))
    assert all(lower < higher for higher, lower in itertools.pairwise(peaks)), peaks
    model.call = checkpointed
    assert peaks[-1] <= 1.1 * peak_of(model, rmm(model, ratio=1), x)


def test_under_inductor_a_budget_holds_no_dead_buffer_for_reuse():
    model, x = Stack(4, width=32), randn(2048, 32)
    ours, reusing = (
        peak_of(model, rmm(model, compiler="inductor", memory_budget=0.15, **options), x)
        for options in ({}, {"allow_buffer_reuse": True})
    )
    assert ours < reusing


@pytest.mark.slow
def test_without_numbered_blocks_recomputation_is_still_local():
    model = nn.Sequential(
        *(layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.GELU()))
    ).to(DEVICE)
    x = randn(2048, 32)
    whole, part = (
        peak_of(model, rmm(model, compiler="inductor", memory_budget=budget), x)
        for budget in (1, 0.3)
    )
    assert part < 0.8 * whole


@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
def test_gradients_stay_right(sketch):
    model = Stack(3, dropout=0.3)
    assert_right_under_dropout(
        model, rmm(model, memory_budget=0.3, sketch=sketch), model, randn(384, 16)
    )


@pytest.mark.filterwarnings("ignore::rmm_fx.RMMWarning")
@pytest.mark.parametrize(
    ("name", "compiler"),
    [
        ("roberta", "aot_eager"),
        ("llama", "aot_eager"),
        ("t5", "aot_eager"),
        pytest.param("gpt2", "inductor", marks=pytest.mark.slow),
    ],
)
def test_the_lowest_budget_is_exact_recomputation(name, compiler):
    model, batch = architectures.build(name, DEVICE)
    compiled = rmm(model, ratio=1, memory_budget=0, compiler=compiler, fallback_random=True)
    results = []
    for run in (model, compiled):
        torch.manual_seed(1)
        results.append(
            torch.cat(
                [
                    g.flatten()
                    for g in torch.autograd.grad(run(**batch).loss, list(model.parameters()))
                ]
            )
        )
    assert close(*results)


def test_a_budget_that_cannot_be_met_is_reported_with_the_lowest_that_can():
    model, x = Stack(3), randn(512, 16, requires_grad=True)
    with pytest.warns(RMMWarning, match="memory_budget=0.01 cannot be met") as caught:
        gradients(model, rmm(model, memory_budget=0.01), x)
    lowest = float(str(caught.pop(RMMWarning).message).split("can is ")[1].split(",")[0])
    report = rmm_fx.explain(model, x, policy=Policy(memory_budget=lowest))
    assert report.missed_budget is None
    assert ("layers.0.up", "addmm") in [
        (tensor.name, tensor.operation) for tensor in report.recomputed
    ]
    assert "recomputed in" in str(report)
