"""The logits that a compiled model returns behave as a tensor, and are computed only if read."""

import copy
import gc
import io
import pickle
import weakref

import numpy
import pytest
import torch
from safetensors.torch import load, save
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rmm_fx.diagnostics.memory import peak_bytes
from rmm_fx.operators.late_logits import late_logits
from rmm_fx.operators.logits import Logits
from tests.support.heads import (
    WORDS,
    Language,
    assert_equal_to_rounding,
    batch,
    chunks_pay,  # noqa: F401
    exactly,
    flat_loss,
    is_unread,
    parameter_gradients,
)
from tests.support.models import DEVICE

pytestmark = pytest.mark.usefixtures("chunks_pay")


@pytest.fixture
def pair():
    """A model, its labels, and its logits as the backend would make them and as eager does."""
    model, (ids, labels) = Language(lambda model, hidden, _: hidden, bias=True), batch()
    hidden, head = model(ids), model.head
    late = late_logits(Logits([hidden], [head.weight], head.bias), hidden.dtype, 16, False)
    return model, labels, late, head(hidden)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save({"logits": tensor}, file)
    return torch.load(io.BytesIO(file.getvalue()))["logits"]


def changed_through_a_view(logits):
    logits[:, 0] = 0
    logits.view(-1, WORDS).mul_(2)
    return logits


def copied_and_then_changed(logits):
    earlier = logits.clone()
    logits += 1
    return earlier - 2 * logits


def changed_through_numpy(logits):
    logits = logits.detach().cpu()
    earlier = logits.clone()
    logits.numpy()[0] = 0
    return earlier - 2 * logits


def changed_row_by_row(logits):
    earlier = logits.detach().clone()
    for row in logits.detach():
        row.zero_()
    return earlier + logits.detach()


def assigned_to_data(logits):
    logits.data = logits.data.clamp(-0.1, 0.1)
    return logits


@torch.inference_mode()
def in_inference_mode(logits):
    assert logits.to("meta").is_meta
    return logits[:, :-1].reshape(-1, WORDS).detach().to("cpu", torch.float64)


class Marked(torch.Tensor):
    pass


READINGS = {
    "row by row": changed_row_by_row,
    "assigned to data": assigned_to_data,
    "views in inference mode": in_inference_mode,
    "safetensors": lambda z: load(save({"z": z.detach().cpu().contiguous()}))["z"],
    "another subclass": lambda z: torch.tensor(
        float(type(z + z[0].detach().neg().as_subclass(Marked)) is Marked)
    ),
    "index": lambda z: z[1, torch.tensor([2, 0])],
    "mask": lambda z: z[z.detach()[..., 0] > 0],
    "small copy": lambda z: z[:, -1].clone(),
    "chunks": lambda z: torch.cat(z.chunk(2, 1)[::-1], 1),
    "iteration": lambda z: torch.stack(list(z)),
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "asarray": lambda z: torch.tensor(numpy.asarray(z.detach().cpu())),
    "list": lambda z: torch.tensor(z.tolist()),
    "item": lambda z: torch.tensor([z[0, 0, 0].item(), float(f"{z[0, 0, 1]:.7f}")]),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "data": lambda z: z.data + 0,
    "pickle": lambda z: pickle.loads(pickle.dumps(z)).detach(),
    "save": lambda z: saved_and_loaded(z).detach(),
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "expand": lambda z: z[:1].expand(3, -1, -1).double(),
    "in place": changed_through_a_view,
    "shape in place": lambda z: z.unsqueeze_(0).transpose_(1, 2),
    "copy before a change": copied_and_then_changed,
    "change through numpy": changed_through_numpy,
    "inference mode": lambda z: torch.inference_mode()(torch.argmax)(z) + z.mul_(2),
    "autocast": lambda z: torch.autocast(DEVICE, torch.bfloat16)(torch.neg)(z),
    "out": lambda z: torch.neg(z.detach(), out=z.detach()) + z.detach(),
}


