"""Which tensors forward saves, and what it takes to do without one of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes import cost
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.joint import Joint

_LONGEST_CHAIN = 100


@dataclass(frozen=True)
class Recipe:
    """A way to get a tensor in backward: save `extra`, read `reads`, run `steps`."""

    steps: frozenset[Node] = frozenset()
    extra: frozenset[Node] = frozenset()
    reads: frozenset[Node] = frozenset()

    @property
    def extra_bytes(self) -> int:
        return sum(map(nodes.nbytes, self.extra))

    @property
    def heavy_time(self) -> float:
        return sum(sorted(cost.heavy_time(step) or 0 for step in self.steps))


@dataclass
class Ledger:
    """The tensors that backward reads from memory, and the forward nodes that it runs again."""

    joint: Joint
    saved: set[Node]
    recomputed: set[Node]

    @classmethod
    def of(
        cls, joint: Joint, available: Collection[Node], ignoring: Collection[Node] = ()
    ) -> Ledger:
        """What backward uses of `available`, leaving out what only the `ignoring` nodes read."""
        ledger = cls(joint, set(), set())
        waiting = [node for node in joint.outputs[joint.forward_outputs :] if node is not None]
        for node in joint.backward.difference(ignoring):
            waiting += node.all_input_nodes if nodes.holds_tensors(node) else ()
        while waiting:
            node = waiting.pop()
            if node in joint.backward or node in ledger.recomputed or not nodes.holds_tensors(node):
                continue
            if node in available or node.op != "call_function":
                ledger.saved.add(node)
            else:
                ledger.recomputed.add(node)
                waiting += node.all_input_nodes
        return ledger

    @property
    def bytes(self) -> int:
        return sum(nodes.nbytes(node) for node in self.saved - self.joint.static)

    def holds(self, node: Node) -> bool:
        return node in self.saved or node in self.recomputed

    def recipe(self, target: Node, allowed: Callable[[Node], bool]) -> Recipe | None:
        """The way to compute `target` from `allowed` steps that saves the fewest bytes more."""
        known: dict[Node, Recipe | None] = {}

        def compute(node: Node, depth: int) -> Recipe | None:
            runnable = nodes.is_view(node) or allowed(node)
            if node.op != "call_function" or not runnable or depth > _LONGEST_CHAIN:
                return None
            if _torch.depends_on_data(nodes.value(node)):
                return None
            parts = [Recipe(steps=frozenset([node]))]
            for argument in filter(nodes.holds_tensors, node.all_input_nodes):
                if argument not in known:
                    known[argument] = obtain(argument, depth + 1)
                if (part := known[argument]) is None:
                    return None
                parts.append(part)
            return _merged(parts)

        def obtain(node: Node, depth: int) -> Recipe | None:
            if self.holds(node):
                return Recipe(reads=frozenset([node]) - self.joint.static)
            if node.op != "call_function":
                # A buffer or a batch that Inductor would not save may change before backward.
                stable = node in self.joint.parameters or node.op == "get_attr"
                return Recipe() if stable and not any(map(_torch.mutates, node.users)) else None
            again = compute(node, depth)
            if nodes.is_view(node) or not nodes.is_tensor(node):
                return again
            if again is not None and again.extra_bytes < nodes.nbytes(node):
                return again
            return Recipe(extra=frozenset([node]), reads=frozenset([node]))

        return compute(target, 0)

    def follow(self, recipe: Recipe) -> None:
        """Stop saving what the recipe computes."""
        self.saved -= self.freed_by(recipe)
        self.saved |= recipe.extra
        self.recomputed |= recipe.steps

    def freed_by(self, recipe: Recipe) -> set[Node]:
        """An operator that runs again gives all of its results."""
        results = {
            user for step in recipe.steps for user in step.users if operator_name(user) == "getitem"
        }
        return self.saved & (recipe.steps | results)

    def smaller_stand_ins(self, node: Node, ignoring: Collection[Node]) -> list[Node] | None:
        """Smaller tensors that hold all that backward reads of `node`, such as a ReLU's mask."""
        found, waiting = [], [node]
        while waiting:
            for user in waiting.pop().users:
                if (
                    user in self.joint.backward
                    and user not in ignoring
                    and nodes.holds_tensors(user)
                ):
                    return None
                if user in self.recomputed and nodes.is_view(user):
                    waiting.append(user)
                elif user in self.recomputed:
                    found.append(user)
        small = 2 * sum(map(nodes.nbytes, found)) <= nodes.nbytes(node)
        return found if found and small and all(map(nodes.is_pointwise, found)) else None


def _merged(parts: Iterable[Recipe]) -> Recipe:
    steps, extra, reads = zip(
        *((part.steps, part.extra, part.reads) for part in parts), strict=True
    )
    return Recipe(frozenset().union(*steps), frozenset().union(*extra), frozenset().union(*reads))
