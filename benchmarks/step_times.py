"""The time of a whole training step on each quality task, optimizer included.

The variants take turns on the same batches. With the steps that `benchmarks.quality` counts, this
gives the time to equal loss. Those runs may share the machine; this one must have it alone.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import statistics
import time
from pathlib import Path

import torch

from benchmarks import quality, results, tasks


def measure(name: str, arguments: argparse.Namespace) -> results.Record:
    task, identity = quality.load_task(name, arguments)
    steps = quality.schedule(task, 0, arguments.epochs)
    batches = [task.batch(task.train, rows) for rows in steps[: arguments.steps]]
    torch.compiler.reset()
    steppers = {}
    for variant in dict.fromkeys(["inductor", *arguments.variants]):
        own = dataclasses.replace(task, model=copy.deepcopy(task.model))
        model, _ = quality.prepare(own, variant, steps, identity["bf16"])
        steppers[variant] = quality.stepper(own, model, len(steps), identity["bf16"])

    seconds: dict[str, list[float]] = {variant: [] for variant in steppers}
    for batch in batches:
        for variant, step in steppers.items():
            # A step waits for its loss, so a GPU's work is counted too.
            start = time.perf_counter()
            step(batch)
            seconds[variant].append(time.perf_counter() - start)
    hardware = results.hardware(torch.device(arguments.device))
    return {**identity, "hardware": hardware, "seconds": seconds}


def share_of_inductor(record: results.Record, variant: str) -> float:
    """The median over batches leaves out the steps that compile."""
    pairs = zip(record["seconds"][variant], record["seconds"]["inductor"], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=list(tasks.DEFAULT_MODELS))
    parser.add_argument("--variants", nargs="+", default=["rmm"], help="besides inductor")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, default=results.FOLDER / "step-times.jsonl")
    quality.add_task_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        record = measure(name, arguments)
        results.append(arguments.output, record)
        for variant in arguments.variants:
            print(name, variant, f"{1 / share_of_inductor(record, variant):.2f}x", flush=True)


if __name__ == "__main__":
    main()
