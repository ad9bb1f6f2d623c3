"""Decide, for each saved activation, how its layers get their gradients. Nothing is edited here."""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.names import Owner, nearest_caller
from rmm_fx.passes import cost, rules
from rmm_fx.passes import machine as machines
from rmm_fx.passes.find import Layer
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.joint import Joint
from rmm_fx.passes.ledger import Ledger
from rmm_fx.report import Reason
from rmm_fx.settings import Settings
from rmm_fx.sketches.estimator import summary_bytes
from rmm_fx.sketches.table import AUTO, EXACT, IMPORTANCE

_LARGE_BATCH, _HUGE_BATCH = 2**14, 2**26


@dataclass(frozen=True)
class Weight:
    """What the backend knows of a trainable input that the joint graph does not show."""

    owners: tuple[Owner, ...]
    replicated: bool = False


@dataclass(frozen=True)
class Parameters:
    """Which inputs of the compiled function are parameters, by position."""

    trainable: Mapping[int, Weight]
    frozen: tuple[int, ...] = ()


class Input(enum.Enum):
    """Where backward gets a layer's input."""

    HELD = "backward has it anyway"
    REBUILT = "computed from what backward has"
    REPLACED = "a sketch is saved in its place"
    KEPT = "saved for this gradient alone"


@dataclass(frozen=True)
class Group:
    """Layers that read one activation and share one draw. With a `reason`, they stay exact."""

    layers: tuple[Layer, ...]
    settings: Settings
    reason: Reason | None = None
    input: Input = Input.KEPT
    bytes_freed: int = 0

    @property
    def time_saved(self) -> float:
        machine = machines.machine_for(nodes.value(self.layers[0].gradient))
        flops = sum(layer.flops for layer in self.layers)
        return (
            0
            if self.reason
            else flops
            * (1 - 1 / rules.estimator_for(self.settings).matmul_rows.ratio)
            / machine.flops
        )


@dataclass(frozen=True)
class Plan:
    groups: tuple[Group, ...]
    saved: frozenset[Node]


def plan(
    joint: Joint, layers: Sequence[Layer], weights: Mapping[int, Weight], before: Ledger
) -> Plan:
    """`before` is what backward uses with exact gradients. The plan never takes more bytes."""
    by_storage: dict[Node, list[Group]] = defaultdict(list)
    for group in _groups(joint, layers, weights):
        by_storage[nodes.storage(group.layers[0].activation.node)].append(group)
    untouched = [g for groups in by_storage.values() for g in groups if g.settings.sketch == EXACT]
    gradients = {layer.gradient for layer in layers} - {
        layer.gradient for g in untouched for layer in g.layers
    }
    ledger = Ledger.of(joint, before.saved, ignoring=gradients)
    decided = []
    for stored in joint.sorted(by_storage):
        groups = [group for group in by_storage[stored] if group.settings.sketch != EXACT]
        if groups:
            decided += _place(stored, groups, ledger, before, gradients)
    decided = sorted([*decided, *untouched], key=lambda group: joint.order[group.layers[0].forward])
    return Plan(tuple(decided), frozenset(ledger.saved))


def _groups(joint: Joint, layers: Sequence[Layer], weights: Mapping[int, Weight]) -> list[Group]:
    """Only neighbours share a draw: it makes each one's output gradient wait for all the others."""
    tables = [node for node in joint.forward if operator_name(node) == "embedding"]
    vocabularies = {nodes.shape(nodes.source(node))[0] for node in tables}
    embedded = {index for node in tables for index in joint.weights.get(nodes.source(node), ())}
    groups: list[Group] = []
    for layer in layers:
        weight = weights[layer.weight]
        owner = weight.owners[nearest_caller([owner.name for owner in weight.owners], layer.path)]
        head = layer.weight in embedded or (layer.last and rules.is_head(layer.shape, vocabularies))
        settings, reason = rules.settle(owner, layer.shape, head)
        if settings.sketch != EXACT and (obstacle := _obstacle(layer, settings, weight)):
            settings, reason = rules.left_alone(settings), obstacle
        elif layer.offsets is not None and reason is None:
            # Centring needs each expert's column sums, which would cost another grouped matmul.
            settings = dataclasses.replace(settings, sketch=IMPORTANCE, center=False, rank=0)
        previous = groups[-1] if groups else None
        if (
            previous
            and (previous.settings, previous.reason) == (settings, reason)
            and previous.layers[0].activation == layer.activation
            and previous.layers[0].offsets is layer.offsets
            and (len(previous.layers) < 3 or settings.sketch not in (AUTO, IMPORTANCE))
        ):
            groups[-1] = dataclasses.replace(previous, layers=(*previous.layers, layer))
        else:
            groups.append(Group((layer,), settings, reason))
    return groups


def _obstacle(layer: Layer, settings: Settings, weight: Weight) -> Reason | None:
    """What keeps a layer exact whatever the policy says."""
    rows = layer.activation.rows
    if _torch.depends_on_data(rows):
        return Reason.DATA_DEPENDENT
    if weight.replicated:
        return Reason.REPLICATED
    if _torch.known(rows <= settings.min_rows):
        return Reason.FEW_ROWS
    if layer.offsets is not None and settings.sketch not in (AUTO, IMPORTANCE):
        return Reason.GROUPED
    return None


