"""A tiny language model whose head and loss can be spelled in any way, and checks on it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from rmm_fx.operators.late_logits import LateLogits
from tests.support.costs import pretend_that_chunks_pay
from tests.support.interfaces import rmm
from tests.support.models import DEVICE

WORDS, WIDTH = 97, 8


@pytest.fixture
def chunks_pay(monkeypatch):
    pretend_that_chunks_pay(monkeypatch)
    # The checks differentiate one forward pass twice.
    with torch._functorch.config.patch(donated_buffer=False):
        yield


def flat_loss(logits, labels, **options):
    return functional.cross_entropy(logits.view(-1, WORDS), labels.view(-1), **options)


def plain_ending(model, hidden, labels):
    logits = model.head(hidden)
    return (None if labels is None else flat_loss(logits.float(), labels)), logits


class Language(nn.Module):
    """`ending(model, hidden, labels)` gives the loss and the logits."""

    def __init__(self, ending=plain_ending, bias=False, tied=False):
        super().__init__()
        self.embedding, self.body = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.ending = nn.Linear(WIDTH, WORDS, bias=bias), ending
        if tied:
            self.head.weight = self.embedding.weight
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WORDS, bias=False)
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offsets", torch.randn(1, WORDS))
        self.register_buffer("class_weights", torch.rand(WORDS) + 0.5)
        self.to(DEVICE)

    def forward(self, ids, labels=None):
        return self.ending(self, self.body(self.embedding(ids)).tanh(), labels)


def batch(length=25, ignored=0.3):
    ids, labels = torch.randint(WORDS, (2, 4, length), device=DEVICE)
    return ids, labels.masked_fill(torch.rand(labels.shape, device=DEVICE) < ignored, -100)


def exactly(model, **options):
    """Compiled, with no sketch."""
    return rmm(model, **{"max_noise": 0, "sketch": "exact", **options})


def is_unread(logits):
    return isinstance(logits, LateLogits) and logits.is_unread


def parameter_gradients(model, loss):
    """A loss for each row is weighted by the row's position."""
    weights = torch.linspace(-1, 2, loss.numel(), device=loss.device).view(loss.shape)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    total = (loss * weights).sum() if loss.dim() else 3 * loss
    return torch.autograd.grad(total, trained, materialize_grads=True, retain_graph=True)


def assert_equal_to_rounding(found, wanted, dtype=torch.float32):
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    for one, other in zip(found, wanted, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert (one - other).double().norm() <= tolerance * other.double().norm()


def assert_as_in_eager(model, run, *inputs, dtype=torch.float32, unread=True):
    """The loss and its gradients, then the logits and theirs. `unread` requires late logits."""
    (loss, logits), (wanted_loss, wanted_logits) = run(*inputs), model(*inputs)
    assert_equal_to_rounding(
        [loss, *parameter_gradients(model, loss)],
        [wanted_loss, *parameter_gradients(model, wanted_loss)],
        dtype,
    )
    assert is_unread(logits) or not unread
    assert logits.requires_grad == wanted_logits.requires_grad
    assert_equal_to_rounding([logits], [wanted_logits], dtype)
    if logits.requires_grad:
        losses = (tensor.float().square().mean() for tensor in (logits, wanted_logits))
        assert_equal_to_rounding(*(parameter_gradients(model, one) for one in losses), dtype)