@pytest.mark.parametrize("name", READINGS)
def test_it_reads_as_a_tensor(pair, name):
    model, _, late, eager = pair
    found, wanted = READINGS[name](late), READINGS[name](eager)
    assert_equal_to_rounding([found], [wanted])
    assert found.requires_grad == wanted.requires_grad
    if wanted.requires_grad:
        assert_equal_to_rounding(*(parameter_gradients(model, z) for z in (found, wanted)))


def test_it_prints_and_is_stored_as_a_plain_tensor(pair):
    _, _, late, eager = pair
    assert str(late.detach()) == str(eager.detach())
    assert repr(late).startswith("tensor([[[")
    assert type(saved_and_loaded(late)) is torch.Tensor
    assert b"rmm" not in pickle.dumps(late)


def test_asking_about_it_and_casting_it_read_nothing(pair):
    _, _, late, eager = pair
    for ask in (len, torch.Tensor.stride, torch.is_floating_point, lambda z: (z.shape, z.device)):
        assert ask(late) == ask(eager)
    assert is_unread(late.bfloat16().float().detach()[..., :-1, :].contiguous())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "rmm"])
@pytest.mark.parametrize(
    "view",
    [lambda z: z, lambda z: z[:, 1:], lambda z: z.chunk(2)[1]],
    ids=["whole", "view", "chunk"],
)
def test_other_compiled_code_takes_it(pair, backend, dynamic, view):
    model, _, late, eager = pair

    def score(logits):
        return logits[1:].flatten(0, 1).logsumexp(-1)

    options = {"compiler": "aot_eager"} if backend == "rmm" else None
    run = torch.compile(score, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
    for tensor in (late, late, eager):
        found, wanted = run(view(tensor)), score(view(eager))
        assert_equal_to_rounding(*([z, *parameter_gradients(model, z)] for z in (found, wanted)))


def test_other_compiled_code_may_break_its_graph_at_a_view(pair):
    model, labels, late, eager = pair

    def loss_of(logits):
        flat = logits.view(-1, WORDS)
        penalty = flat.logsumexp(-1).mean()
        torch._dynamo.graph_break()
        return flat_loss(flat, labels) + penalty, logits.detach()

    (found, kept), (wanted, _) = torch.compile(loss_of, backend="aot_eager")(late), loss_of(eager)
    assert_equal_to_rounding(*([z, *parameter_gradients(model, z)] for z in (found, wanted)))
    assert_equal_to_rounding([torch.tensor(kept.tolist())], [eager.cpu()])


def test_inductor_takes_it(pair):
    _, _, late, eager = pair
    run = torch.compile(lambda z: z.mul_(2).sum(1), fullgraph=True)
    with torch.no_grad():
        assert_equal_to_rounding([run(late), late.clone()], [2 * eager.sum(1), 2 * eager])


@pytest.mark.parametrize("through_data", [False, True])
def test_it_has_forwards_values_after_the_optimizers_step(through_data):
    model, inputs = Language(bias=True, tied=True), batch()
    wanted = model(*inputs)[1]
    loss, logits = exactly(model)(*inputs)
    loss.backward()
    if through_data:
        for weight in model.parameters():
            weight.data.add_(1)
    else:
        torch.optim.SGD(model.parameters(), 10).step()
    assert is_unread(logits)
    assert_equal_to_rounding([logits], [wanted])


def test_a_frozen_weight_is_not_copied_and_changing_it_is_an_error():
    model = Language()
    model.head.requires_grad_(False)
    logits = exactly(model)(*batch())[1]
    model.head.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"frozen weight .* has changed since forward"):
        logits.sum()


OUTSIDE = {
    "flat": flat_loss,
    "shifted": lambda z, y: flat_loss(z.float()[:, :-1].contiguous(), y[:, 1:].contiguous()),
    "cast": lambda z, y: flat_loss(z.double(), y, reduction="sum", label_smoothing=0.2),
    "permuted": lambda z, y: torch.nn.CrossEntropyLoss(reduction="none")(z.permute(0, 2, 1), y),
}
NO_GAIN = {
    "scaled": lambda z, y: flat_loss(z / 2, y),
    "some classes": lambda z, y: functional.cross_entropy(z[0, :, :50], y[0] % 50),
    "detached": lambda z, y: flat_loss(z.detach().requires_grad_(), y) + 0 * z.sum(),
    "changed": lambda z, y: flat_loss(z.view(z.shape), y) + flat_loss(z.mul_(2), y),
}


