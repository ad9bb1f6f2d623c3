"""The operator that takes a head and its cross-entropy in chunks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from rmm_fx.diagnostics.memory import peak_bytes
from rmm_fx.operators.logits import CrossEntropy, Logits
from tests.support.heads import assert_equal_to_rounding
from tests.support.models import DEVICE

TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def device():
    return DEVICE


def problem(rows, classes=50, widths=(8,), ignored=0.3):
    hiddens = [torch.randn(rows, width) for width in widths]
    weights = [torch.randn(classes, width) / 2 for width in widths]
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    return hiddens, weights, labels


def in_chunks(hiddens, weights, labels, bias=None, cap=None, chunk_rows=16, **options):
    return Logits(hiddens, weights, bias, cap).loss(
        CrossEntropy(None, labels, **options), chunk_rows
    )


def whole(hiddens, weights, labels, bias=None, cap=None, **options):
    logits = sum(x @ w.T for x, w in zip(hiddens, weights, strict=True))
    logits = logits if bias is None else logits + bias
    return functional.cross_entropy(
        logits if cap is None else cap * logits.tanh(), labels, **options
    )


def assert_as_torch(device, dtype, rows, classes, widths, extras, reduction, chunk_rows):
    """Against fp64 on the same rounded inputs."""
    hiddens, weights, labels = problem(rows, classes, widths)
    labels[0] = classes - 1
    inputs = [tensor.to(dtype) for tensor in (*hiddens, *weights, torch.randn(classes))]
    fixed = {"cap": torch.tensor(3.0), "weight": torch.rand(classes) + 0.1}
    grad = torch.randn(rows if reduction == "none" else ())

    def results(function, device, dtype, **more):
        *terms, bias = leaves = [t.to(dtype).to(device).detach().requires_grad_() for t in inputs]
        wide = torch.promote_types(dtype, torch.float32)
        loss = function(
            *(terms[: len(widths)], terms[len(widths) :], labels.to(device)),
            bias if "bias" in extras else None,
            **{key: value.to(device, wide) for key, value in fixed.items() if key in extras},
            label_smoothing=0.1 * ("smoothing" in extras),
            reduction=reduction,
            **more,
        )
        used = leaves if "bias" in extras else terms
        found = torch.autograd.grad(loss, used, grad.to(device, wide))
        return [tensor.detach().cpu().double() for tensor in (loss, *found)]

    found = results(in_chunks, device, dtype, chunk_rows=chunk_rows)
    assert_equal_to_rounding(found, results(whole, "cpu", torch.float64), dtype)


EXTRAS = ["bias", "cap", "weight", "smoothing"]


@settings(max_examples=60)
@given(
    dtype=st.sampled_from([*TYPES, torch.float64]),
    rows=st.integers(8, 70),
    classes=st.integers(20, 70),
    widths=st.sampled_from([(8,), (1,), (7, 2)]),
    extras=st.sets(st.sampled_from(EXTRAS)),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    chunk_rows=st.integers(1, 80),
)
def test_any_head_and_loss_are_as_in_torch(**case):
    torch.manual_seed(case["rows"])
    assert_as_torch(DEVICE, **case)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("extras", [[], ["smoothing"], ["cap"], EXTRAS])
def test_a_vocabulary_of_several_blocks(device, dtype, extras):
    assert_as_torch(device, dtype, 6, 8192 + 77, (8,), extras, "none" if extras else "mean", 2)


def leaves(rows, dtype=torch.float32, **keywords):
    (hidden,), (weight,), labels = problem(rows, **keywords)
    hidden, weight = (t.to(DEVICE, dtype).requires_grad_() for t in (hidden, weight))
    return hidden, weight, labels.to(DEVICE)


@pytest.mark.parametrize("rows", [0, 20])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_no_label_at_all_it_is_as_in_torch(rows, reduction):
    hidden, weight, labels = leaves(rows, ignored=1)
    found, wanted = (f([hidden], [weight], labels, reduction=reduction) for f in (in_chunks, whole))
    torch.testing.assert_close(found, wanted, equal_nan=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), [hidden, weight]) for loss in (found, wanted))
    )


@pytest.mark.parametrize("label", [50, -1])
@pytest.mark.parametrize("function", [in_chunks, whole])
def test_a_label_out_of_range_is_torchs_error(function, label):
    hiddens, weights, labels = problem(20)
    labels[3] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        function(hiddens, weights, labels)


def test_a_class_may_be_the_ignored_index():
    hidden, weight, labels = leaves(40, classes=3, ignored=0)
    found, wanted = (f([hidden], [weight], labels, ignore_index=0) for f in (in_chunks, whole))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_in_an_ignored_row_still_reaches_the_gradient(value):
    hidden, weight, labels = leaves(20)
    labels[3], hidden.data[3, 0] = -100, value
    loss = in_chunks([hidden], [weight], labels)
    assert loss.isfinite()
    assert not torch.autograd.grad(loss, weight)[0].isfinite().all()


def test_fp16_gradients_neither_underflow_nor_overflow_before_the_loss_scale_is_known():
    hidden, weight, labels = leaves(512, torch.float16, classes=4096, ignored=0)
    hidden.data *= 20
    weight.data /= 100
    found = torch.autograd.grad(2**12 * in_chunks([hidden], [weight], labels), weight)[0]
    wide = weight.double()
    wanted = torch.autograd.grad(2**12 * whole([hidden.double()], [wide], labels), wide)[0]
    # These rows come from probabilities alone, which over the count are below fp16's range.
    unlabelled = torch.bincount(labels, minlength=4096) == 0
    assert_equal_to_rounding([found[unlabelled].double()], [wanted[unlabelled]], torch.float16)
    assert_equal_to_rounding([found.double()], [wanted], torch.float16)


def test_many_chunks_in_bf16_are_summed_in_fp32():
    hidden, weight, labels = leaves(1, torch.bfloat16, ignored=0)
    hidden, labels = hidden.expand(1000, -1), labels.expand(1000)
    found, wanted = (
        torch.autograd.grad(in_chunks([hidden], [weight], labels, chunk_rows=rows), weight)
        for rows in (1, 1000)
    )
    assert_equal_to_rounding(found, wanted, torch.bfloat16)


def test_ignored_rows_and_frozen_weights_cost_no_flops(monkeypatch):
    from rmm_fx.operators import loss
    from rmm_fx.operators.chunks import head_in_chunks

    monkeypatch.setattr(loss, "head_in_chunks", head_in_chunks._init_fn)

    def flops(live, frozen):
        hidden, weight, labels = leaves(64, ignored=0)
        labels[live:] = -100
        with FlopCounterMode(display=False) as counter:
            in_chunks([hidden], [weight.requires_grad_(not frozen)], labels, chunk_rows=64)
        return counter.get_total_flops()

    assert [flops(64, False), flops(16, False), flops(16, True)] == [
        2 * 8 * 50 * count for count in (3 * 64, 3 * 16, 2 * 16)
    ]


def test_ten_times_the_rows_take_no_more_scratch():
    def scratch(rows):
        hidden, weight, labels = leaves(rows, classes=8192, widths=(16,), ignored=0)
        peak = peak_bytes(
            lambda: in_chunks([hidden], [weight], labels, chunk_rows=64), hidden.device
        )
        return peak - hidden.nbytes - weight.nbytes

    # Each row also has a label, a factor and a loss.
    assert scratch(1280) <= scratch(128) + 1280 * 64
    assert scratch(128) < 1.3 * 64 * 8192 * 4
