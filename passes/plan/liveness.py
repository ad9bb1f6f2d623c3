"""The bytes that are alive at each step of a program, once Inductor has fused it."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

# Inductor writes out a pointwise result with several users if it reads more buffers than this.
_MOST_READS = 4


class Kind(enum.Enum):
    # It uses the memory of its first input.
    VIEW = enum.auto()
    # Its readers compute it on the fly where they can.
    POINTWISE = enum.auto()
    # It writes its result, and computes pointwise inputs on the fly.
    REDUCTION = enum.auto()
    # A library's kernel, such as a matmul: its inputs must be in memory.
    KERNEL = enum.auto()


@dataclass(frozen=True)
class Step:
    key: Hashable
    kind: Kind
    inputs: tuple[Hashable, ...]
    bytes: int
    # Whether it changes a few entries of a large input, which Inductor does in place.
    scatters: bool = False


@dataclass(frozen=True)
class Liveness:
    """Each buffer's bytes, the step from which it is alive, and the step from which it is not."""

    buffers: Mapping[Hashable, tuple[int, int, int]]
    steps: int

    def totals(self) -> list[int]:
        """The bytes alive at each step, and after the last."""
        changes = [0] * (self.steps + 2)
        for size, start, stop in self.buffers.values():
            changes[start] += size
            changes[stop] -= size
        return list(itertools.accumulate(changes[:-1]))

    def of(self, keys: Collection[Hashable], time: int) -> int:
        spans = (self.buffers[key] for key in keys if key in self.buffers)
        return sum(size for size, start, stop in spans if start <= time < stop)


def liveness(
    steps: Sequence[Step],
    given: Mapping[Hashable, int],
    results: Collection[Hashable],
    borrowed: Collection[Hashable] = (),
) -> Liveness:
    """`given` is alive at the start, and `results` at the end. Other inputs count as nothing.

    What is `borrowed` is freed after its last use, but never written over.
    """
    owners, reads = _buffers(steps, results)
    kept = {owners.get(key, key) for key in results}
    protected = kept.union(borrowed)
    sizes = {**given, **{steps[time].key: steps[time].bytes for time in reads}}
    last = {key: time for time, keys in reads.items() for key in (steps[time].key, *keys)}

    starts = dict.fromkeys(given, 0)
    for time, keys in reads.items():
        step = steps[time]
        # A fused kernel writes over an input of the same size that nothing reads again.
        in_place = (step.kind is Kind.POINTWISE or step.scatters) and any(
            last[key] == time and sizes.get(key) == step.bytes for key in keys - protected
        )
        starts[step.key] = time + in_place
    stops = {key: len(steps) + 1 if key in kept else last.get(key, -1) + 1 for key in sizes}
    return Liveness({key: (sizes[key], starts[key], stops[key]) for key in sizes}, len(steps))


def _buffers(
    steps: Sequence[Step], results: Collection[Hashable]
) -> tuple[dict[Hashable, Hashable], dict[int, set[Hashable]]]:
    """The owner of each view's memory, and the buffers read by each step that writes one."""
    owners: dict[Hashable, Hashable] = {}
    users: dict[Hashable, list[Kind]] = defaultdict(list)
    for step in steps:
        inputs = [owners.get(key, key) for key in step.inputs]
        if step.kind is Kind.VIEW:
            owners[step.key] = inputs[0]
        else:
            for key in inputs:
                users[key].append(step.kind)
    for key in results:
        users[owners.get(key, key)].append(Kind.KERNEL)

    fused: dict[Hashable, set[Hashable]] = {}
    reads: dict[int, set[Hashable]] = {}
    for time, step in enumerate(steps):
        if step.kind is Kind.VIEW:
            continue
        inputs = [owners.get(key, key) for key in step.inputs]
        buffers = {buffer for key in inputs for buffer in fused.get(key, [key])}
        costly = len(users[step.key]) > 1 and len(buffers) > _MOST_READS and step.bytes
        if step.kind is Kind.POINTWISE and Kind.KERNEL not in users[step.key] and not costly:
            fused[step.key] = buffers
        else:
            reads[time] = buffers
    return owners, reads
