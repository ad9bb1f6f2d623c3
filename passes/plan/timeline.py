"""Predict a draft's peak: the steps that forward and backward would run, in their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes.choose import Exact
from rmm_fx.passes.find.heads import ChunkedHead
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan import cost
from rmm_fx.passes.plan.decisions import Peak
from rmm_fx.passes.plan.draft import Draft
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.plan.liveness import Kind, Step, liveness
from rmm_fx.report import Memory

# Larger chunks than this many times the smallest are no quicker.
_MOST_CHUNK_GROWTH = 4


class _Stored(NamedTuple):
    """The tensors that a treatment saves in an activation's place."""

    activation: Node


class Timeline:
    def __init__(self, joint: Joint, heads: Sequence[ChunkedHead] = ()) -> None:
        self._joint, self._heads = joint, heads
        self._steps = {
            node: _step(node)
            for node in self._joint.graph.nodes
            if node.op == "call_function" and nodes.holds_tensors(node)
        }
        self._early_gradients = {node for head in heads for node in head.weight_gradients}
        for head in heads:
            # All of its results are alive beside its scratch, which the last of them lets go.
            scratch = head.scratch(head.least_rows)
            self._steps[head.node] = dataclasses.replace(self._steps[head.node], bytes=scratch)

    def peak(self, draft: Draft) -> Peak:
        """The draft is a tidied one. Each head has its smallest chunks."""
        return self._run(draft)[0]

    def chunk_rows(self, draft: Draft) -> dict[Node, int]:
        """Each head's chunks grow into half of the memory that is predicted to be spare."""
        if not self._heads:
            return {}
        peak, live = self._run(draft)
        chunks = {}
        for head in self._heads:
            used = max(live.get(node, 0) for node in (head.node, *head.node.users))
            multiple = 1 + (peak.highest - used) // (2 * head.row_bytes * head.least_rows)
            chunks[head.node] = head.least_rows * min(multiple, _MOST_CHUNK_GROWTH)
        return chunks

    def _run(self, draft: Draft) -> tuple[Peak, dict[Hashable, int]]:
        """The peak, and the bytes alive at each step."""
        joint, treatments, ledger = self._joint, draft.treatments, draft.ledger
        stored: dict[Hashable, int] = {_Stored(n): t.stored_bytes for n, t in treatments.items()}
        saved = {node: nodes.nbytes(node) for node in ledger.saved if node in self._steps}
        outputs, gradients = (
            [node for node in part if node is not None]
            for part in (
                joint.outputs[: joint.forward_outputs],
                joint.outputs[joint.forward_outputs :],
            )
        )
        ran = joint.sorted((joint.forward | ledger.saved) & self._steps.keys())
        first = liveness([self._steps[node] for node in ran], {}, [*outputs, *ledger.saved])
        forward = [count + sum(stored.values()) for count in first.totals()]
        # Autograd holds the output gradients until backward returns.
        tangents = {node: nodes.nbytes(node) for node in joint.backward if node.op == "placeholder"}
        later = list(self._backward(draft))
        second = liveness(
            later,
            given=dict([*saved.items(), *stored.items(), *tangents.items()]),
            results=[*gradients, *tangents],
            borrowed=list(map(nodes.storage, outputs)),
        )
        backward, early = second.totals(), saved.keys() & self._early_gradients
        activations, formed = (
            [*saved.keys() - early, *stored],
            {*map(nodes.storage, gradients), *early},
        )
        at_first, at_second = forward.index(max(forward)), backward.index(max(backward))
        peak = Peak(
            Memory(
                max(forward),
                first.of(activations, at_first) + sum(stored.values()),
                first.of(early, at_first),
            ),
            Memory(max(backward), second.of(activations, at_second), second.of(formed, at_second)),
            sum(saved.values()) + sum(stored.values()),
            sum(map(nodes.nbytes, joint.trainable)),
        )
        live = dict[Hashable, int](zip(ran, forward, strict=False))
        return peak, live | {step.key: count for step, count in zip(later, backward, strict=False)}

    def _backward(self, draft: Draft) -> Iterator[Step]:
        """As the partitioner orders it: what is recomputed runs just before its first reader."""
        order, ledger = dict[Hashable, int](self._joint.order.items()), draft.ledger
        steps: dict[Hashable, Step] = {step.key: step for step in self._steps.values()}
        for node in ledger.restored:
            steps[node] = Step(node, Kind.POINTWISE, (_Stored(node),), nodes.nbytes(node))
        times: dict[Node, int] = {}
        for group in draft.groups:
            if sketched := _sketch_steps(draft, group):
                steps |= {step.key: step for step in sketched}
                # Each gradient waits for the draw, which waits for every layer's output gradient.
                gradients = [layer.gradient for layer in group.layers]
                times |= dict.fromkeys(gradients, max(map(order.__getitem__, gradients)))

        done: set[Hashable] = set(ledger.saved)
        for node in self._scheduled(times, draft.searches):
            needed, waiting = [], list[Hashable]([node])
            while waiting:
                if (key := waiting.pop()) not in done and key in steps:
                    done.add(key)
                    needed.append(steps[key])
                    waiting += steps[key].inputs
            # A draw has no place in the graph yet, and comes just before the gradient.
            yield from sorted(needed, key=lambda step: order.get(step.key, order[node] - 0.5))

    def _scheduled(self, delayed: Mapping[Node, int], unfused: Collection[Node]) -> list[Node]:
        """Backward's own nodes in their order, if the `delayed` ones run at these positions."""
        joint, times = self._joint, dict[Node, int]()
        for node in joint.sorted(joint.backward):
            fused = None if node in unfused else _sum_fused_with(node)
            own = delayed.get(node, joint.order[fused or node])
            times[node] = max([own, *(times.get(n, 0) for n in node.all_input_nodes)])
        return sorted(times, key=times.__getitem__)


