"""The statistical checks fail when they should: each is run on an estimate that is broken."""

import copy
import functools

import pytest
import torch

import rmm_fx
from benchmarks import architectures
from benchmarks.bias import Evidence
from rmm_fx.sketches import table
from tests.support.interfaces import gradients, rmm
from tests.support.models import DEVICE, Stack, mlp, randn, weights_of
from tests.support.statistics import (
    assert_right_under_dropout,
    assert_sketches,
    assert_unbiased,
    close,
)

WRONG = {torch.float32: (0.97, 1.03, 0), torch.bfloat16: (0.95, 1.05, 0)}
both_types = pytest.mark.parametrize("dtype", WRONG)


class Misscaled:
    """A CountSketch whose `E[S S^T]` is `factor` times the identity."""

    factor = 1

    def project(self, x, k, key):
        return table.PROJECTIONS["countsketch"].project(x, k, key) * self.factor**0.5


@pytest.fixture
def misscaled(monkeypatch):
    monkeypatch.setattr(table, "PROJECTIONS", dict(table.PROJECTIONS))
    rmm_fx.register_sketch("misscaled", sketch := Misscaled())
    return sketch


def spoiled(run, parameter, factor):
    """`run`, but with one parameter's gradient multiplied by `factor`."""

    def call(*args, **kwargs):
        def once(gradient):
            handle.remove()
            return factor * gradient

        handle = parameter.register_hook(once)
        return run(*args, **kwargs)

    return call


def one_gradient(model, run, x):
    def draw(run=run):
        return gradients(model, run, x)["4.weight"]

    assert_unbiased(draw, draw(model))


def every_gradient(model, run, x):
    assert_sketches(model, run, x, weights_of(model), draws=40)


def under_dropout(model, run, x):
    assert_right_under_dropout(model, run, model, x)


@both_types
@pytest.mark.parametrize("check", [one_gradient, every_gradient, under_dropout])
def test_a_sketch_with_the_wrong_scale_is_caught(misscaled, check, dtype):
    # No LayerNorm: on the CPU, eager sums its gradient in bf16, which is itself some percent off.
    model = mlp(dropout=0.3 if check is under_dropout else 0)[1:].to(dtype)
    run, x = rmm(model, sketch="misscaled", ratio=2, center=False), randn(512, 16, dtype=dtype)
    check(model, run, x)
    for misscaled.factor in WRONG[dtype]:
        with pytest.raises(AssertionError, match=r"is biased|does not vary"):
            check(model, run, x)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_fault_in_any_one_parameter_is_caught(autocast):
    """Against a copy of the model, as the combined and the distributed tests check."""
    model, x = Stack(2), randn(256, 16)
    check = functools.partial(
        assert_sketches,
        x=x,
        expected=weights_of(model),
        draws=24,
        reference=copy.deepcopy(model),
        autocast=autocast,
    )
    run = rmm(model, ratio=2)
    check(model, run)
    for name, parameter in model.named_parameters():
        for factor in WRONG[autocast or torch.float32]:
            with pytest.raises(AssertionError, match=f"{name} (is biased|is not exact|does not)"):
                check(model, spoiled(run, parameter, factor))


def test_the_sweep_catches_a_fault_in_a_gradient_far_smaller_than_the_others():
    model, batch = architectures.build("convnext")
    run = rmm(model, ratio=1.25)
    # A layer scale of 1e-6 shrinks these gradients, so that the others' rounding would hide them.
    names = [name for name, _ in model.named_parameters() if "1.layers.0.pwconv" in name]
    assert len(names) == 4
    for name, factor in zip(names, (0.97, 1.03, 0, 0), strict=True):
        evidence = architectures.judge(
            model, spoiled(run, model.get_parameter(name), factor), batch
        )
        assert evidence[name].fault.startswith("biased"), name


@both_types
def test_close_allows_for_rounding_and_no_more(dtype):
    exact = randn(32, 16, dtype=torch.float64)
    rounded = exact.to(dtype)
    assert close(exact, rounded)
    for factor in (*WRONG[dtype], float("nan"), float("inf")):
        assert not close(factor * rounded, rounded)


def test_draws_too_noisy_to_show_a_wrong_scale_do_not_pass():
    exact = randn(4, 4)
    with pytest.raises(AssertionError, match="too noisy"):
        assert_unbiased(exact + randn(60, 4, 4), exact)
    assert_unbiased(lambda: exact + randn(4, 4), exact)


def test_a_bias_across_the_gradient_is_caught():
    exact = torch.eye(8, device=DEVICE)
    samples = exact + 0.05 * randn(100, 8, 8)
    assert Evidence(exact.dtype).add(samples, exact).fault is None
    assert Evidence(exact.dtype).add(samples + 0.1 * exact.flip(0), exact).fault.startswith("bias")
