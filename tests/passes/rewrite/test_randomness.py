"""Seeds: across steps, repeated passes, checkpoints and torch's own memory budget."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rmm_fx
from rmm_fx._torch import operator_name
from rmm_fx.diagnostics.memory import saved_bytes
from tests.support.interfaces import gradients, rmm
from tests.support.models import (
    DEVICE,
    Block,
    Custom,
    Stack,
    checkpointed,
    mlp,
    randn,
    rng_state,
    weights_of,
)
from tests.support.statistics import assert_right_under_dropout, assert_sketches, close

both_kinds = pytest.mark.parametrize("sketch", ["importance", "countsketch"])


@both_kinds
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_each_backward_has_its_own_forwards_draw(sketch, dropout):
    model, x = mlp(dropout=dropout), randn(128, 16)
    compiled, weight = rmm(model, sketch=sketch), model[1].weight

    def gradient(loss):
        return torch.autograd.grad(loss, weight, retain_graph=True)[0]

    torch.manual_seed(1)
    alone = [gradient(compiled(x).square().sum()) for _ in range(2)]
    torch.manual_seed(1)
    first, second = compiled(x).square().sum(), compiled(x).square().sum()
    assert not close(*alone)
    torch.testing.assert_close(
        [gradient(second), gradient(first), gradient(first)], [alone[1], alone[0], alone[0]]
    )


@both_kinds
def test_accumulated_micro_batches_draw_independently(sketch):
    model, x = mlp(), randn(128, 16)
    compiled = rmm(model, sketch=sketch)
    exact = gradients(model, model, x)["4.weight"]
    single = torch.stack([gradients(model, compiled, x)["4.weight"] - exact for _ in range(400)])
    # Over 16 independent draws the variance of a mean is 16 times less; repeats would leave it.
    ratio = (
        single.square().sum((1, 2)).mean()
        / single.view(25, 16, *exact.shape).mean(1).square().sum((1, 2)).mean()
    )
    assert 8 < ratio < 32


def test_a_run_repeats_from_a_saved_generator_state():
    model, x = mlp(), randn(128, 16)
    compiled = rmm(model)
    gradients(model, compiled, x)
    state = rng_state()
    first = gradients(model, compiled, x)
    (torch.cuda if DEVICE == "cuda" else torch).set_rng_state(state)
    torch.testing.assert_close(gradients(model, compiled, x), first)


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints_with_dropout(sketch, reentrant, inside):
    wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    model, x = Stack(2, wrap, dropout=0.3), randn(384, 16)
    if inside:
        run = rmm(model, sketch=sketch)
        report = rmm_fx.explain(model, x.requires_grad_(), policy=rmm_fx.Policy(sketch))
        assert report.saved_bytes <= report.inductor_saved_bytes + 8
    else:
        blocks = [rmm(block, sketch=sketch) for block in model.layers]

        def run(x):
            return wrap(blocks[1], wrap(blocks[0], x))

    assert_right_under_dropout(model, run, model, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_does_not_shift_the_masks_of_eager_dropout_after_it(reentrant):
    model, x = Block().to(DEVICE), randn(128, 16, requires_grad=True)
    compiled = rmm(model)
    for _ in range(3):
        output = checkpoint(
            lambda x: nn.functional.dropout(compiled(x), 0.5), x, use_reentrant=reentrant
        )
        model.zero_grad()
        output.sum().backward()
        torch.testing.assert_close(model.down.bias.grad, 2.0 * (output != 0).sum(0))


@both_kinds
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
def test_checkpoints_without_dropout_draw_anew(sketch, reentrant, preserve):
    model = mlp()
    run = functools.partial(
        checkpoint, rmm(model, sketch=sketch), use_reentrant=reentrant, preserve_rng_state=preserve
    )
    assert_sketches(model, run, randn(512, 16), weights_of(model), draws=60)


def test_inductor_draws_the_same_masks_inside_a_checkpoint():
    """The reference has no checkpoint: in one, torch 2.16 makes its seeds by another route."""
    model, x = Stack(1, checkpointed, dropout=0.3), randn(128, 16)
    ours, theirs = rmm(model, compiler="inductor"), torch.compile(model)
    assert_right_under_dropout(model, ours, torch.compile(model.layers[0]), x)
    x.requires_grad_()
    assert saved_bytes(model, lambda: ours(x)) <= saved_bytes(model, lambda: theirs(x)) + 8


@both_kinds
@pytest.mark.parametrize("budget", [0.0, 0.005, 0.5])
def test_torchs_memory_budget(sketch, budget):
    model = Stack(2, dropout=0.3)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_right_under_dropout(model, rmm(model, sketch=sketch), model, randn(384, 16))


def test_torchs_budget_of_zero_keeps_inductors_dropout_seed():
    model, x = Stack(1, dropout=0.3), randn(128, 16)
    reference = torch.compile(model)
    gradients(model, reference, x)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_right_under_dropout(model, rmm(model, compiler="inductor"), reference, x)


def rows_drawn(model, run, x):
    """For a diagonal `x`, a row that was not drawn leaves its column of the gradient zero."""
    model.zero_grad()
    run(x).sum().backward()
    return model.layer.weight.grad.any(0).tolist()


def on_one_hot_rows(function):
    model = Custom(function, nn.Linear(256, 4))
    return model, rmm(model, sketch="importance", center=False), torch.eye(256, device=DEVICE)


def test_seeding_at_each_step_repeats_a_draw_only_for_the_same_data():
    model, compiled, x = on_one_hot_rows(lambda m, x: m.layer(x))

    def seeded(x):
        torch.manual_seed(0)
        return rows_drawn(model, compiled, x)

    assert seeded(x) == seeded(x.clone())
    assert len({tuple(seeded(scale * x)) for scale in range(1, 9)}) > 2


def test_dropout_on_an_empty_tensor_does_not_stop_the_draws_from_changing():
    model, compiled, x = on_one_hot_rows(
        lambda m, x: m.layer(x) + nn.functional.dropout(x[:0], 0.5).sum()
    )
    assert len({tuple(rows_drawn(model, compiled, x)) for _ in range(8)}) > 2


def test_each_device_of_a_graph_has_its_own_seed(capture):
    class TwoDevices(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16, device="meta")

        def forward(self, both):
            return self.first(both[0]), self.second(both[1])

    both = torch.randn(256, 16), torch.empty(256, 16, device="meta")
    forward = capture(TwoDevices(), both, sketch="importance").forward
    seeds = [node for node in forward.graph.nodes if operator_name(node) == "rmm_fx::seed"]
    assert {node.meta["val"].device.type for node in seeds} == {"cpu", "meta"}
