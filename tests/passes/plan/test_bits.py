"""`bits`: which activations are rounded, how far, and what that does to the gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rmm_fx
from benchmarks import architectures
from rmm_fx import Policy
from rmm_fx.diagnostics.memory import saved_bytes
from rmm_fx.passes.plan.decisions import Round
from tests.support.interfaces import gradients, rmm, through_functorch, warnings_over_steps
from tests.support.models import DEVICE, Custom, Stack, mlp, randn
from tests.support.statistics import close, noisy_names

EXACT_ROWS = {"max_noise": 0}


def worst_error(model, run, x, reference=None):
    """The output must be exact."""
    wanted, found = (
        gradients(model, model if reference is None else reference, x, 1),
        gradients(model, run, x, 1),
    )
    assert close(found.pop("output"), wanted["output"])
    return max(float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in found)


@pytest.mark.parametrize(("bits", "share", "most"), [(8, 0.3, 0.02), (4, 0.17, 0.3)])
@pytest.mark.parametrize("interface", [rmm, through_functorch])
def test_it_saves_what_explain_says_and_the_gradients_are_close(bits, share, most, interface):
    model, x = Stack(width=64), randn(512, 64, requires_grad=True)
    run = interface(model, bits=bits, **EXACT_ROWS)
    assert 1e-4 < worst_error(model, run, x) < most
    report, plain = (rmm_fx.explain(model, x, policy=Policy(bits=b)) for b in (bits, None))
    assert report.saved_bytes < share * plain.saved_bytes
    assert report.peak_bytes < plain.peak_bytes
    assert f"Tensors in {bits} bits: 6" in str(report)
    if interface is rmm:
        assert saved_bytes(model, lambda: run(x)) == pytest.approx(report.saved_bytes, rel=0.01)


# How the result of a frozen layer is used, and the bits that it is then saved in.
ROLES = {
    "gelu": (lambda m, h: functional.gelu(h) @ m.w, 4),
    "silu": (lambda m, h: functional.silu(h) @ m.w, 4),
    "layer norm": (lambda m, h: functional.layer_norm(h, [16]) @ m.w, 4),
    "rms norm": (lambda m, h: functional.rms_norm(h, [16], eps=1e-6) @ m.w, 4),
    "leaky relu": (lambda m, h: functional.leaky_relu(h * h - 1) @ m.w, 4),
    "product of activations": (lambda m, h: (y := h.view(4, -1, 16)) @ y.mT, 8),
    "divisor": (lambda m, h: (1 / h) @ m.w, None),
    "logarithm": (lambda m, h: h.abs().log() @ m.w, None),
    "sine": (lambda m, h: (100 * h).sin() @ m.w, None),
    "log-sum-exp": (lambda m, h: h.logsumexp(1), None),
    "error against a target": (lambda m, h: (h - h.detach().roll(1, 0)).square().sum(1), None),
}


@pytest.mark.parametrize("name", ROLES)
def test_a_tensors_role_decides_its_width(capture, name):
    use, bits = ROLES[name]
    model = Custom(lambda m, x: use(m, m.layer(x))).requires_grad_(False)
    plan = capture(model, randn(1024, 16, requires_grad=True), bits=4, **EXACT_ROWS).plan
    widths = {how.packing.bits for how in plan.treatments.values() if isinstance(how, Round)}
    assert widths - {1} == ({bits} if bits else set())


def attending(m, x, dropout=0.0, mask=None):
    q, k, v = (m.layer(x * scale).view(2, 1, -1, 16) for scale in (1, 2, -1))
    return functional.scaled_dot_product_attention(q, k, v, mask, dropout).flatten(0, 2) @ m.w


def test_attention_with_scores_in_the_hundreds_does_not_blow_up():
    model = Custom(attending)
    assert worst_error(model, rmm(model, bits=4, **EXACT_ROWS), 10 * randn(128, 16)) < 1


@pytest.mark.parametrize("checkpointing", [False, True])
def test_attention_never_reads_anything_made_from_4_bits(checkpointing):
    model, batch = architectures.build("llama", DEVICE, num_hidden_layers=1)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    rounded = rmm_fx.explain(model, **batch, policy=Policy(bits=4)).rounded
    widths = [(tensor.name.rpartition(".")[2], tensor.bits) for tensor in rounded]
    if checkpointing:
        assert ("embed_tokens", 8) in widths
    else:
        assert [bits for name, bits in widths if name in ("self_attn", "v_proj")] == [8, 8]
        assert {bits for name, bits in widths if name in ("gate_proj", "up_proj")} == {4}


def masked_then_dropped(m, x, mask):
    return functional.dropout(m.layer(x).masked_fill(mask[:, :16], 0), 0.5) @ m.w


@pytest.mark.parametrize(
    "inner", [masked_then_dropped, lambda m, x, mask: attending(m, x, 0.2, mask[:64] | mask[64:])]
)
def test_a_mask_ahead_of_a_recomputed_dropout_leaves_its_draw_alone(inner):
    def outer(m, x):
        return checkpoint(inner, m, x, x.detach().repeat(1, 4).cumsum(1) > -1, use_reentrant=False)

    model, x = Custom(outer), randn(128, 16)
    reference = torch.compile(model, backend="aot_eager")
    assert worst_error(model, rmm(model, sketch="exact", **EXACT_ROWS), x, reference) < 1e-4


def test_rows_of_zeros_ahead_of_a_norm_in_four_dimensions():
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.RMSNorm(32, 1e-6), nn.Linear(32, 32))
    x = randn(4, 16, 16, 32)
    x[:, :, -1] = 0
    assert worst_error(model.to(DEVICE), rmm(model, bits=4, **EXACT_ROWS), x) < 0.2


@pytest.mark.filterwarnings("ignore:.*bits has no effect")
def test_an_empty_tensor():
    model = Custom(lambda m, x: functional.gelu(x * m.w[0]))
    assert not gradients(model, rmm(model, bits=8), randn(2, 4, 0, 16))["w"].any()


def test_rules_cover_convolutions():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GELU(), nn.Conv2d(8, 8, 1)).to(DEVICE)
    policy = Policy(bits=4, layers={"2": {"bits": 8}})
    report = rmm_fx.explain(model, randn(2, 3, 32, 32), policy=policy)
    assert {tensor.bits for tensor in report.rounded} == {8}


def test_dropout_draws_the_same_masks_as_with_no_rounding():
    model, x = Stack(2, width=64, dropout=0.3), randn(256, 64)
    reference = rmm(model, sketch="exact", **EXACT_ROWS)
    assert 1e-4 < worst_error(model, rmm(model, bits=4, **EXACT_ROWS), x, reference) < 0.3


def test_a_relus_mask_is_exact_though_its_input_is_rounded():
    model = Custom(lambda m, x: m.layer(x).relu() @ m.w)
    assert noisy_names(model, rmm(model, bits=4, sketch="exact"), randn(256, 16)) == {
        "w",
        "layer.weight",
    }


def test_masks_take_one_bit_by_default_and_exactly():
    model, x = mlp(width=20, dropout=0.5), randn(256, 20)
    (mask,) = rmm_fx.explain(model, x, policy=Policy(**EXACT_ROWS)).rounded
    assert (mask.bits, mask.bytes_freed) == (1, 256 * 35)
    assert worst_error(model, rmm(model, **EXACT_ROWS), x) < 1e-5


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_gradients(value):
    model, x = Custom(lambda m, x: m.layer(x).nan_to_num(0, 0, 0)), randn(256, 16)
    x[7, 3] = value
    found = gradients(model, rmm(model, bits=4, sketch="exact"), x)
    assert not found["layer.weight"].isfinite().all()


def test_odd_widths_and_varying_shapes_take_no_more_graphs():
    def mixing(m, x):
        hidden = functional.gelu(m.layer(x))
        return functional.dropout(hidden @ hidden.mT, 0.2) @ hidden

    model = Custom(mixing, nn.Linear(37, 45))
    run = rmm(model, dynamic=True, bits=4, **EXACT_ROWS)
    assert worst_error(model, run, randn(3, 50, 37)) < 0.3
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 64, 131):
            assert worst_error(model, run, randn(5, length, 37)) < 0.3


@pytest.mark.parametrize("options", [{"ratio": 4}, {"sketch": "countsketch"}, {"max_noise": 0.05}])
def test_beside_a_sketch_and_under_autocast(options):
    model, x = Stack(2, width=64), randn(512, 64)
    with torch.autocast(DEVICE, torch.bfloat16):
        run, plain = rmm(model, bits=8, **options), rmm(model, **options)
        assert worst_error(model, run, x) < 1.2 * worst_error(model, plain, x) + 0.02
        assert saved_bytes(model, lambda: run(x)) < 0.75 * saved_bytes(model, lambda: plain(x))


@pytest.mark.slow
def test_a_budget_counts_the_rounded_bytes():
    model, x = Stack(8, width=32), randn(4096, 32)
    loose, tight = (
        rmm_fx.explain(model, x, policy=Policy(bits=4, memory_budget=s)) for s in (0.2, 0.09)
    )
    assert not loose.recomputed
    assert loose.saved_share > 0.09 >= tight.saved_share


@pytest.mark.parametrize("frozen", [False, True])
def test_rules_are_obeyed_block_by_block(frozen):
    model, x = Stack(3, width=64).requires_grad_(not frozen), randn(512, 64, requires_grad=True)
    rules = {"layers.0": {"bits": 8}, "layers.1": {"bits": False}}
    for block in model.layers:
        options = {"compiler": "aot_eager", "bits": 4, "layers": rules, **EXACT_ROWS}
        block.compile(backend="rmm", options=options)
    model(x).sum().backward()
    eight, whole, four = (saved_bytes(model, lambda b=block: b(x)) for block in model.layers)
    assert (eight / whole, four / whole) == pytest.approx((0.27, 0.15), abs=0.02)


def test_the_user_is_told_if_nothing_can_be_rounded():
    model = Custom(lambda m, x: m.layer(x).sin()).requires_grad_(False)
    (message,) = warnings_over_steps(model, rmm(model, bits=4))
    assert "bits has no effect" in message


@pytest.mark.parametrize("policy", [Policy(bits=8), Policy(layers={"1": {"bits": 4}})])
def test_apply_refuses_it(policy):
    with pytest.raises(ValueError, match="apply cannot round"):
        rmm_fx.apply(torch.fx.symbolic_trace(mlp()), policy)


def test_with_inductor():
    model, x = mlp(width=48, dropout=0.2), randn(200, 48)
    with torch._inductor.config.patch(fallback_random=True):
        run = rmm(model, compiler="inductor", bits=4, **EXACT_ROWS)
        assert 1e-3 < worst_error(model, run, x) < 0.3
