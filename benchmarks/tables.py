"""Remake the tables and plots in `docs/` from the files in `benchmarks/results/`.

A table goes between `<!-- name -->` and `<!-- end -->` in a page.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import architectures, plots, results, speed
from benchmarks.results import Record
from benchmarks.tasks import GLUE_FIELDS

DOCS = Path(__file__).parent.parent / "docs"
Table = list[Sequence[str]]
_TRAINING = (
    "task",
    "variant",
    "score",
    "final loss",
    "against exact",
    "saved share",
    "steps to equal loss",
    "time to equal loss",
)


def _read(name: str) -> list[Record]:
    return results.read(results.FOLDER / f"{name}.jsonl")


def _speed(*workloads: str) -> Callable[[], Table]:
    return lambda: [
        speed.HEADER,
        *(row for row in speed.rows(_read("speed")) if row[0] in workloads),
    ]


def _mean_curve(runs: list[Record]) -> list[tuple[int, float]]:
    points = zip(*(run["curve"] for run in runs), strict=True)
    return [(same[0]["step"], statistics.mean(point["loss"] for point in same)) for same in points]


def _steps_to(curve: list[tuple[int, float]], loss: float) -> float:
    """Where the validation loss first gets down to `loss`, between two evaluations."""
    index = next(index for index, point in enumerate(curve) if point[1] <= loss)
    if index == 0:
        return curve[0][0]
    (before, high), (after, low) = curve[index - 1 : index + 1]
    return before + (after - before) * (high - loss) / (high - low)


def _training(*tasks: str, seeds: int = 1) -> Callable[[], Table]:
    """The variants that have run with at least that many seeds, on those seeds."""

    def table() -> Table:
        groups: dict[tuple[str, str, str], list[Record]] = {}
        for run in _read("quality"):
            if run["task"] in tasks and run["seed"] < seeds:
                groups.setdefault((run["task"], run["model"], run["variant"]), []).append(run)
        rows = [
            [task, variant, *_compare(runs, groups[task, model, "inductor"])]
            for (task, model, variant), runs in groups.items()
            if len(runs) == seeds
        ]
        filled = [column for column in range(len(_TRAINING)) if any(row[column] for row in rows)]
        return [[row[column] for column in filled] for row in (_TRAINING, *rows)]

    return table


def _compare(runs: list[Record], exact: list[Record]) -> list[str]:
    ours, theirs = _mean_curve(runs), _mean_curve(exact)
    common = max(min(loss for _, loss in curve) for curve in (ours, theirs))
    steps = _steps_to(ours, common) / _steps_to(theirs, common)
    mine, peers = runs[0].get("step_seconds"), exact[0].get("step_seconds")
    scores = [run["curve"][-1]["score"] for run in runs if "score" in run["curve"][-1]]
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return [
        f"{statistics.mean(scores):.1f}{spread}" if scores else "",
        f"{ours[-1][1]:.3f}",
        f"{ours[-1][1] / theirs[-1][1] - 1:+.1%}",
        f"{runs[0]['saved_bytes'] / exact[0]['saved_bytes']:.2f}" if runs[0]["codegen"] else "",
        f"{steps:.2f}",
        f"{steps * mine / peers:.2f}" if mine and peers else "",
    ]


TABLES: dict[str, Callable[[], Table]] = {
    "architectures": lambda: [architectures.HEADER, *architectures.rows(_read("architectures"))],
    "speed-gpu": lambda: [speed.HEADER, *speed.rows(_read("speed-gpu"))],
    "speed-peers": _speed("llama", "roberta-fp32"),
    "speed-sketches": _speed("roberta-fp32-2k"),
    "speed-others": _speed("roberta", "causal-lm", "lora", "vit", "roberta-small", "roberta-10x"),
    "glue": _training(*GLUE_FIELDS, seeds=3),
    "glue-grid": _training("sst2"),
    "language-models": _training("lm", "lora", "t5"),
    "scratch": _training("scratch"),
}


def _markdown(match: re.Match[str]) -> str:
    header, *rows = TABLES[match[1]]()
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        page.write_text(
            re.sub(r"<!-- (\S+) -->.*?<!-- end -->", _markdown, text, flags=re.S), "utf-8"
        )
    plots.time_against_memory(
        [_read("speed-gpu"), _read("speed")], DOCS / "time-against-memory.png"
    )
    plots.variances(_read("variance"), DOCS / "variances.png")


if __name__ == "__main__":
    main()
