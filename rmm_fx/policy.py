"""Which sketch each layer gets: the `Policy` and its checks."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import math
import numbers
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rmm_fx import policy_files
from rmm_fx.globs import GlobIndex
from rmm_fx.globs import matches as matches
from rmm_fx.settings import NAMED_RATIO, Settings
from rmm_fx.sketches.table import AUTO, EXACT, IMPORTANCE, sketch_names

LAYER_KEYS = tuple(field.name for field in dataclasses.fields(Settings))
POLICY_KEYS = (*LAYER_KEYS, "layers", "memory_budget", "chunk_loss")
_ROW_KEYS = ("ratio", "max_noise")
LONGEST_PATTERN = 1000
_LONGEST_MESSAGE = 400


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


class _Rules(FrozenMap):
    """Rules that have been checked. Policies share them, and so their index and their hash."""

    @functools.cached_property
    def index(self) -> GlobIndex:
        return GlobIndex(self)

    @functools.cached_property
    def give_bits(self) -> bool:
        return any(rule.get("bits") for rule in self.values())

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Without what is cached: a string's hash is not the same in another process.
        return _Rules, (self._items,)


class _Default(float):
    """A default, told from an equal number that the user gave."""


_MAX_NOISE = _Default(Settings.max_noise or 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The settings of every layer, and rules that override them by layer name.

    Immutable, equal by value and picklable. A wrong value raises `ValueError` on construction.
    """

    sketch: str = Settings.sketch
    ratio: float | None = None
    min_rows: int = Settings.min_rows
    center: bool = Settings.center
    rank: int = Settings.rank
    layers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=FrozenMap)
    memory_budget: float | None = None
    max_noise: float | None = _MAX_NOISE
    chunk_loss: bool = True
    bits: int | None = None

    def __post_init__(self) -> None:
        given = {
            key: _CHECKS[key](key, value)
            for key, value in vars(self).items()
            if not (key in _ROW_KEYS and (value is None or isinstance(value, _Default)))
        }
        vars(self).update(overridden({"sketch": AUTO, "max_noise": _MAX_NOISE}, given))

    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, key) for key in POLICY_KEYS)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Policy)
            and self._identity() == other._identity()
            # The order of the rules counts, which it would not between mappings.
            and (self.layers is other.layers or list(self.layers) == list(other.layers))
        )

    def __hash__(self) -> int:
        return hash(self._identity())

    def matching(self, names: Iterable[str]) -> list[str]:
        """The patterns of the rules that match any of a layer's names, first rule first."""
        return _rules("layers", self.layers).index.matching(names)

    def settings(self, rule: str | None = None) -> Settings:
        """The settings of a layer that `rule` matched, or that none did."""
        defaults = {key: getattr(self, key) for key in LAYER_KEYS}
        return Settings(**overridden(defaults, {} if rule is None else self.layers[rule]))

    @property
    def rounds(self) -> bool:
        """Whether `bits` is given for any layer."""
        return bool(self.bits or _rules("layers", self.layers).give_bits)

    def to_dict(self) -> dict[str, Any]:
        """The policy as plain data, with the keys of a policy file."""
        data = {key: value for key, value in vars(self.settings()).items() if value is not None}
        if self.max_noise is not None:
            data["max_noise"] = float(self.max_noise)
        if self.memory_budget is not None:
            data["memory_budget"] = self.memory_budget
        if not self.chunk_loss:
            data["chunk_loss"] = False
        if self.layers:
            data["layers"] = {
                # TOML has no null.
                pattern: {key: False if value is None else value for key, value in rule.items()}
                for pattern, rule in self.layers.items()
            }
        return data

    def under(self, options: Mapping[str, Any]) -> Policy:
        """With `options` in the place of its own settings, and their rules ahead of its own."""
        checked = Policy(**options)
        given = {key: getattr(checked, key) for key, value in options.items() if value is not None}
        later = {name: rule for name, rule in self.layers.items() if name not in checked.layers}
        rules = {**checked.layers, **later} if checked.layers else self.layers
        # For these, None is a setting.
        given |= {key: getattr(checked, key) for key in ("memory_budget", "bits") if key in options}
        return Policy(**overridden(vars(self), {**given, "layers": rules}))

    @classmethod
    def from_dict(cls, data: Any) -> Policy:
        if not isinstance(data, Mapping):
            raise ValueError(f"a policy is a table of keys, not {type(data).__name__}")
        check_keys(data, POLICY_KEYS)
        return cls(**data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a `.toml` or `.json` file."""
        with _naming(path):
            return cls.from_dict(policy_files.read(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.toml` or `.json` file that `load` reads back as an equal policy."""
        with _naming(path):
            policy_files.write(path, self.to_dict())


def overridden(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """One level of settings over another. The upper one decides between a ratio and a limit."""
    ratio, max_noise = map(given.get, _ROW_KEYS)
    merged = {**base, **given}
    named = given.get("sketch", AUTO) not in (AUTO, EXACT)
    if max_noise is not None:
        if ratio is not None:
            raise ValueError("give ratio or max_noise, not both: a ratio fixes the number of rows")
        if merged["sketch"] not in (AUTO, EXACT, IMPORTANCE):
            if named:
                raise ValueError(
                    f"the sketch {given['sketch']!r} takes a ratio, not max_noise: it is formed "
                    "before backward can know the noise"
                )
            merged["sketch"] = AUTO
    elif ratio is None:
        ratio = base.get("ratio") or (NAMED_RATIO if named else None)
        max_noise = None if ratio else base.get("max_noise")
    return merged | {"ratio": ratio, "max_noise": max_noise}


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # A parser's message may hold a whole key, and so would a traceback that showed it.
        raise ValueError(f"{path}: {_shortened(str(error), _LONGEST_MESSAGE)}") from None


PolicyLike = Policy | str | os.PathLike[str] | None


def as_policy(policy: PolicyLike) -> Policy:
    """What every `policy` argument takes: a `Policy`, a file's path, or None for the default."""
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise ValueError(
            f"policy must be a Policy or the path of a policy file, not {_shown(policy)}"
        )
    return policy or Policy()


def check_keys(given: Iterable[Any], valid: Iterable[str], also: Iterable[str] = ()) -> None:
    """Refuse a key that is neither in `valid`, which the message lists, nor in `also`."""
    valid = list(valid)
    known = [*valid, *also]
    for key in given:
        if key not in known:
            raise ValueError(
                f"unknown key {_shown(key)}{_suggest(key, known)} Valid keys: {', '.join(valid)}"
            )


def check_choice(key: str, value: Any, choices: list[str]) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name is None or name not in choices:
        raise ValueError(
            f"unknown {key} {_shown(value)}{_suggest(value, choices)} "
            f"Valid values: {', '.join(choices)}"
        )
    return name


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def _shown(value: Any) -> str:
    """A value for a message, however long or deep it is."""
    if isinstance(value, str):
        return repr(_shortened(value, 100))
    try:
        return _shortened(reprlib.repr(value), 100)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value too long to show"


def _suggest(word: Any, choices: list[str]) -> str:
    if not isinstance(word, str):
        return "."
    nearest = difflib.get_close_matches(word[:100].lower(), choices, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else "."


def _number(key: str, value: Any, wanted: str, valid: Callable[[float], bool]) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < math.inf and valid(value)):
        raise ValueError(f"{key} must be {wanted}, not {_shown(value)}")
    if int(value) > sys.float_info.max:
        raise ValueError(f"{key} must fit in a float (at most 1.7e308), not {_shown(value)}")
    return int(value) if value == int(value) else float(value)


def _whole_number(least: int) -> Callable[[str, Any], float]:
    wanted = f"a whole number from {least} up"
    return lambda key, value: _number(key, value, wanted, lambda n: n >= least and n == int(n))


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {_shown(value)}")
    return value


def _bits(key: str, value: Any) -> float | None:
    if value is None or value is False:
        return None
    return _number(key, value, "8 or 4, or false for none", lambda n: n in (4, 8))


def _budget(key: str, value: Any) -> float | None:
    return (
        None
        if value is None
        else _number(key, value, "a number from 0 to 1", lambda n: 0 <= n <= 1)
    )


def _rules(key: str, value: Any) -> _Rules:
    if isinstance(value, _Rules):
        return value
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(
            f'{key} must map name patterns to settings, as in {{"*.q_proj": {{"ratio": 2}}}}, '
            f"not {_shown(value)}"
        )
    return _Rules((pattern, _rule(pattern, rule)) for pattern, rule in (value or {}).items())


def _rule(pattern: Any, rule: Any) -> FrozenMap:
    try:
        if not isinstance(pattern, str) or not pattern:
            raise ValueError("a pattern must be a non-empty string")
        if len(pattern) > LONGEST_PATTERN:
            raise ValueError(f"a pattern has at most {LONGEST_PATTERN} characters")
        if not isinstance(rule, Mapping):
            raise ValueError(
                f'a rule must be a table such as {{"sketch": "exact"}}, not {_shown(rule)}'
            )
        if any(isinstance(value, Mapping) for value in rule.values()):
            raise ValueError(f"a rule holds no tables; {policy_files.QUOTE_PATTERNS}")
        check_keys(rule, LAYER_KEYS)
        checked = FrozenMap((k, _CHECKS[k](k, rule[k])) for k in LAYER_KEYS if k in rule)
        overridden({"sketch": AUTO}, checked)
        return checked
    except ValueError as error:
        raise ValueError(f"in the layers rule {_shown(pattern)}: {error}") from None


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "sketch": lambda key, value: check_choice(key, value, sketch_names()),
    "ratio": lambda key, value: _number(key, value, "a number from 1 up", lambda n: n >= 1),
    "max_noise": lambda key, value: _number(key, value, "a number from 0 up", lambda n: n >= 0),
    "min_rows": _whole_number(1),
    "center": _flag,
    "rank": _whole_number(0),
    "bits": _bits,
    "layers": _rules,
    "memory_budget": _budget,
    "chunk_loss": _flag,
}