def _place(
    stored: Node, groups: list[Group], ledger: Ledger, before: Ledger, gradients: set[Node]
) -> list[Group]:
    """Choose where the groups that read `stored` get it from, and enter that in the ledger."""
    size = nodes.nbytes(stored)
    groups = [_unless_too_small(group) for group in groups]
    stand_ins = ledger.smaller_stand_ins(stored, gradients) if stored in ledger.saved else None
    if stored not in before.saved or (ledger.holds(stored) and stand_ins is None):
        _require(stored, ledger, before)
        return [_resolved(group, Input.HELD) for group in groups]

    sampled = all(group.settings.sketch in (AUTO, IMPORTANCE) for group in groups)
    if sampled and stand_ins is None and (rebuilt := _rebuilt(stored, groups, ledger)):
        return rebuilt

    sketches = [_resolved(group, Input.REPLACED) for group in groups]
    freed = size - sum(map(nodes.nbytes, stand_ins or ())) - sum(map(_summary_bytes, sketches))
    if freed > 0 and all(map(_worth_replacing, groups)):
        ledger.saved.discard(stored)
        ledger.saved.update(stand_ins or ())
        ledger.recomputed.difference_update(stand_ins or ())
        return _crediting(freed, sketches)

    if not sampled and stand_ins is None and (rebuilt := _rebuilt(stored, groups, ledger)):
        return rebuilt
    ledger.saved.add(stored)
    return [_resolved(group, Input.KEPT) for group in groups]


def _require(node: Node, ledger: Ledger, before: Ledger) -> None:
    """Get `node` the way Inductor does, as it may from a checkpoint."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if before.holds(node) and not ledger.holds(node):
            (ledger.saved if node in before.saved else ledger.recomputed).add(node)
            waiting += () if node in before.saved else node.all_input_nodes


def _rebuilt(stored: Node, groups: list[Group], ledger: Ledger) -> list[Group] | None:
    """Enter a cheap way to compute `stored` again, if there is one, and return the groups on it."""
    machine = machines.machine_for(nodes.value(stored))
    size = nodes.nbytes(stored)
    exact = all(group.reason in (Reason.NO_GAIN, Reason.NARROW) for group in groups)
    if exact and size < 2 * machine.launch * machine.bandwidth:
        return None

    recipe = ledger.recipe(stored, cost.is_light)
    # Attention written out as matmuls ends in a small product of two activations.
    products = {
        node for node in (recipe.extra if recipe else ()) if _is_attention_product(node, ledger)
    }
    if products:
        deeper = ledger.recipe(stored, lambda node: cost.is_light(node) or node in products)
        if deeper and deeper.heavy_time <= sum(group.time_saved for group in groups):
            recipe = deeper
    if recipe is None or 2 * recipe.extra_bytes > size:
        return None
    ledger.follow(recipe)
    groups = [_resolved(group, Input.REBUILT) for group in groups]
    freed = size - recipe.extra_bytes
    summaries = sum(
        _summary_bytes(group) for group in groups if group.settings.sketch == IMPORTANCE
    )
    if summaries < freed:
        return _crediting(freed - summaries, groups)
    return _crediting(freed, [dataclasses.replace(group, input=Input.HELD) for group in groups])


def _is_attention_product(node: Node, ledger: Ledger) -> bool:
    weights = ledger.joint.weights
    return operator_name(node) == "bmm" and not any(m in weights for m in nodes.matrices(node))


def _unless_too_small(group: Group) -> Group:
    if group.reason or group.settings.sketch != AUTO or pays(group):
        return group
    exact = rules.only_rebuilt(group.settings)
    return dataclasses.replace(group, settings=exact, reason=Reason.NO_GAIN)


def pays(group: Group) -> bool:
    """Whether sampling takes less time than it saves. On a CPU it is taken to."""
    first = group.layers[0]
    x = nodes.value(first.activation.node)
    x_bytes = nodes.nbytes(first.activation.node)
    y_bytes = sum(nodes.nbytes(layer.output_grad.node) for layer in group.layers)
    summed_anyway = all(layer.bias_gradients for layer in group.layers)
    moved = y_bytes * (not summed_anyway) + 2 * (x_bytes + y_bytes) / group.settings.ratio
    # Where the row count varies, this batch says little of the next: allow for a large one.
    rows = first.activation.rows
    growth = 1 if isinstance(rows, int) else max(1, _LARGE_BATCH / _torch.hint(rows))
    launches = machines.sampling_launches()
    machine = machines.machine_for(x)
    return not machine.launch or group.time_saved > machine.moving(moved, launches / growth)


def _worth_replacing(group: Group) -> bool:
    shapes = [layer.shape for layer in group.layers]
    return group.reason is None and rules.may_store(group.settings, shapes)


def _summary_bytes(group: Group) -> int:
    """Where the row count varies, these rows' share of the bytes for a huge batch."""
    if group.reason:
        return 0
    activation = group.layers[0].activation
    rows, width = _torch.hint(activation.rows), activation.width * group.layers[0].experts
    batch = rows if isinstance(activation.rows, int) else _HUGE_BATCH
    dtype = nodes.value(activation.node).dtype
    return round(
        summary_bytes(rules.estimator_for(group.settings), batch, width, dtype) * rows / batch
    )


def _resolved(group: Group, where: Input) -> Group:
    settings = rules.resolve_auto(group.settings, where is Input.REPLACED)
    return dataclasses.replace(group, settings=settings, input=where)


def _crediting(freed: int, groups: list[Group]) -> list[Group]:
    return [dataclasses.replace(groups[0], bytes_freed=freed), *groups[1:]]
