import copy

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy, Reason
from tests.support.interfaces import gradients, rmm
from tests.support.models import (
    DEVICE,
    Stack,
    after_a_break,
    loss_fn,
    mlp,
    randn,
    rng_state,
    weights_of,
)
from tests.support.statistics import noisy_names


@pytest.mark.parametrize(
    "tool",
    [
        rmm_fx.explain,
        lambda model, x: rmm_fx.gradient_noise(model, loss_fn, [x]),
        lambda model, x: rmm_fx.calibrate(model, loss_fn, [x]),
    ],
)
def test_a_diagnostic_leaves_everything_as_it_was(tool):
    model, x = nn.Sequential(*mlp(dropout=0.5), nn.BatchNorm1d(16)).to(DEVICE), randn(128, 16)
    gradients(model, model, x)
    model[1].bias.grad = None

    def state():
        return copy.deepcopy(
            [model.state_dict(), [p.grad for p in model.parameters()], rng_state()]
        )

    before = state()
    with torch.no_grad():
        tool(model, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_the_table_has_a_row_for_each_layer_then_totals():
    model = mlp()
    model[1].requires_grad_(False)
    report = rmm_fx.explain(model, randn(400, 16, requires_grad=True), policy=Policy(ratio=5))
    sketched, frozen = report.layers
    assert (sketched.name, sketched.shape, sketched.rows_kept, sketched.ratio) == (
        "4",
        (16, 32),
        80,
        5,
    )
    assert sketched.bytes_freed == pytest.approx(400 * 31 * 4, rel=0.01)
    assert (frozen.name, frozen.sketch, frozen.reason) == ("1", "exact", Reason.FROZEN)
    for text in ("16 x 32", "importance", "80 / 400", "48.3 KiB", "frozen", "against Inductor's"):
        assert text in str(report)


def test_importance_on_an_input_that_cannot_be_rebuilt_says_so():
    layer = rmm_fx.explain(mlp(nn.ReLU), randn(128, 16), policy=Policy("importance")).layers[1]
    assert (layer.sketch, layer.reason, layer.bytes_freed) == ("importance", Reason.INPUT_KEPT, 0)


def test_many_calls_do_not_use_up_dynamos_recompiles():
    model, x = Stack(2, after_a_break), randn(128, 16)
    for ratio in range(2, 12):
        report = rmm_fx.explain(model, x, policy=Policy(ratio=ratio))
        assert [layer.name for layer in report.layers if layer.ratio == ratio] == [
            "layers.0.up",
            "layers.0.down",
            "layers.1.up",
            "layers.1.down",
        ]
    counters.clear()
    assert noisy_names(model, rmm(model), x) == weights_of(model)


@pytest.mark.parametrize("name", ["roberta", "llama"])
def test_a_transformer_saves_at_most_seven_tenths(name):
    model, batch = architectures.build(
        name, DEVICE, hidden_size=256, intermediate_size=1024, head_dim=64
    )
    assert rmm_fx.explain(model, **batch).saved_share <= 0.7


@pytest.mark.parametrize("sketch", ["importance", "countsketch"])
def test_a_rank_as_large_as_the_input_saves_no_more_bytes(sketch):
    model = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 16)).to(DEVICE)
    assert rmm_fx.explain(model, randn(256, 16), policy=Policy(sketch, rank=16)).saved_share < 1


def test_on_the_meta_device_a_batch_may_be_larger_than_the_machine():
    with torch.device("meta"):
        model = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        report = rmm_fx.explain(model, torch.randn(2**34, 16))
    assert report.peak_bytes > report.saved_bytes > 2**40
    assert "Predicted peak" in str(report)


def test_it_leads_with_the_peak_and_has_one_row_for_like_blocks():
    model, policy = Stack(5, width=32), Policy(layers={"layers.3.up": {"sketch": "exact"}})
    report = rmm_fx.explain(model, randn(512, 32), policy=policy)
    lines = str(report).splitlines()
    assert lines[0].startswith("Predicted peak")
    names = [line.split()[0] for line in lines if line.startswith("layers.")]
    assert names[:3] == ["layers.{0-2,4}.up", "layers.{0-4}.down", "layers.3.up"]
    assert 0 < report.peak.activations + report.peak.gradients < report.peak_bytes
    assert report.peak.activations <= report.saved_bytes
    assert report.peak_bytes < report.inductor_peak_bytes
    assert "eval mode" not in str(report)
    assert "eval mode" in str(rmm_fx.explain(model.eval(), randn(512, 32)))


@pytest.mark.real_costs
def test_a_language_model_far_larger_than_the_machine():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.empty(512, 2048, dtype=torch.long)
    report = rmm_fx.explain(
        model.bfloat16(), ids, labels=ids, use_cache=False, policy=Policy(bits=4)
    )
    logits = 2 * ids.numel() * config.vocab_size
    assert report.heads[0].reason is None
    assert {tensor.bits for tensor in report.rounded} >= {4, 8}
    assert 100 * 2**30 < report.peak_bytes < report.inductor_peak_bytes / 2
    # Attention's scores, which a GPU never holds, would be twice the size of the logits.
    assert 3 * logits < report.inductor_peak_bytes < 5 * logits
