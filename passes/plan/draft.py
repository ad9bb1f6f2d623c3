"""A plan while it is being made: what treatments look at to offer moves."""

from __future__ import annotations

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes.choose import Exact, Gradient
from rmm_fx.passes.find.roundable import Roundable
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan.decisions import Move, Treatment
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.plan.ledger import Ledger, Recipe
from rmm_fx.sketches.live_rows import Payoff

_SEED_BYTES = 8


class Draft:
    """It starts from `baseline`, which is what backward uses under Inductor."""

    def __init__(
        self,
        baseline: Ledger,
        groups: Sequence[Group],
        searches: Mapping[Node, Payoff],
        roundable: Roundable,
    ) -> None:
        self.searches, self.roundable = searches, roundable
        self.joint, self.baseline, self.groups = baseline.joint, baseline, groups
        self.treatments: dict[Node, Treatment] = {}
        # Nodes that no recipe may run again.
        self.pinned: set[Node] = set()
        # For each activation, the groups that could do without its being saved.
        self.readers: dict[Node, list[Group]] = defaultdict(list)
        flexible = [group for group in groups if group.frees_input]
        for group in flexible:
            self.readers[group.activation].append(group)
        self._gradient_nodes = {layer.gradient for group in flexible for layer in group.layers}
        # Inductor may save a padded copy of an input; here the input itself takes its place.
        unheld = {node for node in self.readers if not baseline.holds(node)}
        self.ledger = baseline.using(baseline.saved | unheld, self._gradient_nodes, self.readers)
        sketched = [group for group in groups if group.may_draw]
        seeds = _SEED_BYTES * len({nodes.value(group.activation).device for group in sketched})
        self.bytes = self.ledger.bytes + seeds

    def fork(self) -> Draft:
        """A copy that moves can be made on apart."""
        other, ledger = copy.copy(self), self.ledger
        other.treatments = dict(self.treatments)
        other.ledger = dataclasses.replace(
            ledger,
            saved=set(ledger.saved),
            recomputed=set(ledger.recomputed),
            restored=set(ledger.restored),
        )
        return other

    def activations(self) -> set[Node]:
        """What forward saves in any form, and what it once did."""
        return (self.ledger.saved | self.treatments.keys()) - self.joint.static

    def gradient(self, group: Group) -> Gradient:
        summaries = self.treatments.get(group.activation, Treatment()).summaries
        return summaries.get(group, group.choice.with_input)

    def is_summarised(self, group: Group) -> bool:
        """Whether forward saves a summary of the group's input."""
        return group in self.treatments.get(group.activation, Treatment()).summaries

    def bytes_of(self, activation: Node) -> int:
        """What forward now saves of an activation, as it is or in another form."""
        stored = self.treatments.get(activation, Treatment()).stored_bytes
        return stored + (nodes.nbytes(activation) if activation in self.ledger.saved else 0)

    def other_uses(self, activation: Node) -> list[Node]:
        """The nodes that read an activation in backward, bar its `readers`' weight gradients."""
        found, waiting = [], [activation]
        while waiting:
            node = waiting.pop()
            for user in node.users:
                again = user in self.ledger.recomputed
                if again and nodes.is_view(user):
                    waiting.append(user)
                elif again or (user in self.joint.backward and user not in self._gradient_nodes):
                    found += [user] * nodes.holds_tensors(user)
        return found

    def derived_from(self, activation: Node) -> Recipe | None:
        """If those uses are small enough to save in its place, as a ReLU's mask is, saving them."""
        derived = Recipe(extra=frozenset(self.other_uses(activation)))
        possible = all(n in self.ledger.recomputed and nodes.is_pointwise(n) for n in derived.extra)
        return derived if possible and 2 * derived.extra_bytes <= nodes.nbytes(activation) else None

    def results_of(self, steps: frozenset[Node]) -> set[Node]:
        """The saved nodes that these steps give. An operator that runs gives all of its results."""
        items = {user for step in steps for user in step.users if operator_name(user) == "getitem"}
        return self.ledger.saved & (steps | items)

    def make(self, move: Move) -> None:
        ledger, recipe = self.ledger, move.treatment.recipe
        dropped = self.results_of(recipe.steps) | (ledger.saved & {move.activation})
        added = recipe.extra - ledger.saved
        self.bytes += sum(map(nodes.nbytes, added)) - sum(map(nodes.nbytes, dropped))
        self.bytes -= self.treatments.get(move.activation, Treatment()).stored_bytes
        self.bytes += move.treatment.stored_bytes
        self.treatments[move.activation] = move.treatment
        ledger.saved -= dropped
        ledger.saved |= added
        ledger.recomputed -= added
        ledger.recomputed |= recipe.steps | (dropped - {move.activation})
        ledger.restored.discard(move.activation)
        if move.treatment.restores:
            ledger.restored.add(move.activation)

    def tidied(self) -> Draft:
        """A copy that saves nothing that backward no longer reads."""
        ledger, replaced, needed = self.ledger, set[Node](), set[Node]()
        for group in self.groups:
            if not isinstance(gradient := self.gradient(group), Exact):
                replaced.update(layer.gradient for layer in group.layers)
                if gradient.reads_rows or not self.is_summarised(group):
                    needed.add(group.layers[0].activation.node)
        untouched = self.baseline.saved - ledger.recomputed - self.treatments.keys()
        other = self.fork()
        other.ledger = ledger.using(ledger.saved | untouched, replaced, needed)
        other.bytes += other.ledger.bytes - ledger.bytes
        return other
