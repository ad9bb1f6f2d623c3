"""Passes on the graph that Dynamo captured, before AOTAutograd differentiates it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from rmm_fx import _torch
from rmm_fx.operators.lazy import LazyTensor
from rmm_fx.passes.captured.attention import fuse_attention_on_meta
from rmm_fx.passes.captured.choose_heads import Decision, decide
from rmm_fx.passes.captured.find_heads import Kind, find_heads
from rmm_fx.passes.captured.heads import LateOutput, remove_logits
from rmm_fx.passes.captured.regions import inline_regions
from rmm_fx.passes.graph.inputs import Inputs


@dataclass(frozen=True)
class Captured:
    """What the passes did. The graph's first `outputs` outputs stand for those that it had."""

    heads: tuple[Decision, ...] = ()
    late_outputs: tuple[LateOutput, ...] = ()
    outputs: int = 0


def run(
    module: fx.GraphModule, values: Sequence[Any], inputs: Inputs, chunk_loss: bool
) -> Captured:
    """Edit the graph in place. It keeps its inputs, whose real `values` these are."""
    inline_regions(module)
    if any(getattr(value, "is_meta", False) for value in values):
        fuse_attention_on_meta(module)
    outputs = len(_torch.flatten(module.graph.output_node().args)[0])
    heads = decide(module.graph, values, inputs, chunk_loss)
    late = [remove_logits(module, head, choice) for head, choice in heads if not choice.reason]
    return Captured(tuple(choice for _, choice in heads), tuple(filter(None, late)), outputs)


def is_best_run_eagerly(graph: fx.Graph, values: Sequence[Any], inputs: Inputs) -> bool:
    """After a graph break, the rest of a loss: uncompiled, its late logits are never read.

    So is a graph that changes them in place, which compiled code would do to a copy.
    """
    if not any(isinstance(value, LazyTensor) for value in values):
        return False
    late = [
        (node, head)
        for head in find_heads(graph)
        for node, step in head.steps.items()
        if step.kind is Kind.LATE
    ]
    if any(_torch.version(_torch.example_value(node)) for node, _ in late):
        return True
    return bool(late) and not inputs.trainable and all(head.is_understood for _, head in late)
