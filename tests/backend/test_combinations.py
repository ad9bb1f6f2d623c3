"""Each way in, with a rule, autocast and varying shapes at once, with and without checkpointing."""

import copy
import functools

import pytest
import torch

from tests.backend.test_distributed import RULE, SKETCHED
from tests.support.interfaces import rmm, through_apply, through_functorch
from tests.support.models import Stack, checkpointed, randn
from tests.support.statistics import assert_sketches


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
    run = way(model)
    for rows in (128, 90, 201):
        assert_sketches(model, run, randn(rows, 16), SKETCHED, 40, reference, torch.bfloat16)
