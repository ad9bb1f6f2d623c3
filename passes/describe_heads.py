"""Add to a graph's report what the pass on Dynamo's graph did with its output heads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from rmm_fx.passes.captured.choose_heads import Decision
from rmm_fx.passes.describe import GraphReport
from rmm_fx.passes.plan.decisions import Peak
from rmm_fx.report import HeadReport, LayerReport, Memory, Reason, Report


def with_heads(graph: GraphReport | None, heads: Sequence[Decision]) -> GraphReport | None:
    if heads and graph is None:
        nothing = Peak(Memory(), Memory(), 0, 0)
        graph = GraphReport(Report(), (), {}, nothing, nothing)
    for head in heads:
        assert graph is not None
        graph = _with_head(graph, head)
    return graph


def _with_head(graph: GraphReport, head: Decision) -> GraphReport:
    first, report, peak = head.layers[0], graph.report, graph.peak
    chunk_rows = graph.chunk_rows if head.has_loss and graph.chunk_rows else head.chunk_rows
    chunk_rows = 0 if head.reason else min(chunk_rows, head.rows)
    entry = HeadReport(first.path, first.shape, head.rows, chunk_rows, head.has_loss, head.reason)
    # The joint graph has no matmul for these.
    trained = [layer for layer in head.layers if layer.trainable and not head.reason]
    layers = [
        LayerReport(
            layer.path,
            layer.shape,
            rows=head.rows,
            rows_kept=head.rows,
            flops=2 * head.rows * layer.shape[0] * layer.shape[1],
            reason=Reason.HEAD,
        )
        for layer in trained
    ]
    if head.returned and not head.reason:
        copies = head.entry_bytes * sum(layer.shape[0] * layer.shape[1] for layer in trained)
        # A loss outside the graph is taken to be one that runs in chunks.
        outside = 2 * copies + head.entry_bytes * chunk_rows * first.shape[0]
        extra = copies + outside * (not head.has_loss)
        at_the_end = Memory(peak.saved + extra, min(report.saved_bytes, peak.saved))
        peak = dataclasses.replace(peak, forward=max(peak.forward, at_the_end))
    return dataclasses.replace(
        graph,
        report=dataclasses.replace(
            report,
            layers=(*report.layers, *layers),
            heads=(*report.heads, entry),
        ),
        weights=(*graph.weights, *(layer.weight for layer in trained)),
        head_weights=(*graph.head_weights, first.weight),
        peak=peak,
        inductor_peak=graph.inductor_peak if head.reason else _unchunked(graph.inductor_peak, head),
    )


def _unchunked(peak: Peak, head: Decision) -> Peak:
    """Inductor forms the logits' gradient in their place, unless they are an output. Then it holds
    them, their gradient, and a gradient from the caller, if only of zeros.
    """
    classes, width = head.layers[0].shape
    logits = head.rows * classes * head.entry_bytes
    early = classes * width * head.entry_bytes * (head.has_loss and head.layers[0].trainable)
    start = Memory(peak.saved + 3 * logits - early if head.returned else peak.saved + logits)
    return dataclasses.replace(peak, backward=max(peak.backward, start))
