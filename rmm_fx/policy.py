"""Which sketch each layer gets: the `Policy`, its checks and its files."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import json
import math
import numbers
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from rmm_fx.settings import Settings
from rmm_fx.sketches.table import sketch_names

LAYER_KEYS = tuple(field.name for field in dataclasses.fields(Settings))
POLICY_KEYS = (*LAYER_KEYS, "layers", "memory_budget")
LARGEST_FILE = 2**22


class FrozenMap(Mapping[str, Any]):
    """An ordered mapping that cannot change, and so can be hashed."""

    def __init__(self, items: Iterable[tuple[str, Any]] = ()) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The settings of every layer, and rules that override them by layer name.

    Immutable, equal by value and picklable. A wrong value raises `ValueError` on construction.
    """

    sketch: str = Settings.sketch
    ratio: float = Settings.ratio
    min_rows: int = Settings.min_rows
    center: bool = Settings.center
    rank: int = Settings.rank
    layers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=FrozenMap)
    memory_budget: float | None = None

    def __post_init__(self) -> None:
        for key in POLICY_KEYS:
            object.__setattr__(self, key, _CHECKS[key](key, getattr(self, key)))

    def _identity(self) -> tuple[Any, ...]:
        # The order of the rules counts, which it would not between mappings.
        return (*(getattr(self, key) for key in POLICY_KEYS), tuple(self.layers))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def settings(self, rule: str | None = None) -> Settings:
        """The settings of a layer that `rule` matched, or that none did."""
        defaults = {key: getattr(self, key) for key in LAYER_KEYS}
        return Settings(**{**defaults, **({} if rule is None else self.layers[rule])})

    def to_dict(self) -> dict[str, Any]:
        """The policy as plain data, with the keys of a policy file."""
        data = dataclasses.asdict(self.settings())
        if self.memory_budget is not None:
            data["memory_budget"] = self.memory_budget
        if self.layers:
            data["layers"] = {pattern: dict(rule) for pattern, rule in self.layers.items()}
        return data

    @classmethod
    def from_dict(cls, data: Any) -> Policy:
        if not isinstance(data, Mapping):
            raise ValueError(f"a policy is a table of keys, not {type(data).__name__}")
        check_keys(data, POLICY_KEYS)
        return cls(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a `.toml` or `.json` file."""
        parse, _ = _format_of(path)
        try:
            if os.path.getsize(path) > LARGEST_FILE:
                raise ValueError(f"a policy file is at most {LARGEST_FILE // 2**20} MiB")
            return cls.from_dict(parse(Path(path).read_text(encoding="utf-8-sig")))
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8 ({error})") from error
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.toml` or `.json` file that `load` reads back as an equal policy."""
        _, render = _format_of(path)
        Path(path).write_bytes(render(self.to_dict()).encode())


PolicyLike = Policy | str | os.PathLike[str] | None


def as_policy(policy: PolicyLike) -> Policy:
    """What every `policy` argument takes: a `Policy`, a file's path, or None for the default."""
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise ValueError(f"policy must be a Policy or the path of a policy file, not {policy!r}")
    return policy or Policy()


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether a glob names a layer or a module that holds it. A leading `*.` may match nothing."""
    return any(
        fnmatch.fnmatchcase(spelling, glob)
        for name in names
        for spelling in (name, f".{name}")
        for glob in (pattern, f"{pattern}.*")
    )


def check_keys(given: Iterable[Any], valid: Iterable[str], also: Iterable[str] = ()) -> None:
    """Refuse a key that is neither in `valid`, which the message lists, nor in `also`."""
    valid = list(valid)
    known = [*valid, *also]
    for key in given:
        if key not in known:
            raise ValueError(
                f"unknown key {key!r}{_suggest(key, known)} Valid keys: {', '.join(valid)}"
            )


def check_choice(key: str, value: Any, choices: list[str]) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name is None or name not in choices:
        raise ValueError(
            f"unknown {key} {value!r}{_suggest(value, choices)} Valid values: {', '.join(choices)}"
        )
    return name


def _suggest(word: Any, choices: list[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else "."


def _number(key: str, value: Any, wanted: str, valid: Callable[[float], bool]) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < math.inf and valid(value)):
        raise ValueError(f"{key} must be {wanted}, not {value!r}")
    return int(value) if value == int(value) else float(value)


def _whole_number(least: int) -> Callable[[str, Any], float]:
    wanted = f"a whole number from {least} up"
    return lambda key, value: _number(key, value, wanted, lambda n: n >= least and n == int(n))


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r}")
    return value


def _budget(key: str, value: Any) -> float | None:
    return (
        None
        if value is None
        else _number(key, value, "a number from 0 to 1", lambda n: 0 <= n <= 1)
    )


def _rules(key: str, value: Any) -> FrozenMap:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(
            f'{key} must map name patterns to settings, as in {{"*.q_proj": {{"ratio": 2}}}}, '
            f"not {value!r}"
        )
    return FrozenMap((pattern, _rule(pattern, rule)) for pattern, rule in (value or {}).items())


def _rule(pattern: Any, rule: Any) -> FrozenMap:
    try:
        if not isinstance(pattern, str) or not pattern:
            raise ValueError("a pattern must be a non-empty string")
        if not isinstance(rule, Mapping):
            raise ValueError(f'a rule must be a table such as {{"sketch": "exact"}}, not {rule!r}')
        if any(isinstance(value, Mapping) for value in rule.values()):
            raise ValueError(
                'a rule holds no tables; quote a pattern that has dots, as in [layers."a.b"]'
            )
        check_keys(rule, LAYER_KEYS)
        return FrozenMap((key, _CHECKS[key](key, rule[key])) for key in LAYER_KEYS if key in rule)
    except ValueError as error:
        raise ValueError(f"in the layers rule {pattern!r}: {error}") from None


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "sketch": lambda key, value: check_choice(key, value, sketch_names()),
    "ratio": lambda key, value: _number(key, value, "a number from 1 up", lambda n: n >= 1),
    "min_rows": _whole_number(1),
    "center": _flag,
    "rank": _whole_number(0),
    "layers": _rules,
    "memory_budget": _budget,
}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"the key {key!r} appears twice")
        data[key] = value
    return data


def _format_of(path: str | os.PathLike[str]) -> tuple[Callable[[str], Any], Callable[[Any], str]]:
    match Path(path).suffix.lower():
        case ".toml":
            return tomllib.loads, tomli_w.dumps
        case ".json":
            return (
                lambda text: json.loads(text, object_pairs_hook=_without_repeats),
                lambda data: json.dumps(data, indent=2, ensure_ascii=False) + "\n",
            )
    raise ValueError(f"{path}: a policy file's name ends in .toml or .json")
