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


def _read(name: str) -> list[Record]:
    return results.read(results.FOLDER / f"{name}.jsonl")


def _speed(*workloads: str) -> Callable[[], Table]:
    return lambda: [
        speed.HEADER,
        *(row for row in speed.rows(_read("speed")) if row[0] in workloads),
    ]


def _runs(task: str, variant: str, model: str = "") -> list[Record]:
    return [
        r
        for r in _read("quality")
        if (r["task"], r["variant"]) == (task, variant) and model in r["model"]
    ]


def _variants(task: str, model: str = "") -> list[str]:
    found = [r["variant"] for r in _read("quality") if r["task"] == task and model in r["model"]]
    return sorted(dict.fromkeys(found), key=lambda variant: variant != "inductor")


def _final(runs: list[Record], key: str) -> list[float]:
    return [run["curve"][-1][key] for run in runs]


def _spread(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else ""


def _glue(first_seed: bool) -> Table:
    """Either every seed of the variants that have several, or the first seed of those with all
    tasks.
    """
    table: Table = [["variant", *GLUE_FIELDS, "mean"]]
    for variant in sorted(_variants("mrpc", "MiniLM"), key=plots.ratio_of):
        scores = [_final(_runs(task, variant, "MiniLM"), "score") for task in GLUE_FIELDS]
        if all(scores) and (first_seed or len(scores[0]) > 1):
            scores = [column[:1] if first_seed else column for column in scores]
            means = [statistics.mean(seed) for seed in zip(*scores, strict=False)]
            table.append([variant, *map(_spread, scores), _spread(means)])
    return table


def _step_seconds(run: Record) -> float | None:
    keys = ("task", "model", "variant")
    same = [r for r in _read("step-times") if all(r[key] == run[key] for key in keys)]
    return same[-1]["step_seconds"] if same else None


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


def _training(*tasks: tuple[str, str]) -> Callable[[], Table]:
    def table() -> Table:
        rows: Table = [
            [
                "task",
                "variant",
                "score",
                "final loss",
                "against exact",
                "saved share",
                "steps to equal loss",
                "time to equal loss",
            ]
        ]
        for task, model in tasks:
            for variant in _variants(task, model):
                runs = _runs(task, variant, model)
                exact = _runs(task, "inductor", model)[: len(runs)]
                if model != "MiniLM" or len(runs) > 1:
                    rows.append([task, variant, *_compare(runs, exact)])
        scored = any(row[2] for row in rows[1:])
        return rows if scored else [[*row[:2], *row[3:]] for row in rows]

    return table


def _compare(runs: list[Record], exact: list[Record]) -> list[str]:
    ours, theirs = _mean_curve(runs), _mean_curve(exact)
    common = max(min(loss for _, loss in curve) for curve in (ours, theirs))
    steps = _steps_to(ours, common) / _steps_to(theirs, common)
    mine, peers = _step_seconds(runs[0]), _step_seconds(exact[0])
    return [
        _spread(_final(runs, "score")) if "score" in runs[0]["curve"][0] else "",
        f"{ours[-1][1]:.3f}",
        f"{ours[-1][1] / theirs[-1][1] - 1:+.2%}",
        f"{runs[0]['saved_bytes'] / exact[0]['saved_bytes']:.2f}",
        f"{steps:.2f}",
        f"{steps * mine / peers:.2f}" if mine and peers else "not timed",
    ]


def _sketches() -> Table:
    variants = [v for v in _variants("cola", "MiniLM") if v == "inductor" or plots.ratio_of(v) == 5]
    return [
        ["variant", "cola"],
        *([v, _spread(_final(_runs("cola", v, "MiniLM"), "score")[:1])] for v in variants),
    ]


TABLES: dict[str, Callable[[], Table]] = {
    "architectures": lambda: [architectures.HEADER, *architectures.rows(_read("architectures"))],
    "speed-peers": _speed("llama", "roberta-fp32"),
    "speed-sketches": _speed("roberta-fp32-2k"),
    "speed-others": _speed("roberta", "causal-lm", "lora", "vit", "roberta-small", "roberta-10x"),
    "glue": lambda: _glue(first_seed=False),
    "glue-ratios": lambda: _glue(first_seed=True),
    "glue-sketches": _sketches,
    "glue-time": _training(*((task, "MiniLM") for task in GLUE_FIELDS)),
    "roberta": _training(("sst2", "roberta")),
    "language-models": _training(("lm", ""), ("lora", ""), ("t5", "")),
    "scratch": _training(("scratch", "")),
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
    plots.time_against_memory(_read("speed"), DOCS / "time-against-memory.png")
    plots.variances(_read("variance"), DOCS / "variances.png")


if __name__ == "__main__":
    main()
