"""The whole joint pass: find, plan, rewrite, recompute, partition."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from rmm_fx import _torch
from rmm_fx._torch import Graphs
from rmm_fx.passes import rules, steer
from rmm_fx.passes.blocks import block_boundaries, unchained
from rmm_fx.passes.find import Layer, find_layers
from rmm_fx.passes.joint import Joint, analyse
from rmm_fx.passes.ledger import Ledger
from rmm_fx.passes.normalise import normalise
from rmm_fx.passes.plan import Group, Input, Parameters, Plan, plan
from rmm_fx.passes.recompute import recompute
from rmm_fx.passes.rewrite import rewrite
from rmm_fx.report import LayerReport, Reason, Report
from rmm_fx.sketches.table import EXACT, IMPORTANCE


@dataclass(frozen=True)
class GraphReport:
    """A graph can serve many layers, so its report names them by call path and by weight input."""

    report: Report
    weights: tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    """A joint graph, Inductor's partition of it, and the plan for it."""

    joint: Joint
    inductor: Graphs
    boundaries: list[fx.Node]
    plan: Plan


def survey(
    module: fx.GraphModule, inputs: Any, parameters: Parameters, options: dict[str, Any]
) -> Survey:
    """Plan without rewriting. `options` are the keyword arguments that a partitioner gets."""
    normalise(module)
    joint = _analyse(module, parameters, options)
    inductor = steer.partition_copy(joint, inputs, _for_partitioner(options))
    baseline = steer.saved_by(inductor[1], joint) | steer.dropout_seeds(joint)
    boundaries = block_boundaries(joint, baseline)
    exact = unchained(Ledger.of(joint, baseline), boundaries)
    return Survey(
        joint, inductor, boundaries, plan(joint, find_layers(joint), parameters.trainable, exact)
    )


def run(
    module: fx.GraphModule,
    inputs: Any,
    parameters: Parameters,
    memory_budget: float | None,
    options: dict[str, Any],
) -> tuple[Graphs, GraphReport]:
    found = survey(module, inputs, parameters, options)
    groups = found.plan.groups
    graphs, recomputed = found.inductor, []
    before = after = steer.activation_bytes(graphs[1], found.joint)
    if memory_budget is not None or any(g.reason is None or g.bytes_freed for g in groups):
        summaries = rewrite(found.joint, found.plan)
        module.graph.eliminate_dead_code()
        joint = _analyse(module, parameters, options)
        ledger = Ledger.of(joint, found.plan.saved | summaries)
        most_bytes = None if memory_budget is None else memory_budget * before
        recomputed = recompute(
            ledger, found.boundaries, most_bytes, sum(g.time_saved for g in groups)
        )
        graphs = steer.partition_as(
            Ledger.of(joint, ledger.saved), inputs, _for_partitioner(options)
        )
        after = steer.activation_bytes(graphs[1], joint)
    layers = [(group, layer) for group in groups for layer in group.layers]
    reports = tuple(_describe(group, layer) for group, layer in layers)
    report = Report(reports, tuple(recomputed), after, before, memory_budget)
    return graphs, GraphReport(report, tuple(layer.weight for _, layer in layers))


def _analyse(module: fx.GraphModule, parameters: Parameters, options: dict[str, Any]) -> Joint:
    static = set(options.get("static_lifetime_input_indices") or ())
    return analyse(
        module, options["num_fwd_outputs"], parameters.trainable, parameters.frozen, static
    )


def _for_partitioner(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "num_fwd_outputs"}


def _describe(group: Group, layer: Layer) -> LayerReport:
    settings, rows = group.settings, _torch.hint(layer.activation.rows)
    untouched = (
        group.reason is not None and not group.bytes_freed and group.input is not Input.REBUILT
    )
    still_saved = settings.sketch == IMPORTANCE and group.input is Input.KEPT
    return LayerReport(
        name=layer.path,
        shape=layer.shape,
        sketch=EXACT if untouched else settings.sketch,
        ratio=1 if group.reason else settings.ratio,
        rows=rows,
        rows_kept=rows if group.reason else rules.estimator_for(settings).matmul_rows.kept(rows),
        bytes_freed=group.bytes_freed if layer is group.layers[0] else 0,
        flops=layer.flops,
        reason=group.reason or (Reason.INPUT_KEPT if still_saved else None),
    )
