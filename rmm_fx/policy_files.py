"""Read and write a policy file as plain data, in time that grows no faster than its size."""

from __future__ import annotations

import io
import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

# Room for a rule for each of some 150,000 layers.
LARGEST_FILE = 16 * 2**20
QUOTE_PATTERNS = 'quote a pattern that has dots, as in [layers."a.b"]'

# A string that is never closed still matches, or each later quote would start another scan.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
# The longest key that a policy has is `layers."pattern".ratio`.
_FOUR_PART_KEY = re.compile(r"(?:\.[ \t]*+[\w-]++[ \t]*+){3}")

StrPath = str | os.PathLike[str]


def read(path: StrPath) -> Any:
    parse, _ = _format_of(path)
    with open(path, "rb") as file:
        content = _within_limit(file.read(LARGEST_FILE + 1))
    try:
        return parse(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read())
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 text; save it as UTF-8 ({error})") from None
    except RecursionError:
        raise ValueError("nested too deeply: a policy holds rules, and a rule no tables") from None


def write(path: StrPath, data: dict[str, Any]) -> None:
    _, render = _format_of(path)
    Path(path).write_bytes(_within_limit(render(data).encode()))


def _within_limit(content: bytes) -> bytes:
    if len(content) > LARGEST_FILE:
        raise ValueError(
            f"a policy file is at most {LARGEST_FILE // 2**20} MiB; a pattern with * can stand "
            "for many rules"
        )
    return content


def _format_of(path: StrPath) -> tuple[Callable[[str], Any], Callable[[Any], str]]:
    match Path(path).suffix.lower():
        case ".toml":
            return _parse_toml, tomli_w.dumps
        case ".json":
            return (
                lambda text: json.loads(text, object_pairs_hook=_without_repeats),
                lambda data: json.dumps(data, indent=2, ensure_ascii=False) + "\n",
            )
    raise ValueError("a policy file's name ends in .toml or .json")


def _parse_toml(text: str) -> dict[str, Any]:
    # tomllib takes time and memory in the square of a dotted key's length, so look first.
    outline = _STRING_OR_COMMENT.sub(lambda found: "_" + "\n" * found[0].count("\n"), text)
    if key := _FOUR_PART_KEY.search(outline):
        line = outline.count("\n", 0, key.start()) + 1
        raise ValueError(f"the key at line {line} has more than three parts; {QUOTE_PATTERNS}")
    return tomllib.loads(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"the key {key!r} appears twice")
        data[key] = value
    return data
