"""Keep each graph's report beside torch's compile cache, since no pass runs on a cache hit."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from rmm_fx import _torch
from rmm_fx.passes.describe import GraphReport
from rmm_fx.passes.plan.decisions import Peak
from rmm_fx.report import LayerReport, Memory, Reason, Recomputed, Report, Rounded


def store(key: str, report: GraphReport) -> None:
    """A cache that cannot be written costs time later, and is no reason to stop."""
    with contextlib.suppress(OSError):
        _torch.write_cache_entry(_path(key), json.dumps(dataclasses.asdict(report)))


def load(key: str) -> GraphReport | None:
    """None if it is missing or damaged."""
    try:
        return _parse(json.loads(_path(key).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _parse(data: Any) -> GraphReport:
    fields = data["report"]
    layers = tuple(
        LayerReport(**row | {"shape": tuple(row["shape"]), "reason": _reason(row["reason"])})
        for row in fields["layers"]
    )
    recomputed = tuple(Recomputed(**row) for row in fields["recomputed"])
    rounded = tuple(Rounded(**row) for row in fields["rounded"])
    # Heads and peaks are added after a report is loaded.
    parts = {"layers": layers, "recomputed": recomputed, "rounded": rounded}
    parts |= {"heads": (), "peak": Memory()}  # type: ignore[dict-item]
    return GraphReport(
        Report(**fields | parts),
        tuple(data["weights"]),
        {int(index): Reason(text) for index, text in data["skipped"].items()},
        _peak(data["peak"]),
        _peak(data["inductor_peak"]),
        data["chunk_rows"],
    )


def _peak(data: Any) -> Peak:
    return Peak(**data | {part: Memory(**data[part]) for part in ("forward", "backward")})


def _reason(text: str | None) -> Reason | None:
    return None if text is None else Reason(text)


def _path(key: str) -> Path:
    return _torch.cache_directory() / "rmm_fx" / f"{key}.json"
