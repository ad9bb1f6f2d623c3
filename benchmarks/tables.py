"""Remake the tables and plots in `docs/` from the files in `benchmarks/results/`.

A table goes between `<!-- name -->` and `<!-- end -->` in a page.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks import architectures, plots, results, speed
from benchmarks.tasks import GLUE_FIELDS
from benchmarks.training_tables import Table, comparisons, grid, mean_over_tasks, summary
from benchmarks.workloads import WORKLOADS

DOCS = Path(__file__).parent.parent / "docs"
_GLUE, _SMALL = list(GLUE_FIELDS), "MiniLM"
_RATIOS = ["inductor", *(f"rmm:ratio={ratio}" for ratio in (1.1, 2, 5, 10))]


def _speed(names: Collection[str], file: str = "speed", without: tuple[str, ...] = ()) -> Table:
    records = [record for record in results.named(file) if record["workload"] in names]
    return list(speed.table(records, without))


def _sketches() -> Table:
    pairs = comparisons(["sst2"], _SMALL, seeds=1)
    return summary([pair for pair in pairs if "ratio=5" in pair.variant])


TABLES: dict[str, Callable[[], Table]] = {
    "architectures": lambda: [
        architectures.HEADER,
        *architectures.rows(results.named("architectures")),
    ],
    "speed-gpu": lambda: _speed(WORKLOADS, "speed-gpu"),
    "speed-simulated": lambda: _speed(WORKLOADS, "speed-simulated"),
    "speed-peers": lambda: _speed(["llama", "roberta-fp32"]),
    # These compile side by side, so their compile times say nothing.
    "speed-sketches": lambda: _speed(["roberta-fp32-2k"], without=("workload", "compile time")),
    "speed-others": lambda: _speed(
        ["roberta", "causal-lm", "lora", "vit", "roberta-small", "roberta-10x"]
    ),
    "speed-kept-memory": lambda: _speed(["llama", "causal-lm", "lora"], "speed-kept-memory"),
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
