"""The move that saves sketches in place of a layer's input."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from rmm_fx.passes import machine
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan.decisions import Fidelity, Move, Summarise
from rmm_fx.passes.plan.draft import Draft


def for_layers(draft: Draft, activation: Node) -> Iterator[Move]:
    groups = draft.readers.get(activation, [])
    summaries = {g: g.choice.without_input for g in groups if g.choice.without_input}
    derived = draft.derived_from(activation) if groups and len(summaries) == len(groups) else None
    if derived is None:
        return
    size = nodes.nbytes(activation)
    stored = sum(group.summary_bytes(estimator) for group, estimator in summaries.items())
    freed = size - derived.extra_bytes - stored
    if freed <= 0:
        return
    treatment = Summarise(derived, stored, summaries)
    if all(estimator == group.choice.with_input for group, estimator in summaries.items()):
        # The same sketch would be formed in backward anyway.
        yield Move(activation, treatment, freed, 0)
    else:
        seconds = machine.machine_for(nodes.value(activation)).moving(size)
        yield Move(activation, treatment, freed, seconds, Fidelity.UNBIASED)
