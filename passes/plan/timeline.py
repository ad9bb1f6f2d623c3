"""The bytes that are alive at each step of forward and backward, once Inductor has fused them."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan import cost
from rmm_fx.passes.plan.decisions import Peak, Treatment
from rmm_fx.passes.plan.draft import Draft

_MOST_READS = 4


class Kind(enum.Enum):
    VIEW = enum.auto()
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    KERNEL = enum.auto()


@dataclass(frozen=True)
class Step:
    key: Hashable
    kind: Kind
    inputs: tuple[Hashable, ...]
    bytes: int


def step_of(node: Node) -> Step:
    inputs = tuple(n for n in node.all_input_nodes if nodes.holds_tensors(n))
    name = operator_name(node)
    if nodes.is_view(node):
        return Step(node, Kind.VIEW, inputs[:1], 0)
    if name == "getitem":
        fused = cost.is_fused(nodes.source(node))
        return Step(node, Kind.POINTWISE if fused else Kind.REDUCTION, inputs, nodes.nbytes(node))
    kind = (
        Kind.POINTWISE
        if cost.is_fused(node)
        else Kind.REDUCTION
        if cost.is_light(node)
        else Kind.KERNEL
    )
    return Step(node, kind, inputs, nodes.nbytes(node))


def profile(
    steps: Sequence[Step], given: Mapping[Hashable, int], kept: Collection[Hashable]
) -> list[int]:
    base: dict[Hashable, Hashable] = {}
    users: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind is Kind.VIEW:
            base[step.key] = base.get(step.inputs[0], step.inputs[0])
        else:
            for key in step.inputs:
                users[base.get(key, key)].append(step)
    kept = {base.get(key, key) for key in kept}
    size, born, last = dict(given), dict.fromkeys(given, 0), dict.fromkeys(given, 0)
    inlined: dict[Hashable, set[Hashable]] = {}
    reads_at = {}
    for time, step in enumerate(steps):
        if step.kind is Kind.VIEW:
            continue
        reads = set()
        for key in step.inputs:
            key = base.get(key, key)
            reads |= inlined.get(key, {key})
        mine = users[step.key]
        if (
            step.kind is Kind.POINTWISE
            and step.key not in kept
            and not any(user.kind is Kind.KERNEL for user in mine)
            and not (len(mine) > 1 and len(reads) > _MOST_READS and step.bytes)
        ):
            inlined[step.key] = reads
            continue
        size[step.key], born[step.key], last[step.key] = step.bytes, time, time
        if step.kind is Kind.POINTWISE:
            reads_at[time] = reads
        for key in reads:
            last[key] = time
    changes = [0] * (len(steps) + 2)
    for time, reads in reads_at.items():
        if any(
            last[k] == time and k not in kept and size.get(k) == steps[time].bytes for k in reads
        ):
            changes[time] -= steps[time].bytes
            changes[time + 1] += steps[time].bytes
    for key, count in size.items():
        changes[born[key]] += count
        if key not in kept:
            changes[last[key] + 1] -= count
    return list(itertools.accumulate(changes))


class Timeline:
    def __init__(self, draft: Draft) -> None:
        self.draft, joint = draft, draft.joint
        self.steps = {
            n: step_of(n)
            for n in joint.graph.nodes
            if n.op == "call_function" and nodes.holds_tensors(n)
        }
        self.forward = [self.steps[n] for n in joint.sorted(joint.forward) if n in self.steps]

    def peak(self) -> Peak:
        draft, joint = self.draft, self.draft.joint
        ledger, steps = draft.final_ledger(), dict(self.steps)
        given: dict[Hashable, int] = {
            n: nodes.nbytes(n) for n in ledger.saved if n.op == "call_function"
        }
        given |= {("stored", n): t.stored_bytes for n, t in draft.treatments.items()}
        stored = sum(t.stored_bytes for t in draft.treatments.values())
        outputs = [n for n in joint.outputs[: joint.forward_outputs] if n is not None]
        extra = [steps[n] for n in joint.sorted(ledger.saved - joint.forward) if n in steps]
        forward = max(profile(self.forward + extra, {}, {*outputs, *ledger.saved})) + stored
        saved = sum(given.values())
        position: dict[Hashable, int] = {}
        for group in draft.groups:
            gradient = draft.gradient(group)
            if isinstance(gradient, Exact):
                continue
            early = group in draft.treatments.get(group.activation, Treatment()).summaries
            inputs = [layer.output_grad.node for layer in group.layers]
            inputs += [group.activation] * (gradient.reads_rows or not early)
            inputs += [("stored", group.activation)] * early
            steps[group] = Step(
                group,
                Kind.REDUCTION if early else Kind.KERNEL,
                tuple(inputs),
                group.factor_bytes(gradient),
            )
            for layer in group.layers:
                steps[layer.gradient] = Step(
                    layer.gradient, Kind.KERNEL, (group,), nodes.nbytes(layer.gradient)
                )
                position[layer.gradient] = max(joint.order[l.gradient] for l in group.layers)
        for node in joint.sorted(joint.backward):
            position[node] = max(
                [
                    position.get(node, joint.order[node]),
                    *(position.get(n, 0) for n in node.all_input_nodes),
                ]
            )
        schedule, done = [], set(ledger.saved)
        for node in sorted(position, key=lambda n: (position[n], joint.order[n])):
            needed, waiting = [], [node]
            while waiting:
                key = waiting.pop()
                if key not in done and key in steps:
                    done.add(key)
                    needed.append(key)
                    waiting += steps[key].inputs
            schedule += [
                steps[k]
                for k in sorted(needed, key=lambda k: joint.order.get(k, joint.order[node] - 0.5))
            ]
        tangents = {n: nodes.nbytes(n) for n in joint.backward if n.op == "placeholder"}
        gradients = [n for n in joint.outputs[joint.forward_outputs :] if n is not None]
        live = profile(schedule, given | tangents, {*gradients, *tangents})
        self.debug = live, schedule
        return Peak(forward, max(live), saved, sum(map(nodes.nbytes, joint.trainable)))