def _sketch_steps(draft: Draft, group: Group) -> list[Step]:
    """Forming the short factors, and then each layer's matmul."""
    gradient = draft.gradient(group)
    if isinstance(gradient, Exact):
        return []
    summarised = draft.is_summarised(group)
    inputs: list[Hashable] = [layer.output_grad.node for layer in group.layers]
    inputs += [_Stored(group.activation)] * summarised
    inputs += [group.activation] * (gradient.reads_rows or not summarised)
    # With forward's summary, only the rows that are drawn are computed again.
    kind = Kind.REDUCTION if summarised else Kind.KERNEL
    return [
        Step(group, kind, tuple(inputs), group.factor_bytes(gradient)),
        *(
            Step(layer.gradient, Kind.KERNEL, (group,), nodes.nbytes(layer.gradient))
            for layer in group.layers
        ),
    ]


def _step(node: Node) -> Step:
    inputs = tuple(filter(nodes.holds_tensors, node.all_input_nodes))
    if nodes.is_view(node):
        return Step(node, Kind.VIEW, inputs[:1], 0)
    if operator_name(node) == "getitem":
        # The operator's own step takes no bytes, and each of its results is written here.
        kind = Kind.POINTWISE if cost.is_fused(nodes.source(node)) else Kind.REDUCTION
    elif cost.is_fused(node):
        kind = Kind.POINTWISE
    else:
        kind = Kind.REDUCTION if cost.is_light(node) else Kind.KERNEL
    return Step(node, kind, inputs, nodes.nbytes(node), "index_put" in operator_name(node))


def _sum_fused_with(node: Node) -> Node | None:
    """Inductor turns `mm(a, b) + c` into one `addmm`, so `a` and `b` live until `c` is ready.

    A tied head's gradient thus waits for the embedding's, and holds the gradient of the logits.
    """
    if operator_name(node) != "mm" or len(node.users) != 1:
        return None
    (user,) = node.users
    return user if operator_name(user) == "add" and nodes.shape(user) == nodes.shape(node) else None
