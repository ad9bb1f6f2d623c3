"""Which linear layers are output heads, and whether each gains from never holding its logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.nn import functional

from rmm_fx import _torch
from rmm_fx._torch import example_value
from rmm_fx.passes import machine
from rmm_fx.passes.captured.find_heads import Head, Term, find_heads
from rmm_fx.passes.choose import is_head
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.inputs import Inputs
from rmm_fx.report import HeadReason
from rmm_fx.settings import Settings
from rmm_fx.sketches.table import AUTO, EXACT

# Smaller logits are not worth an operator of their own.
LEAST_BYTES = 2**23
# Where the row count varies, this batch says little of the next.
_LARGE_BATCH = 2**14


@dataclass(frozen=True)
class Layer:
    """One term of a head. `weight` is its position among the graph's inputs."""

    path: str
    weight: int
    shape: tuple[int, int]
    trainable: bool


@dataclass(frozen=True)
class Decision:
    """What is to be done with a head. With no `reason`, its logits are not held."""

    layers: tuple[Layer, ...]
    rows: int
    # The bytes of one logit, as the matmul gives it.
    entry_bytes: int
    chunk_rows: int
    has_loss: bool
    returned: bool
    reason: HeadReason | None


def decide(
    graph: fx.Graph, values: Sequence[Any], inputs: Inputs, enabled: bool
) -> list[tuple[Head, Decision]]:
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    heads = [head for head in find_heads(graph) if head.terms]
    inner = nodes.upstream_of([term.node for head in heads for term in head.terms], graph)
    tables = [example_value(n.args[1]) for n in graph.nodes if n.target is functional.embedding]
    vocabularies = {_torch.hint(table.shape[0]) for table in tables}.union(inputs.vocabularies)
    chosen = []
    for head in heads:
        classes, width = head.terms[0].shape
        last = head.terms[0].node not in inner and bool(head.returned or head.others)
        scores_words = last and is_head((classes, width), vocabularies)
        if not (scores_words or (head.losses and classes >= 2 * width)):
            continue
        weights = [positions[term.weight] for term in head.terms]
        layers = tuple(
            Layer(_path(term), at, term.shape, at in inputs.trainable)
            for term, at in zip(head.terms, weights, strict=True)
        )
        like = example_value(head.terms[0].node)
        rows = math.prod(like.shape[:-1])
        reasons = {
            HeadReason.OFF: not enabled,
            HeadReason.RULE: any(_has_a_sketch(at, inputs) for at in weights),
            HeadReason.NO_PARAMETER: not all(
                isinstance(values[at], nn.Parameter) for at in weights
            ),
            HeadReason.LOGITS_USED: bool(head.others),
            HeadReason.NOT_UNDERSTOOD: not head.is_understood or _torch.depends_on_data(rows),
            HeadReason.CAP_ALONE: not head.losses and any(s.capped for s in head.steps.values()),
            HeadReason.SMALL: not _gains(rows, layers[0], like.element_size()),
        }
        decision = Decision(
            layers,
            _torch.hint(rows),
            like.element_size(),
            machine.least_chunk_rows(like),
            bool(head.losses),
            bool(head.returned),
            next((reason for reason, holds in reasons.items() if holds), None),
        )
        chosen.append((head, decision))
    return chosen


def _path(term: Term) -> str:
    return next(reversed(nodes.module_paths(term.node)), "")


def _gains(rows: int, layer: Layer, entry_bytes: int) -> bool:
    """With fewer rows than inputs, the sum and the copy of a weight outweigh its logits."""
    most = _torch.upper_bound(rows) or _LARGE_BATCH
    classes, width = layer.shape
    return most * classes * entry_bytes >= LEAST_BYTES and (most >= width or not layer.trainable)


def _has_a_sketch(weight: int, inputs: Inputs) -> bool:
    """Whether a rule asks for a sketch. An exact gradient is within any noise limit."""

    def asks(settings: Settings) -> bool:
        return settings.sketch != EXACT and (settings.sketch != AUTO or (settings.ratio or 1) > 1)

    owners = inputs.trainable[weight].owners if weight in inputs.trainable else ()
    return any(owner.by_rule and asks(owner.settings) for owner in owners)
