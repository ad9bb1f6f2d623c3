"""Which tensors forward saves, and what it takes to do without one of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan import cost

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

    # The parameters and buffers that Inductor's backward reads. Any other may change before
    # backward with no harm under Inductor, so saving it means saving a copy.
    free: frozenset[Node]
    # Nodes that a treatment stores in another form, and gives back in backward.
    restored: set[Node] = field(default_factory=set)

    @classmethod
    def of(cls, joint: Joint, available: Collection[Node]) -> Ledger:
        """What the graph's backward pass uses, if forward offers `available`."""
        ledger = cls(joint, set(), set(), frozenset()).using(available)
        ledger.free = frozenset(n for n in ledger.saved if n in joint.static or n.op == "get_attr")
        return ledger

    def using(
        self,
        available: Collection[Node],
        ignoring: Collection[Node] = (),
        needing: Iterable[Node] = (),
    ) -> Ledger:
        """The same for a backward pass that lacks the `ignoring` nodes, and reads `needing` too."""
        joint = self.joint
        ledger = Ledger(joint, set(), set(), self.free, set(self.restored))
        waiting = [node for node in joint.outputs[joint.forward_outputs :] if node is not None]
        waiting += needing
        for node in joint.backward.difference(ignoring):
            waiting += node.all_input_nodes if nodes.holds_tensors(node) else ()
        while waiting:
            node = waiting.pop()
            if node in joint.backward or ledger.holds(node) or not nodes.holds_tensors(node):
                continue
            if node in available or node.op != "call_function":
                ledger.saved.add(node)
            else:
                ledger.recomputed.add(node)
                waiting += node.all_input_nodes
        return ledger

    @property
    def bytes(self) -> int:
        return sum(nodes.nbytes(node) for node in self.saved - self.free if node.op != "get_attr")

    def holds(self, node: Node) -> bool:
        return node in self.saved or node in self.recomputed or node in self.restored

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
            if node in self.free or node.op == "get_attr":
                return Recipe()
            if node.op != "call_function":
                copyable = node in self.joint.static and not any(map(_torch.mutates, node.users))
                return Recipe(extra=frozenset([node])) if copyable else None
            again = compute(node, depth)
            if nodes.is_view(node) or not nodes.is_tensor(node):
                return again
            if again is not None and again.extra_bytes < nodes.nbytes(node):
                return again
            return Recipe(extra=frozenset([node]), reads=frozenset([node]))

        return compute(target, 0)


def _merged(parts: Iterable[Recipe]) -> Recipe:
    steps, extra, reads = zip(
        *((part.steps, part.extra, part.reads) for part in parts), strict=True
    )
    return Recipe(frozenset().union(*steps), frozenset().union(*extra), frozenset().union(*reads))
