"""The whole joint pass: find, plan, rewrite, cut, describe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from rmm_fx._torch import Graphs
from rmm_fx.passes import partition
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.describe import GraphReport, describe
from rmm_fx.passes.find.blocks import block_boundaries
from rmm_fx.passes.find.heads import find_chunked_heads
from rmm_fx.passes.find.input_gradients import find_input_gradients
from rmm_fx.passes.find.layers import find_layers
from rmm_fx.passes.find.roundable import find_roundable
from rmm_fx.passes.graph.inputs import Inputs
from rmm_fx.passes.graph.joint import Joint, analyse
from rmm_fx.passes.graph.normalise import normalise
from rmm_fx.passes.plan.decisions import Plan
from rmm_fx.passes.plan.groups import group_layers, searches_that_pay
from rmm_fx.passes.plan.ledger import Ledger
from rmm_fx.passes.plan.planner import Budget, plan
from rmm_fx.passes.rewrite.treatments import rewrite
from rmm_fx.policy import Policy
from rmm_fx.sketches.table import EXACT


@dataclass(frozen=True)
class Request:
    """What the pass needs to know besides the graph."""

    inputs: Inputs
    memory_budget: float | None
    # Whether input gradients leave out the rows that have no gradient.
    skips_rows: bool

    @classmethod
    def of(cls, inputs: Inputs, policy: Policy) -> Request:
        return cls(inputs, policy.memory_budget, policy.ratio is None and policy.sketch != EXACT)


@dataclass(frozen=True)
class Survey:
    """A joint graph, what Inductor makes of it, and the plan for it."""

    joint: Joint
    inductor: Graphs
    inductor_bytes: int
    baseline: Ledger
    plan: Plan


def survey(
    module: fx.GraphModule, arguments: Any, options: dict[str, Any], request: Request
) -> Survey:
    """Plan without rewriting. `arguments` and `options` are what torch gives a partitioner."""
    normalise(module)
    joint = analyse(module, options["num_fwd_outputs"], request.inputs)
    inductor = partition.inductor_graphs(joint, arguments, options)
    baseline = partition.ledger_of(inductor[1], joint)
    heads = find_chunked_heads(joint)
    baseline.free |= partition.early_gradients(joint)
    before = partition.activation_bytes(inductor[1], joint)
    before += sum(head.unchunked_bytes for head in heads if head.node in joint.forward)
    share, others = request.memory_budget, request.inputs.other_graphs
    decided = plan(
        baseline,
        group_layers(joint, find_layers(joint), request.inputs),
        searches_that_pay(find_input_gradients(joint) if request.skips_rows else []),
        heads,
        find_roundable(joint, request.inputs),
        block_boundaries(joint, baseline.saved),
        None if share is None else Budget(share * before, others),
    )
    return Survey(joint, inductor, before, baseline, decided)


def run(
    module: fx.GraphModule, arguments: Any, options: dict[str, Any], request: Request
) -> tuple[Graphs, GraphReport]:
    found = survey(module, arguments, options, request)
    decided, graphs, joint = found.plan, found.inductor, found.joint
    report = describe(joint, decided, found.inductor_bytes, request.memory_budget)
    exact = all(isinstance(gradient, Exact) for gradient in decided.gradients.values())
    changed = decided.asked or decided.priced or decided.last or decided.searches or decided.chunks
    if changed or not exact or request.memory_budget is not None:
        saved = decided.saved | rewrite(joint, decided, request.inputs)
        joint = analyse(module, joint.forward_outputs, request.inputs)
        graphs = partition.cut(joint, saved, found.baseline, arguments, options)
    # Where shapes vary, the plan's own count is that of a large batch, scaled down.
    return graphs, report.with_saved_bytes(partition.activation_bytes(graphs[1], joint))
