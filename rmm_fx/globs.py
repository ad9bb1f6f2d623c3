"""Match the patterns of rules against the names of layers.

A pattern matches a name if it is a glob for that layer or for a module that holds it. A leading
`*.` may match nothing.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

# What fnmatch takes for a wildcard. A `[` that is never closed stands for itself.
_WILDCARD = re.compile(r"[*?]|\[!?+\]?+[^\]]*+\]")

# Consecutive parts of a dotted name.
_Run = tuple[str, ...]


class _Glob:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        # No wildcard in brackets can start after the last `]`, and looking for one is quadratic.
        head, bracket, tail = pattern.rpartition("]")
        self._outline = _WILDCARD.sub("*", head + bracket) + tail.replace("?", "*")
        self._longest_text = max(self._outline.split("*"), key=len)

    def runs(self) -> list[_Run]:
        """The runs of whole parts that every name it matches must have."""
        groups = groupby(self._outline.split("."), lambda part: "*" in part)
        return [tuple(parts) for wild, parts in groups if not wild]

    def matches(self, names: Iterable[str]) -> bool:
        for name in names:
            dotted = f".{name}"
            if self._longest_text in dotted and (self._fits(name) or self._fits(dotted)):
                return True
        return False

    def _fits(self, spelling: str) -> bool:
        if "*" not in self._outline:
            return f"{spelling}.".startswith(f"{self.pattern}.")
        return self._expression.match(spelling) is not None

    @functools.cached_property
    def _expression(self) -> re.Pattern[str]:
        # Compiling is the slow step, and fnmatch's own cache is too small for a large policy.
        return re.compile("|".join(map(fnmatch.translate, (self.pattern, f"{self.pattern}.*"))))


_glob = functools.lru_cache(maxsize=2**17)(_Glob)


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether the pattern matches any of the names that a layer goes by."""
    return _glob(pattern).matches(names)


class GlobIndex:
    """Finds the patterns that match a layer without trying them all.

    Each is filed under its rarest run of whole parts: `*.experts.7.*` under `experts.7`. Only
    those with no whole part, such as `*proj`, are tried on every name.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._globs = [_Glob(pattern) for pattern in patterns]
        runs = [glob.runs() for glob in self._globs]
        counts = Counter(run for own in runs for run in own)
        self._filed: dict[_Run, list[int]] = defaultdict(list)
        for position, own in enumerate(runs):
            self._filed[min(own, key=counts.__getitem__, default=())].append(position)
        self._run_lengths = set(map(len, self._filed))

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns that match any of the names, in the order in which they were given."""
        names = list(names)
        runs = {run for name in names for run in self._runs_in(name)}
        positions = sorted(position for run in runs for position in self._filed.get(run, ()))
        candidates = map(self._globs.__getitem__, positions)
        return [glob.pattern for glob in candidates if glob.matches(names)]

    def _runs_in(self, name: str) -> Iterator[_Run]:
        parts = ("", *name.split("."))
        for length in self._run_lengths:
            for start in range(len(parts) - length + 1):
                yield parts[start : start + length]
