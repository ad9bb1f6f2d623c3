"""Each way in, with a rule, autocast and varying shapes at once, with and without checkpointing."""

import copy
import functools

import pytest
import torch

from tests.helpers import (
    DEVICE,
    Stack,
    assert_unbiased,
    checkpointed,
    gradients,
    randn,
    rmm,
    through_apply,
    through_functorch,
    varies,
)
from tests.test_distributed import RULE, SKETCHED


def block_by_block(model):
    for block in model.layers:
        block.compile(backend="rmm", options={"layers": RULE, "compiler": "aot_eager"})
    return model


def with_a_budget(model):
    """Only the first block is checkpointed, or nothing would be left for the budget to drop."""
    first, call = model.layers[0], model.call
    model.call = lambda block, x: call(block, x) if block is first else block(x)
    return rmm(model, layers=RULE, memory_budget=0.5)


def partitioner(model):
    return through_functorch(model, dynamic=True, layers=RULE)


def apply(model):
    """A checkpoint cannot be traced, so it goes around the traced module."""
    call, model.call = model.call, lambda block, x: block(x)
    return functools.partial(call, through_apply(model, layers=RULE))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("way", [block_by_block, with_a_budget, partitioner, apply])
def test_the_rule_holds_and_gradients_are_unbiased(way, checkpointing):
    model = Stack(3, call=checkpointed) if checkpointing else Stack(3)
    reference = copy.deepcopy(model)
    autocast = torch.autocast(DEVICE, torch.bfloat16)
    run = autocast(way(model))
    for rows in (128, 90, 201):
        x = randn(rows, 16)
        samples = [gradients(model, run, x) for _ in range(40)]
        for name, wanted in gradients(reference, autocast(reference), x).items():
            column = [sample[name] for sample in samples]
            assert varies(column) == (name in SKETCHED), name
            assert_unbiased(column, wanted.bfloat16())
