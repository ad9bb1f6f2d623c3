"""The sketch's variance and the minibatch's, at intervals during exact training.

With `--agreement`, instead compare `gradient_noise` with repeated compiled backward passes. With
`--limit`, instead measure each layer's noise under the default policy.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import torch

import rmm_fx
from benchmarks import quality, results, tasks
from benchmarks.tasks import Batch, Task

POLICIES = {
    "importance": rmm_fx.Policy(ratio=4),
    "gaussian": rmm_fx.Policy("gaussian", center=False),
}


def measure(task: Task, batches: list[Batch], bf16: bool, step: int) -> dict[str, Any]:
    """Geometric means over the sketched layers, at ratio 4."""
    loss_fn = functools.partial(quality.loss_of, bf16=bf16)
    reports = {
        name: rmm_fx.gradient_noise(task.model, loss_fn, batches, policy)
        for name, policy in POLICIES.items()
    }
    # A layer whose few non-zero rows all fit in the sketch has no variance beyond rounding.
    chosen = [
        index for index, layer in enumerate(reports["importance"].layers) if layer.noise > 1e-3
    ]

    def mean(name: str, field: str) -> float:
        return statistics.geometric_mean(
            getattr(reports[name].layers[index], field) for index in chosen
        )

    means = {name: mean(name, "sketch_variance") for name in POLICIES}
    means |= {
        "minibatch": mean("importance", "minibatch_variance"),
        "between_batches": mean("importance", "between_batch_variance"),
    }
    violations = sum(layer.scaled_noise > layer.bound for layer in reports["gaussian"].layers)
    print(step, means, flush=True)
    return {**means, "layers": len(chosen), "theorem_violations": violations}


def noise_by_layer(task: Task, batches: list[Batch], bf16: bool, step: int) -> dict[str, Any]:
    loss_fn = functools.partial(quality.loss_of, bf16=bf16)
    noise = [
        layer.noise for layer in rmm_fx.gradient_noise(task.model, loss_fn, batches[:1]).layers
    ]
    print(step, f"largest {max(noise):.4f}, mean {statistics.mean(noise):.4f}", flush=True)
    return {"noise": noise}


def agreement(task: Task, batch: Batch, bf16: bool, passes: int = 64) -> dict[str, Any]:
    """For each sketched layer, the predicted variance over that of the compiled gradients."""
    task.model.eval()
    policy = POLICIES["importance"]
    loss_fn = functools.partial(quality.loss_of, bf16=bf16)
    layers = [
        layer
        for layer in rmm_fx.gradient_noise(task.model, loss_fn, [batch], policy).layers
        if layer.noise > 1e-3
    ]
    weights = [task.model.get_parameter(f"{layer.name}.weight") for layer in layers]
    options: dict[str, Any] = {"policy": policy}
    compiled = torch.compile(task.model, backend="rmm", dynamic=False, options=options)
    sums = [torch.zeros_like(weight, dtype=torch.float64) for weight in weights]
    squares = [0.0] * len(weights)
    for _ in range(passes):
        for index, gradient in enumerate(torch.autograd.grad(loss_fn(compiled, batch), weights)):
            sums[index] += gradient
            squares[index] += float(gradient.double().square().sum())
    observed = [
        (square - float(total.square().sum()) / passes) / (passes - 1)
        for square, total in zip(squares, sums, strict=True)
    ]
    return {
        "predicted_over_observed": [
            layer.sketch_variance / seen for layer, seen in zip(layers, observed, strict=True)
        ]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(tasks.DEFAULT_MODELS))
    parser.add_argument("--points", type=int, default=6, help="measurements after the first")
    parser.add_argument("--agreement", action="store_true")
    parser.add_argument("--limit", action="store_true")
    parser.add_argument("--output", type=Path, default=results.FOLDER / "variance.jsonl")
    quality.add_task_arguments(parser)
    arguments = parser.parse_args()

    task, identity = quality.load_task(arguments.task, arguments)
    bf16 = identity["bf16"]
    torch.manual_seed(0)
    task.reset(task.model)
    steps = quality.schedule(task, 0, arguments.epochs)
    batches = [task.batch(task.train, rows) for rows in steps[:2]]
    if arguments.agreement:
        record = agreement(task, {key: value.clone() for key, value in batches[0].items()}, bf16)
    else:
        checkpoint = functools.partial(
            noise_by_layer if arguments.limit else measure, task, batches, bf16
        )
        curve = [{"step": 0, **checkpoint(0)}]
        if arguments.points:
            curve += quality.train(task, task.model, steps, 0, bf16, checkpoint, arguments.points)
        record = {"limit" if arguments.limit else "curve": curve}
    hardware = results.hardware(torch.device(arguments.device))
    results.append(arguments.output, {**identity, "hardware": hardware, **record})


if __name__ == "__main__":
    main()
