"""Tables of the quality runs. Each variant is compared with exact training on the same seeds."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from benchmarks import results, step_times
from benchmarks.results import Record

Table = list[Sequence[str]]
# What makes two runs the same experiment, but for the variant and the seed.
_EXPERIMENT = ("task", "model", "steps", "bf16", "codegen")


@dataclass(frozen=True)
class Comparison:
    """The runs of one variant, and the exact run of each one's seed."""

    runs: list[Record]
    exact: list[Record]

    @property
    def task(self) -> str:
        return self.runs[0]["task"]

    @property
    def variant(self) -> str:
        return self.runs[0]["variant"]

    @property
    def score_gains(self) -> list[float]:
        return [a - b for a, b in zip(_scores(self.runs), _scores(self.exact), strict=True)]


def comparisons(
    tasks: Sequence[str], model: str = "", seeds: int | None = None, file: str = "quality"
) -> list[Comparison]:
    """With `seeds`, only the variants that have run with that many, and on those."""
    found: dict[tuple[object, ...], dict[str, dict[int, Record]]] = defaultdict(dict)
    for run in results.named(file):
        wanted = run["task"] in tasks and model in run["model"]
        if wanted and (seeds is None or run["seed"] < seeds):
            variants = found[tuple(run[key] for key in _EXPERIMENT)]
            variants.setdefault(run["variant"], {})[run["seed"]] = run
    pairs = [
        Comparison(list(runs.values()), [variants["inductor"][seed] for seed in runs])
        for variants in found.values()
        for runs in variants.values()
        if seeds in (None, len(runs))
    ]
    return sorted(pairs, key=lambda pair: (tasks.index(pair.task), pair.variant != "inductor"))


def summary(pairs: Sequence[Comparison]) -> Table:
    """A row for each comparison, without the columns that would be empty."""
    rows = list(map(_row, pairs))
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return [header, *([row[column] for column in header] for row in rows)]


def mean_over_tasks(pairs: Sequence[Comparison]) -> Table:
    table: Table = [("variant", "mean score", "against exact", "standard error")]
    for variant in dict.fromkeys(pair.variant for pair in pairs):
        own = [pair for pair in pairs if pair.variant == variant]
        score = statistics.mean(statistics.mean(_scores(pair.runs)) for pair in own)
        gain = statistics.mean(statistics.mean(pair.score_gains) for pair in own)
        error = sum(statistics.variance(p.score_gains) / len(p.runs) for p in own) ** 0.5 / len(own)
        table.append((variant, f"{score:.1f}", f"{gain:+.2f}", f"{error:.2f}"))
    return table


def grid(pairs: Sequence[Comparison], variants: Collection[str]) -> Table:
    """Each task's score, and its loss in brackets, with a column for each variant."""
    cells = {
        (pair.task, pair.variant): (
            f"{statistics.mean(_scores(pair.runs)):.1f} ({_mean_curve(pair.runs)[-1][1]:.3f})"
        )
        for pair in pairs
    }
    tasks = dict.fromkeys(pair.task for pair in pairs)
    rows = ([task, *(cells[task, variant] for variant in variants)] for task in tasks)
    return [["task", *variants], *rows]


def _row(pair: Comparison) -> dict[str, str]:
    ours, theirs = _mean_curve(pair.runs), _mean_curve(pair.exact)
    common = max(min(loss for _, loss in curve) for curve in (ours, theirs))
    steps = _steps_to(ours, common) / _steps_to(theirs, common)
    first, scores = pair.runs[0], _scores(pair.runs)
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    saved = first["saved_bytes"] / pair.exact[0]["saved_bytes"]
    step_time = _step_time(first)
    return {
        "task": pair.task,
        "variant": pair.variant,
        "seeds": str(len(pair.runs)),
        "score": f"{statistics.mean(scores):.1f}{spread}" if scores else "",
        "final loss": f"{ours[-1][1]:.3f}",
        "against exact": f"{ours[-1][1] / theirs[-1][1] - 1:+.2%}",
        "saved share": f"{saved:.2f}" if first["codegen"] else "",
        "steps to equal loss": f"{steps:.2f}",
        "step time": f"{step_time:.2f}" if step_time else "",
        "time to equal loss": f"{steps * step_time:.2f}" if step_time else "",
    }


def _scores(runs: list[Record]) -> list[float]:
    return [run["curve"][-1]["score"] for run in runs if "score" in run["curve"][-1]]


def _step_time(run: Record) -> float | None:
    for record in reversed(results.named("step-times")):
        same = all(record[key] == run[key] for key in ("task", "model", "bf16"))
        if same and run["variant"] in record["seconds"]:
            return step_times.share_of_inductor(record, run["variant"])
    return None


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
