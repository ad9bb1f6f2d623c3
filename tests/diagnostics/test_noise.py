"""`gradient_noise` and `calibrate`."""

import json

import pytest
import torch
from torch import nn

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy
from tests.support.interfaces import rmm
from tests.support.models import DEVICE, Stack, after_a_break, loss_fn, mlp, randn
from tests.support.statistics import noisy_names


@pytest.mark.parametrize(
    "policy",
    [
        Policy(),
        Policy("gaussian", center=False),
        pytest.param(Policy(rank=4), marks=pytest.mark.slow),
    ],
)
def test_agrees_with_repeated_compiled_passes(policy):
    model, batch = architectures.build("t5", DEVICE)
    model.eval()
    report = rmm_fx.gradient_noise(model, lambda m, b: m(**b).loss, [batch], policy)
    sketched = [layer for layer in report.layers if layer.sketch != "exact"]
    weights = [model.get_submodule(layer.name).weight for layer in sketched]
    compiled = rmm(model, policy=policy, min_rows=64)
    samples = [torch.autograd.grad(compiled(**batch).loss, weights) for _ in range(64)]
    assert len(sketched) == 16
    for layer, column in zip(sketched, zip(*samples, strict=True), strict=True):
        assert layer.sketch_variance == pytest.approx(
            torch.stack(column).var(0).sum().item(), rel=0.2
        )


def test_the_formulas():
    model, batches = nn.Linear(16, 8, bias=False).to(DEVICE), [randn(200, 16) for _ in range(3)]
    report = rmm_fx.gradient_noise(
        model, lambda m, x: m(x).square().sum() / 2, batches, Policy("gaussian", center=False)
    )
    pairs = [(x, model(x).detach()) for x in batches]
    exact = torch.stack([y.T @ x for x, y in pairs])
    signal = exact.square().sum((1, 2))
    total = torch.stack([x.square().sum() * y.square().sum() for x, y in pairs])
    diagonal = torch.stack([(x.square().sum(1) * y.square().sum(1)).sum() for x, y in pairs])
    (layer,) = report.layers
    assert layer.minibatch_variance == pytest.approx(
        ((200 * diagonal - signal) / 199).mean().item(), rel=1e-4
    )
    assert layer.between_batch_variance == pytest.approx(exact.var(0).sum().item(), rel=1e-3)
    assert layer.alpha == pytest.approx((signal / total).mean().item(), rel=1e-4)
    assert layer.sketch_variance == pytest.approx(((total + signal) / 64).mean().item(), rel=0.1)
    assert layer.scaled_noise < layer.bound
    assert json.loads(json.dumps(report.to_dict()))[""]["noise"] == layer.noise
    assert "minibatch var" in str(report)


def test_blocks_that_would_share_a_graph_are_measured_apart():
    model, batches = Stack(2), [randn(128, 16), randn(96, 16), randn(200, 16)]
    whole = rmm_fx.gradient_noise(model, loss_fn, batches)
    model.call = after_a_break
    broken = rmm_fx.gradient_noise(model, loss_fn, iter(batches))
    assert [layer.name for layer in broken.layers] == [
        "layers.0.up",
        "layers.0.down",
        "layers.1.up",
        "layers.1.down",
    ]
    assert [layer.noise for layer in broken.layers] == pytest.approx(
        [layer.noise for layer in whole.layers], rel=1e-3
    )


def test_calibrate_meets_the_limit_and_uses_the_room_it_has(tmp_path, capsys):
    model, batches = Stack(2, width=32), [randn(2048, 32) for _ in range(2)]
    ratios = []
    for limit in (0, 1.5, 100):
        policy = rmm_fx.calibrate(model, loss_fn, batches, max_noise=limit)
        layers = rmm_fx.gradient_noise(model, loss_fn, batches, policy).layers
        assert all(layer.noise <= limit for layer in layers)
        assert rmm_fx.explain(model, batches[0], policy=policy).saved_share < 0.6
        ratios.append({layer.ratio for layer in layers})
    assert ratios[0] == {1}
    assert 1 < min(ratios[1]) <= max(ratios[1]) < 16
    assert ratios[2] == {16}
    assert "calibrating" in capsys.readouterr().err
    policy.save(tmp_path / "calibrated.toml")
    assert '[layers."layers.0.up"]' in (tmp_path / "calibrated.toml").read_text()
    assert len(noisy_names(model, rmm(model, policy=tmp_path / "calibrated.toml"), batches[0])) == 4


def test_calibrate_keeps_a_rule_from_reaching_an_exact_layer_inside_its_module():
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(128, 128)
            self.narrow = nn.Linear(8, 128)

        def forward(self, x):
            return super().forward(x) + self.narrow(x[:, :8].tanh())

    model, batches = nn.Sequential(Adapted()).to(DEVICE), [randn(1024, 128)]
    policy = rmm_fx.calibrate(model, loss_fn, batches, max_noise=100, progress=False)
    layers = rmm_fx.gradient_noise(model, loss_fn, batches, policy).layers
    assert {layer.name: layer.ratio for layer in layers} == {"0": 16, "0.narrow": 1}


def test_a_calibrated_policy_outlasts_inputs_of_low_rank():
    model, spread = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 1024)).to(DEVICE), randn(2, 256)
    young = randn(1024, 2) @ spread + 0.01 * randn(1024, 256)
    grown = randn(1024, 2) @ spread + 0.5 * randn(1024, 256)
    target = randn(1024, 1024)

    def loss(model, x):
        return (model(x) * target).sum()

    policy = rmm_fx.calibrate(model, loss, [young], max_noise=0.25, progress=False)
    (layer,) = rmm_fx.gradient_noise(model, loss, [grown], policy).layers
    assert 0 < layer.noise <= 0.25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: rmm_fx.gradient_noise(m, loss_fn, []), "batches is empty"),
        (lambda m, x: rmm_fx.gradient_noise(m, loss_fn, {"x": x}), "list of batches"),
        (lambda m, x: rmm_fx.gradient_noise(m, lambda m, x: m(x), [x]), "scalar"),
        (lambda m, x: rmm_fx.gradient_noise(m, loss_fn, [x / 0]), "not finite"),
        (lambda m, x: rmm_fx.gradient_noise(m[0], loss_fn, [x]), "no linear layer"),
        (lambda m, x: rmm_fx.calibrate(m, loss_fn, [x], max_noise=-1), "max_noise"),
        (lambda m, x: rmm_fx.explain(m.forward, x), "nn.Module"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(mlp(), randn(128, 16))
