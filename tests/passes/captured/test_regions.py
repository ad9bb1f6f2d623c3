"""`nested_compile_region`: each call follows its own layers' rules."""

import pytest
import torch

from tests.support.interfaces import rmm
from tests.support.models import Block, Stack, checkpointed, randn, weights_of
from tests.support.statistics import assert_sketches


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return Block.forward(self, x)


@pytest.mark.parametrize("call", [lambda block, x: block(x), checkpointed])
@pytest.mark.parametrize("exact", [0, 1])
def test_a_rule_for_one_call_of_a_region(call, exact):
    model = Stack(2, call)
    for block in model.layers:
        block.__class__ = Region
    compiled = rmm(model, ratio=2, layers={f"layers.{exact}": {"sketch": "exact"}})
    sketched = {name for name in weights_of(model) if f"layers.{exact}." not in name}
    assert_sketches(model, compiled, randn(256, 16), sketched, draws=40)
