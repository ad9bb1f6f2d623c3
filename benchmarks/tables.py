"""Remake the tables and plots in `docs/` from the files in `benchmarks/results/`.

A table goes between `<!-- name -->` and `<!-- end -->` in a page.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from benchmarks import architectures, plots, results, speed
from benchmarks.tasks import GLUE_FIELDS
from benchmarks.training_tables import Table, comparisons, grid, mean_over_tasks, summary

DOCS = Path(__file__).parent.parent / "docs"
_GLUE, _SMALL = list(GLUE_FIELDS), "MiniLM"
_LANGUAGE = ["lm", "lora", "t5", "scratch"]
_RATIOS = ["inductor", *(f"rmm:ratio={ratio}" for ratio in (1.1, 2, 5, 10))]


def _speed(file: str, *without: str) -> Table:
    return list(speed.table(results.named(file), without))


def _noise() -> Table:
    rows = [
        (run["model"], run["task"], str(point["step"]), str(len(noise)), f"{max(noise):.3f}")
        for run in results.named("variance")
        for point in run.get("limit", ())
        if (noise := point["noise"])
    ]
    return [("model", "task", "step", "layers", "largest noise"), *rows]


def _rounding() -> Table:
    rows = [
        (
            run["model"],
            bits,
            *(f"{statistics.mean(ratios[key]):.4f}" for key in ("single", "mean")),
            f"{max(ratios['single']):.3f}",
        )
        for run in results.named("rounding")
        for bits, ratios in run["bits"].items()
    ]
    return [("model", "bits", "one batch", "mean of the batches", "worst layer"), *rows]


def _sketches() -> Table:
    pairs = comparisons(["sst2"], _SMALL, seeds=1)
    return summary([pair for pair in pairs if "ratio=5" in pair.variant])


TABLES: dict[str, Callable[[], Table]] = {
    "architectures": lambda: [
        architectures.HEADER,
        *architectures.rows(results.named("architectures")),
    ],
    "speed-gpu": lambda: _speed("speed-gpu"),
    "speed-simulated": lambda: _speed("speed-simulated", "step, ms"),
    "speed-default": lambda: _speed("speed-default"),
    # Several of these compile side by side, so their compile times say nothing.
    "speed-peers": lambda: _speed("speed", "compile time", "rows kept"),
    "speed-sketches": lambda: _speed("speed-sketches", "workload", "compile time"),
    "speed-head": lambda: _speed("speed-head", "compile time", "saved share", "rows kept"),
    "speed-head-simulated": lambda: _speed("speed-head-simulated", "step, ms", "saved share"),
    "noise": _noise,
    "rounding": _rounding,
    "default": lambda: summary(comparisons([*_GLUE, *_LANGUAGE], file="quality-default")),
    "glue": lambda: summary(comparisons(_GLUE, _SMALL, seeds=3)),
    "glue-mean": lambda: mean_over_tasks(comparisons(_GLUE, _SMALL, seeds=3)),
    "glue-ratios": lambda: grid(comparisons(_GLUE, _SMALL, seeds=1), _RATIOS),
    "glue-sketches": _sketches,
    "glue-roberta": lambda: summary(comparisons(_GLUE, "roberta-base")),
    "language-models": lambda: summary(comparisons(["lm", "lora", "t5"])),
    "scratch": lambda: summary(comparisons(["scratch"])),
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
        [results.named("speed-gpu"), results.named("speed")], DOCS / "time-against-memory.png"
    )
    plots.variances(results.named("variance"), DOCS / "variances.png")


if __name__ == "__main__":
    main()