@pytest.mark.parametrize("name", [*OUTSIDE, *NO_GAIN])
def test_a_loss_outside_the_model(name):
    model, (ids, labels), loss_of = (
        Language(bias=True, tied=True),
        batch(),
        (OUTSIDE | NO_GAIN)[name],
    )
    logits = exactly(model)(ids)[1]
    losses = loss_of(logits, labels), loss_of(model(ids)[1], labels)
    assert_equal_to_rounding(*([loss, *parameter_gradients(model, loss)] for loss in losses))
    assert is_unread(logits) == (name in OUTSIDE)


@pytest.mark.parametrize("when", ["before", "after", "autograd.grad"])
@pytest.mark.parametrize("name", ["shifted", "permuted"])
def test_whoever_asks_for_the_gradient_of_the_logits_gets_it(pair, when, name):
    model, labels, *both = pair

    def gradients(logits):
        if when == "before":
            logits.register_hook(lambda grad: 2 * grad)
        loss = OUTSIDE[name](logits, labels).sum()
        if when == "autograd.grad":
            return torch.autograd.grad(loss, logits)
        logits.retain_grad()
        model.zero_grad()
        loss.backward(retain_graph=True)
        return logits.grad, model.head.weight.grad, model.body.weight.grad

    assert_equal_to_rounding(*map(gradients, both))


@pytest.mark.parametrize("of_logits", [False, True])
def test_a_loss_outside_can_be_differentiated_twice(pair, of_logits):
    model, labels, *both = pair

    def gradients(logits):
        loss, variable = flat_loss(logits, labels), logits if of_logits else model.head.weight
        (gradient,) = torch.autograd.grad(loss, variable, create_graph=True)
        return parameter_gradients(model, gradient.square().sum())

    assert_equal_to_rounding(*map(gradients, both))


def test_a_checkpointed_loss_outside_and_a_read_before_backward(pair):
    model, labels, *both = pair
    losses = [checkpoint(flat_loss, logits, labels, use_reentrant=False) for logits in both]
    assert both[0].argmax(-1).equal(both[1].argmax(-1))
    assert_equal_to_rounding(*(parameter_gradients(model, loss) for loss in losses))


def test_logits_that_are_smaller_than_their_weight_are_computed_when_they_are_kept():
    head, hidden = torch.nn.Linear(64, WORDS), torch.randn(4, 64, requires_grad=True)
    logits = late_logits(Logits([hidden], [head.weight]), hidden.dtype, 16, False)
    assert not is_unread(logits.detach())


def test_the_copy_of_the_weight_goes_with_the_logits_or_once_they_are_read(pair):
    model, labels, _, _ = pair

    def fresh():
        hidden = torch.randn(*labels.shape, 8, device=DEVICE, requires_grad=True)
        logits = late_logits(Logits([hidden], [model.head.weight]), hidden.dtype, 16, False)
        return logits, weakref.ref(logits.origin.snapshots[0]().read())

    gc.disable()
    try:
        logits, snapshot = fresh()
        kept = [flat_loss(logits, labels)]
        del logits
        assert snapshot() is None
        logits, snapshot = fresh()
        kept += [logits[:, -1].detach().clone(), logits]
        assert snapshot() is None
    finally:
        gc.enable()


def test_a_loss_that_cannot_gain_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr("tests.support.heads.WORDS", 2048)
    model, (ids, _) = Language(), batch(64)

    def peak(**options):
        run = exactly(model, **options)

        def step():
            model.zero_grad()
            run(ids)[1].logsumexp(-1).mean().backward()

        step()
        model.zero_grad()
        return peak_bytes(step, ids.device)

    assert peak() <= 1.005 * peak(chunk_loss=False)
