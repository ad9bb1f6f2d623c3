"""From a plan to its report, and from the reports of a model's graphs to the model's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.find.skipped import skipped_weights
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan import cost
from rmm_fx.passes.plan.decisions import Move, Peak, Plan, Recompute, Round
from rmm_fx.passes.plan.groups import Group
from rmm_fx.report import LayerReport, Memory, Reason, Recomputed, Report, Rounded
from rmm_fx.sketches.estimator import Estimator, Fixed


@dataclass(frozen=True)
class GraphReport:
    """A graph can serve many layers, so its report names them by call path and by weight input.

    That report has no peaks: `combine` works them out.
    """

    report: Report
    # The input that holds each layer's weight.
    weights: tuple[int, ...]
    # Inputs that look like a layer's weight, and why the pass could not take them for one.
    skipped: Mapping[int, Reason]
    peak: Peak
    inductor_peak: Peak
    # The rows of a head's chunks, and the input that holds each head's weight.
    chunk_rows: int = 0
    head_weights: tuple[int, ...] = ()

    def with_saved_bytes(self, count: int) -> GraphReport:
        return dataclasses.replace(self, report=dataclasses.replace(self.report, saved_bytes=count))


def describe(
    joint: Joint, plan: Plan, inductor_bytes: int, memory_budget: float | None
) -> GraphReport:
    freed = {move.activation: move.bytes_freed for move in plan.asked}
    layers = [
        layer
        for group in plan.gradients
        for layer in _layers(group, plan, freed.pop(group.activation, 0))
    ]
    moves = [move for move in plan.priced if isinstance(move.treatment, Recompute)]
    moves.sort(key=lambda move: joint.order[move.activation])
    report = Report(
        tuple(layers),
        tuple(map(_recomputed, moves)),
        plan.saved_bytes,
        inductor_bytes,
        memory_budget,
        rounded=tuple(
            Rounded(_module_of(move.activation), move.treatment.packing.bits, move.bytes_freed)
            for move in plan.last
            if isinstance(move.treatment, Round)
        ),
    )
    weights = tuple(layer.weight for group in plan.gradients for layer in group.layers)
    skipped, chunk_rows = skipped_weights(joint, set(weights)), min(plan.chunks.values(), default=0)
    return GraphReport(report, weights, skipped, plan.peak, plan.baseline_peak, chunk_rows)


def combine(graphs: Sequence[GraphReport]) -> Report:
    """One report for a forward pass that ran as these graphs, in this order."""
    reports = [graph.report for graph in graphs]
    return Report(
        tuple(layer for report in reports for layer in report.layers),
        tuple(tensor for report in reports for tensor in report.recomputed),
        sum(report.saved_bytes for report in reports),
        sum(report.inductor_saved_bytes for report in reports),
        next((report.memory_budget for report in reports), None),
        _highest([graph.peak for graph in graphs]),
        _highest([graph.inductor_peak for graph in graphs]).total,
        tuple(head for report in reports for head in report.heads),
        tuple(tensor for report in reports for tensor in report.rounded),
    )


def _highest(peaks: Sequence[Peak]) -> Memory:
    """While a graph runs, the earlier ones' activations are alive, and then the later ones'
    gradients.
    """
    moments, saved, gradients = [Memory()], 0, sum(peak.gradients for peak in peaks)
    for peak in peaks:
        gradients -= peak.gradients
        moments += [peak.forward.beside(saved, 0), peak.backward.beside(saved, gradients)]
        saved += peak.saved
    return max(moments)


def _layers(group: Group, plan: Plan, freed: int) -> Iterator[LayerReport]:
    gradient, rows = plan.gradients[group], _torch.hint(group.layers[0].activation.rows)
    for layer in group.layers:
        report = LayerReport(
            layer.path,
            layer.shape,
            rows=rows,
            rows_kept=rows,
            bytes_freed=freed if layer is group.layers[0] else 0,
            flops=layer.flops,
        )
        if isinstance(gradient, Exact):
            yield dataclasses.replace(report, reason=gradient.reason)
            continue
        still_saved = gradient.reads_rows and group.activation in plan.saved_for_layers
        yield dataclasses.replace(
            with_estimator(report, gradient),
            rows_kept=gradient.matmul_rows.kept(rows),
            reason=Reason.INPUT_KEPT if still_saved else None,
        )


def with_estimator(layer: LayerReport, estimator: Estimator) -> LayerReport:
    if isinstance(estimator.rows, Fixed):
        return dataclasses.replace(layer, sketch=estimator.sketch, ratio=estimator.rows.ratio)
    return dataclasses.replace(layer, sketch=estimator.sketch, max_noise=estimator.rows.max_noise)


def _recomputed(move: Move) -> Recomputed:
    """Named after its slowest step."""
    slowest = max(
        move.treatment.recipe.steps | {move.activation},
        key=lambda step: (cost.heavy_time(step) or 0, step is move.activation, step.name),
    )
    return Recomputed(_module_of(slowest), operator_name(slowest).strip("_"), move.bytes_freed)


def _module_of(node: Node) -> str:
    return next(reversed(nodes.module_paths(node)), "")
