"""Give training under each policy the whole of Dynamo's recompile limit.

Dynamo counts all graphs of a function together, and at the limit never compiles it again. So a few
generation or evaluation calls, or a sweep over policies, would leave training to run eagerly.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from rmm_fx import _torch


@dataclass
class _Compiles:
    """Each counter says how often each of Dynamo's frames has been compiled."""

    seen: Counter[int] = field(default_factory=Counter)
    by_kind: dict[Hashable, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    # For each kind, the most compiles that other kinds have made of one frame.
    others: dict[Hashable, int] = field(default_factory=dict)

    def new(self) -> Counter[int]:
        """The compiles since the last look."""
        now = _torch.compiles_by_frame()
        if now.total() == self.seen.total():
            return Counter()
        found, self.seen = now - self.seen, now.copy()
        return found

    def by_others(self, kind: Hashable) -> int:
        if kind not in self.others:
            rest = sum((count for k, count in self.by_kind.items() if k != kind), Counter[int]())
            self.others[kind] = max(rest.values(), default=0)
        return self.others[kind]


# Dynamo's own counts are the process's too.
_compiles = _Compiles()


def forget() -> None:
    for table in vars(_compiles).values():
        table.clear()


@contextlib.contextmanager
def own_limit(policy: Hashable, training: bool, frames: set[int]) -> Iterator[None]:
    """For one call. `frames` gathers those that such calls of the same function have compiled."""
    kind = policy, training
    limit, total_limit = _torch.recompile_limits()
    own, others = _compiles.by_kind[kind], _compiles.by_others(kind)
    # Inference must never reach the limit. Once it has had its share, new cases run eagerly.
    spent = not training and any(own[frame] >= limit for frame in frames)
    room = others + (limit if training else total_limit)
    _compiles.new()
    try:
        with _torch.compiling_up_to(room, total_limit + others, at_all=not spent):
            yield
    finally:
        if new := _compiles.new():
            own.update(new)
            frames.update(new)
            _compiles.others.clear()
