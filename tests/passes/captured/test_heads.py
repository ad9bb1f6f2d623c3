"""The pass that takes a head's logits out of the graph: each spelling, and each near miss."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rmm_fx
from rmm_fx import HeadReason, Policy
from rmm_fx.diagnostics.memory import peak_bytes
from rmm_fx.passes.captured import choose_heads
from tests.support.costs import pretend_that_chunks_pay
from tests.support.heads import (
    WORDS,
    Language,
    assert_as_in_eager,
    assert_equal_to_rounding,
    batch,
    chunks_pay,  # noqa: F401
    exactly,
    flat_loss,
    is_unread,
    parameter_gradients,
    plain_ending,
)
from tests.support.interfaces import rmm
from tests.support.models import DEVICE

pytestmark = pytest.mark.usefixtures("chunks_pay")


def with_logits(make, **options):
    def ending(model, hidden, labels):
        logits = make(model, hidden)
        return flat_loss(logits, labels, **options), logits

    return ending


def with_loss(loss):
    def ending(model, hidden, labels):
        logits = model.head(hidden)
        return loss(model, logits, labels), logits

    return ending


def scaled_in_place(model, hidden):
    logits = model.head(hidden)
    logits /= 4
    return logits.mul_(model.temperature)


def auxiliary(model, hidden, labels):
    loss, logits = plain_ending(model, hidden, labels)
    loss += 0.1 * hidden.square().mean()
    return loss, logits


def two_heads(model, hidden, labels):
    loss, logits = plain_ending(model, hidden, labels)
    return loss + flat_loss(hidden @ model.embedding.weight.T, labels.flip(0)), logits


def after_a_break(model, hidden, labels):
    logits = model.head(hidden)
    torch._dynamo.graph_break()
    return flat_loss(logits.float(), labels), logits


def two_views_averaged(model, hidden, labels):
    logits = model.head(hidden)
    mean = (logits[:2] + 3 * logits[2:]) / 4
    return flat_loss(mean, labels[:2]), mean


def bias_changed_afterwards(model, hidden, labels):
    prior = model.offsets.clone()
    logits = model.head(hidden) + prior
    prior.mul_(0.5)
    return flat_loss(logits, labels), logits


SPELLINGS = {
    "two views": two_views_averaged,
    "bias changed": bias_changed_afterwards,
    "matmul": with_logits(lambda m, h: h @ m.embedding.weight.T),
    "scaled": with_logits(lambda m, h: 0.5 * m.head(h) / m.temperature),
    "in place": with_logits(scaled_in_place),
    "capped": with_logits(lambda m, h: torch.tanh(m.head(h) / 2.0) * 2.0),
    "added bias": with_logits(lambda m, h: m.head(h) + m.offsets),
    "lora": with_logits(lambda m, h: m.up(m.down(h)) * 2 + m.head(h)),
    "smoothed sum": with_logits(lambda m, h: m.head(h), label_smoothing=0.1, reduction="sum"),
    "each row": with_logits(lambda m, h: m.head(h), reduction="none"),
    "weighted": with_loss(
        lambda m, z, y: nn.CrossEntropyLoss(m.class_weights)(z.flatten(0, 1), y.flatten())
    ),
    "shifted": with_loss(
        lambda m, z, y: flat_loss(z[..., :-1, :].contiguous(), y[:, 1:].contiguous())
    ),
    "transposed": with_loss(
        lambda m, z, y: functional.cross_entropy(z.transpose(1, 2), y, reduction="none")
    ),
    "last token": with_loss(lambda m, z, y: functional.cross_entropy(z[:, -1], y[:, -1].abs() % 9)),
    "detached": lambda m, h, y: (flat_loss(z := m.head(h), y), z.detach()),
    "auxiliary": auxiliary,
    "two heads": two_heads,
    "graph break": after_a_break,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_eagers_results_and_leaves_the_logits_unread(name):
    model = Language(SPELLINGS[name], bias=True)
    assert_as_in_eager(model, exactly(model), *batch())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tied_head(frozen):
    model = Language(tied=True)
    model.head.requires_grad_(not frozen)
    assert_as_in_eager(model, exactly(model), *batch())


def test_a_head_that_is_all_that_trains():
    model = Language().requires_grad_(False)
    model.head.requires_grad_()
    assert_as_in_eager(model, exactly(model), *batch())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits(dtype, autocast):
    model = Language(SPELLINGS["lora"], bias=True).to(torch.float32 if autocast else dtype)
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        assert_as_in_eager(model, exactly(model), *batch(), dtype=dtype)


def test_grad_scaler_takes_a_good_step_and_skips_an_overflow():
    model, inputs = Language(), batch()
    run, optimizer = exactly(model), torch.optim.SGD(model.parameters(), 1)
    for scale, steps in ((2.0**10, True), (2.0**40, False)):
        scaler, before = torch.amp.GradScaler(DEVICE, scale), model.head.weight.clone()
        with torch.autocast(DEVICE, torch.float16):
            loss = run(*inputs)[0]
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert before.equal(model.head.weight) != steps


def viewed_by_a_size(model, hidden, labels):
    logits = model.head(hidden.flatten(0, 1)).view(hidden.size()[:-1] + (WORDS,))  # noqa: RUF005
    return flat_loss(logits.view(logits.shape), labels), logits


def sized_by_the_logits(model, hidden, labels):
    logits = torch.tanh(model.head(hidden) / model.cap) * model.cap
    sequences, length, words = logits.shape
    flat = logits.view(sequences * length, words)
    loss = functional.cross_entropy(flat, labels.view(-1), label_smoothing=model.smoothing)
    return loss * logits.size(1), logits


@pytest.mark.parametrize("ending", [sized_by_the_logits, after_a_break, viewed_by_a_size])
@pytest.mark.parametrize("dynamic", [None, True])
def test_varying_lengths_take_no_more_graphs(ending, dynamic):
    model = Language(ending)
    model.cap, model.smoothing = 3.0, 0.1
    run = exactly(model, dynamic=dynamic)
    for length in (25, 30):
        assert_as_in_eager(model, run, *batch(length))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (2, 41):
            assert_as_in_eager(model, run, *batch(length))


def test_with_inductor_and_from_its_cache():
    model = Language(SPELLINGS["lora"], tied=True)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        run, inputs = exactly(model, compiler="inductor"), batch()
        loss, logits = run(*inputs)
        loss.backward()
        assert is_unread(logits)
        assert_equal_to_rounding([loss, logits], model(*inputs))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def aliased_and_changed(model, hidden, labels):
    logits = model.head(hidden)
    flat = logits.view(-1, WORDS)
    logits *= 2
    return functional.cross_entropy(flat, labels.view(-1)), logits


def used_after_a_break(change):
    def ending(model, hidden, labels):
        logits = model.head(hidden)
        torch._dynamo.graph_break()
        return flat_loss(change(logits), labels), logits

    return ending


def clamped_with_no_gradient(logits):
    with torch.no_grad():
        logits.clamp_(max=0.1)
    return logits


def soft_labels(model, logits, labels):
    return functional.cross_entropy(logits[0], model.offsets.softmax(1).expand(len(logits[0]), -1))


def viewed_and_read_after_a_break(model, hidden, labels):
    logits = model.head(hidden)
    torch._dynamo.graph_break()
    shifted = logits[:, :-1]
    torch._dynamo.graph_break()
    penalty = logits.logsumexp(-1).mean()
    return penalty + flat_loss(shifted.contiguous(), labels[:, 1:].contiguous()), logits[:, -1]


NEAR_MISSES = {
    "viewed and read after a break": (viewed_and_read_after_a_break, None),
    "rounded weight": (
        with_logits(lambda m, h: functional.linear(h, m.head.weight.to(torch.float8_e5m2).float())),
        HeadReason.NOT_FOUND,
    ),
    "returned transposed": (
        lambda m, h, y: (flat_loss(z := m.head(h), y), z.transpose(0, 1)),
        HeadReason.NOT_UNDERSTOOD,
    ),
    "z-loss": (
        with_loss(lambda m, z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean()),
        HeadReason.LOGITS_USED,
    ),
    "some classes": (
        with_loss(lambda m, z, y: functional.cross_entropy(z[0, :, :50], y[0] % 50)),
        HeadReason.LOGITS_USED,
    ),
    "a scale for each class": (
        with_logits(lambda m, h: m.head(h) * m.offsets),
        HeadReason.LOGITS_USED,
    ),
    "a trained cap": (
        with_logits(lambda m, h: m.head(h).tanh() * m.temperature),
        HeadReason.LOGITS_USED,
    ),
    "classes along the sequence": (
        with_loss(lambda m, z, y: functional.cross_entropy(z, y.new_zeros(len(z), WORDS))),
        HeadReason.NOT_UNDERSTOOD,
    ),
    "soft labels": (with_loss(soft_labels), HeadReason.NOT_UNDERSTOOD),
    "two losses": (
        with_loss(lambda m, z, y: flat_loss(z, y) + flat_loss(z, y.flip(0))),
        HeadReason.NOT_UNDERSTOOD,
    ),
    "an alias changed": (aliased_and_changed, HeadReason.NOT_UNDERSTOOD),
    "computed weight": (
        with_logits(lambda m, h: h @ functional.normalize(m.head.weight).T),
        HeadReason.NOT_FOUND,
    ),
    "checkpointed": (
        lambda m, h, y: checkpoint(plain_ending, m, h, y, use_reentrant=False),
        HeadReason.NOT_FOUND,
    ),
    "read after a break": (used_after_a_break(lambda z: z.square()), None),
    "changed after a break": (used_after_a_break(lambda z: z.mul_(2)), None),
    "clamped after a break": (used_after_a_break(clamped_with_no_gradient), None),
}


@pytest.mark.filterwarnings("ignore::rmm_fx.RMMWarning")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_not_understood_is_left_alone_with_a_reason(name):
    ending, reason = NEAR_MISSES[name]
    model, inputs = Language(ending), batch()
    assert_as_in_eager(model, exactly(model), *inputs, unread=False)
    report = rmm_fx.explain(model, *inputs)
    assert report.heads[0].name == "head"
    assert report.heads[0].reason is reason
    assert str(report.heads[0]) in str(report)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Policy(chunk_loss=False), HeadReason.OFF),
        (Policy(layers={"head": {"ratio": 2, "min_rows": 8}}), HeadReason.RULE),
        (Policy(layers={"head": {"max_noise": 0.1}}), None),
        (Policy(ratio=2), None),
    ],
)
def test_the_policy_decides(policy, reason):
    model, inputs = Language(), batch()
    report = rmm_fx.explain(model, *inputs, policy=policy)
    assert [head.reason for head in report.heads] == [reason]
    (head,) = (layer for layer in report.layers if layer.name == "head")
    assert head.sketched == (reason is HeadReason.RULE)
    loss, logits = rmm(model, policy=policy)(*inputs)
    loss.backward()
    assert is_unread(logits) == (reason is None)
    assert (rmm_fx.rows_kept(model)["head"] < 1) == head.sketched


def test_a_weight_that_the_graph_changes_is_left_alone():
    def ending(model, hidden, labels):
        loss, logits = plain_ending(model, hidden, labels)
        with torch.no_grad():
            model.head.weight.mul_(0.5)
        return loss, logits

    model = Language(ending).requires_grad_(False)
    model.head.requires_grad_()
    assert rmm_fx.explain(model, *batch()).heads[0].reason is HeadReason.NOT_UNDERSTOOD


def test_small_logits_are_held(monkeypatch):
    monkeypatch.setattr(choose_heads, "LEAST_BYTES", 2**23)
    assert rmm_fx.explain(Language(), *batch()).heads[0].reason is HeadReason.SMALL


def test_inference_is_left_alone():
    with torch.no_grad():
        assert type(exactly(Language())(*batch())[1]) is torch.Tensor


def test_beside_a_budget_the_share_is_still_of_what_inductor_would_save():
    model, inputs = Language(), batch(200)
    chunked, held = (
        rmm_fx.explain(model, *inputs, policy=Policy(chunk_loss=on, memory_budget=0.3))
        for on in (True, False)
    )
    assert chunked.inductor_saved_bytes == pytest.approx(held.inductor_saved_bytes, rel=0.1)
    assert chunked.missed_budget is None


class Wide(Language):
    def __init__(self, scratch):
        super().__init__()
        self.scratch = scratch

    def forward(self, ids, labels):
        # A matmul needs its operand in memory, if only for a moment.
        wide = ids.flatten()[:, None].float().expand(-1, self.scratch).cumsum(1)
        return super().forward(ids + (wide @ wide[0] < 0).view(ids.shape), labels)


def test_chunks_grow_into_spare_memory_without_raising_the_peak(monkeypatch):
    monkeypatch.setattr("tests.support.heads.WORDS", 4096)
    reports = [rmm_fx.explain(Wide(scratch), *batch(200)) for scratch in (1, 1000)]
    assert [report.heads[0].chunk_rows for report in reports] == [16, 64]


def test_the_peak_is_predicted_and_far_below_that_of_held_logits(monkeypatch):
    monkeypatch.setattr("tests.support.heads.WORDS", 4096)
    pretend_that_chunks_pay(monkeypatch, rows=64)
    model, inputs = Language(), batch(256)

    def peak(**options):
        run = exactly(model, **options)
        parameter_gradients(model, run(*inputs)[0])
        return peak_bytes(lambda: parameter_gradients(model, run(*inputs)[0]), inputs[0].device)

    assert peak() < peak(chunk_loss=False) / 10
    assert rmm_fx.explain(model, *inputs).peak_bytes == pytest.approx(peak(), rel=0.1)
