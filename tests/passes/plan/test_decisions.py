"""What the planner decides on tiny joint graphs, as tables."""

import pytest
from torch import nn

import rmm_fx
from rmm_fx import Policy, Reason
from tests.support.models import DEVICE, Stack, checkpointed, randn

ROWS, WIDTH = 256, 32
INPUT_BYTES = ROWS * WIDTH * 4


def after(activation, outputs=WIDTH):
    """The layer under test is the last one."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), activation(), nn.Linear(WIDTH, outputs)).to(
        DEVICE
    )


# Then the sketch, the rows kept, the reason, and the share of the input's bytes that is freed.
LAST_LAYER = {
    "rebuilt": (after(nn.GELU), {}, "importance", 64, None, 0.96),
    "read by tanh's backward": (after(nn.Tanh), {}, "importance", 64, None, 0),
    "after relu": (after(nn.ReLU), {}, "countsketch", 128, None, 0.61),
    "importance": (
        after(nn.ReLU),
        {"sketch": "importance"},
        "importance",
        64,
        Reason.INPUT_KEPT,
        0,
    ),
    "named": (after(nn.GELU), {"sketch": "dct"}, "dct", 64, None, 0.75),
    "named, held": (after(nn.Tanh), {"sketch": "dct"}, "dct", 64, None, 0),
    "named, too large": (after(nn.ReLU), {"sketch": "dct", "ratio": 1.1}, "dct", 233, None, 0),
    "ratio 1": (after(nn.GELU), {"ratio": 1}, "exact", 256, Reason.RATIO_ONE, 1),
    "ratio 1, relu": (after(nn.ReLU), {"ratio": 1}, "exact", 256, Reason.RATIO_ONE, 0),
    "exact": (after(nn.GELU), {"sketch": "exact"}, "exact", 256, Reason.POLICY, 0),
    "few rows": (after(nn.GELU), {"min_rows": 256}, "exact", 256, Reason.FEW_ROWS, 0),
    "narrow": (after(nn.GELU, 256), {}, "exact", 256, Reason.NARROW, 1),
    "head": (after(nn.GELU, 9000), {}, "exact", 256, Reason.HEAD, 0),
    "head by rule": (after(nn.GELU, 9000), {"layers": {"2": {}}}, "importance", 64, None, 0.96),
}


@pytest.mark.parametrize("case", LAST_LAYER)
def test_a_layers_gradient_and_input(case):
    model, policy, sketch, rows_kept, reason, freed = LAST_LAYER[case]
    layer = rmm_fx.explain(
        model, randn(ROWS, WIDTH), policy=Policy(**{"ratio": 4, **policy})
    ).layers[-1]
    assert (layer.sketch if layer.sketched else "exact", layer.rows_kept) == (sketch, rows_kept)
    assert layer.reason is reason
    assert layer.bytes_freed / INPUT_BYTES == pytest.approx(freed, abs=0.01)


@pytest.mark.parametrize(
    ("budget", "blocks"), [(1, []), (0.45, [0]), (0.3, [0, 1]), (0.15, [0, 1, 2])]
)
def test_a_budget_recomputes_the_earliest_blocks_first(budget, blocks):
    report = rmm_fx.explain(Stack(3), randn(ROWS, 16), policy=Policy(ratio=4, memory_budget=budget))
    assert [t.name for t in report.recomputed if t.operation == "addmm"] == [
        f"layers.{block}.up" for block in blocks
    ]


def test_checkpointed_layers_are_sampled_and_free_nothing():
    report = rmm_fx.explain(Stack(2, checkpointed), randn(ROWS, 16, requires_grad=True))
    assert {(layer.sketch, layer.bytes_freed) for layer in report.layers} == {("importance", 0)}
