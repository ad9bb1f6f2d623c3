"""Give each layer its choice of gradients, and gather the layers that can share a draw."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.names import Owner, nearest_caller
from rmm_fx.passes import machine, payoff
from rmm_fx.passes.choose import Choice, Exact, Facts, Gradient, choose, is_head
from rmm_fx.passes.find.layers import Layer
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.inputs import Inputs, Weight
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.report import Reason
from rmm_fx.sketches.estimator import Estimator, Fixed, summary_bytes
from rmm_fx.sketches.live_rows import CHUNK_ROWS, Payoff, sums_in_chunks

# Where the row count varies, this batch says little of the next: these stand in for it.
_LARGE_BATCH, _HUGE_BATCH = 2**14, 2**26
# Under a noise limit, later batches are taken to be this many times as large, and no smaller.
_GROWTH, _SMALL_BATCH = 4, 512


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that read one activation and share one draw. `facts` are the first one's."""

    layers: tuple[Layer, ...]
    facts: Facts
    choice: Choice

    @property
    def activation(self) -> Node:
        """The node that owns the memory of the layers' input."""
        return nodes.storage(self.layers[0].activation.node)

    @property
    def frees_input(self) -> bool:
        gradient = self.choice.with_input
        return not isinstance(gradient, Exact) or gradient.frees_input

    @property
    def may_draw(self) -> bool:
        return not isinstance(self.choice.with_input, Exact) or bool(self.choice.without_input)

    @property
    def exact_seconds(self) -> float:
        speed = machine.machine_for(nodes.value(self.layers[0].gradient)).flops
        return sum(layer.flops for layer in self.layers) / speed

    def seconds_saved(self, gradient: Gradient) -> float:
        """By the shorter matmuls."""
        if isinstance(gradient, Exact):
            return 0
        return self.exact_seconds * (1 - 1 / gradient.matmul_rows.ratio)

    def pays(self, estimator: Estimator) -> bool:
        """Whether sampling takes less time than it saves. On a CPU it is taken to."""
        x = self.layers[0].activation
        y_bytes = sum(nodes.nbytes(layer.output_grad.node) for layer in self.layers)
        summed_anyway = all(layer.bias_gradients for layer in self.layers)
        gathered = 2 * (nodes.nbytes(x.node) + y_bytes) / estimator.matmul_rows.ratio
        growth = 1 if isinstance(x.rows, int) else max(1, _LARGE_BATCH / _torch.hint(x.rows))
        device = machine.machine_for(nodes.value(x.node))
        spent = device.moving(
            y_bytes * (not summed_anyway) + gathered, machine.sampling_launches() / growth
        )
        return not device.launch or self.seconds_saved(estimator) > spent

    def summary_bytes(self, estimator: Estimator) -> int:
        """Where the row count varies, these rows' share of the bytes for a huge batch."""
        x = self.layers[0].activation
        batch = x.rows if isinstance(x.rows, int) else _HUGE_BATCH
        width, dtype = x.width * self.layers[0].experts, nodes.value(x.node).dtype
        return round(summary_bytes(estimator, batch, width, dtype) * _torch.hint(x.rows) / batch)

    def factor_bytes(self, estimator: Estimator) -> int:
        """The short matrices that backward forms for the matmuls."""
        first = self.layers[0]
        rows = estimator.matmul_rows.kept(_torch.hint(first.activation.rows)) * first.experts
        width = first.activation.width + sum(layer.output_grad.width for layer in self.layers)
        like = nodes.value(first.gradient)
        if not isinstance(estimator.rows, Fixed) and sums_in_chunks(like):
            rows = min(rows, CHUNK_ROWS)
        return rows * width * like.element_size()


def group_layers(joint: Joint, layers: Sequence[Layer], inputs: Inputs) -> list[Group]:
    """Only neighbours share a draw: it makes each one's output gradient wait for all the others."""
    tables = [nodes.source(n) for n in joint.forward if operator_name(n) == "embedding"]
    vocabularies = {nodes.shape(table)[0] for table in tables}.union(inputs.vocabularies)
    embedded = {index for table in tables for index in joint.weights.get(table, ())}
    groups: list[Group] = []
    for layer in layers:
        weight, rows = inputs.trainable[layer.weight], layer.activation.rows
        facts = Facts(
            layer.shape,
            head=layer.weight in embedded or (layer.last and is_head(layer.shape, vocabularies)),
            complex=nodes.value(layer.gradient).is_complex(),
            grouped=layer.offsets is not None,
            batched=layer.experts > 1,
            cuda_graphs=_in_cuda_graphs(layer.gradient),
            replicated=weight.replicated,
            data_dependent=_torch.depends_on_data(rows),
            rows=_torch.upper_bound(rows),
        )
        choice = choose(_owner(layer, weight), facts)
        if groups and _can_join(groups[-1], layer, choice):
            groups[-1] = dataclasses.replace(groups[-1], layers=(*groups[-1].layers, layer))
        else:
            groups.append(Group((layer,), facts, choice))
    return [_unless_too_small(group) for group in groups]


def searches_that_pay(input_gradients: Sequence[Node]) -> dict[Node, Payoff]:
    """The input gradients that are to leave out the rows with no gradient."""
    found = {}
    for node in input_gradients:
        y, weight = nodes.matrices(node)
        outputs, inputs = nodes.shape(weight)
        rows = _typical(nodes.value(y).shape[0])
        pays = payoff.of_input_gradient(rows, inputs, outputs, nodes.value(node))
        if pays and not _in_cuda_graphs(node):
            found[node] = pays
    return found


def _typical(rows: int) -> int:
    """Where the count varies, a tiny batch still pays for the kernels that a large one needs."""
    return rows if isinstance(rows, int) else max(_GROWTH * _torch.hint(rows), _SMALL_BATCH)


def _in_cuda_graphs(node: Node) -> bool:
    return nodes.value(node).is_cuda and _torch.captures_cuda_graphs()


def _owner(layer: Layer, weight: Weight) -> Owner:
    if not weight.owners:
        raise ValueError(
            f"the layers rules cannot be applied to a trainable {layer.shape[0]} x "
            f"{layer.shape[1]} weight, because no nn.Module holds it. Make it a module's parameter"
        )
    return weight.owners[nearest_caller([owner.name for owner in weight.owners], layer.path)]


def _can_join(group: Group, layer: Layer, choice: Choice) -> bool:
    first, gradient = group.layers[0], choice.with_input
    return (
        group.choice == choice
        and first.activation == layer.activation
        and first.offsets is layer.offsets
        and len(group.layers) < (math.inf if isinstance(gradient, Exact) else gradient.most_layers)
    )


def _unless_too_small(group: Group) -> Group:
    gradient, first = group.choice.with_input, group.layers[0]
    if group.choice.limited:
        rows, outputs = _typical(first.activation.rows), [layer.shape[0] for layer in group.layers]
        like = nodes.value(first.gradient)
        tuned = payoff.tuned(group.choice, rows, first.activation.width, outputs, like)
        return dataclasses.replace(group, choice=tuned)
    if group.choice.named or isinstance(gradient, Exact) or group.pays(gradient):
        return group
    return dataclasses.replace(group, choice=Choice(Exact(Reason.NO_GAIN)))
