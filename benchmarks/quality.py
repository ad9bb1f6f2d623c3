"""Train through the real backend, and record the score and the validation losses.

Each finished run is added to the output file at once, and a run that is already there is skipped:
start the same command again to resume. The variants are `inductor` and `rmm`, as in
`benchmarks.speed`, and `calibrated=N`: what `rmm_fx.calibrate` finds after N exact steps.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

import rmm_fx
from benchmarks import results, tasks, variants
from benchmarks.tasks import Batch, Task
from rmm_fx.demo import loss_in
from rmm_fx.diagnostics.memory import saved_bytes

_EVALUATIONS = 8


def run_model(model: Callable[..., Any], batch: Batch, bf16: bool) -> Any:
    with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=bf16):
        return model(**batch)


def loss_of(model: Callable[..., Any], batch: Batch, bf16: bool) -> Tensor:
    return loss_in(run_model(model, batch, bf16))


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def evaluate(task: Task, bf16: bool) -> dict[str, float]:
    task.model.eval()
    labels = task.validation["labels"]
    total, logits = 0.0, []
    order = task.by_length(task.validation, torch.arange(len(labels)))
    for rows in order.split(task.batch_size):
        output = run_model(task.model, task.batch(task.validation, rows), bf16)
        total += len(rows) * float(loss_in(output))
        logits += [output.logits.float().cpu()] if task.score else []
    task.model.train()
    score = {"score": task.score(torch.cat(logits), labels[order])} if task.score else {}
    return {"loss": total / len(labels), **score}


def schedule(task: Task, seed: int, epochs: int | None) -> list[Tensor]:
    """The rows of each step's batch. Sentences of like length go together, to spare padding."""
    generator = torch.Generator().manual_seed(seed)
    steps = []
    for _ in range(epochs or task.epochs):
        order = torch.randperm(len(task.train["labels"]), generator=generator)
        order = order[: len(order) // task.batch_size * task.batch_size]
        pools = [task.by_length(task.train, pool) for pool in order.split(16 * task.batch_size)]
        batches = torch.cat(pools).view(-1, task.batch_size)
        steps += list(batches[torch.randperm(len(batches), generator=generator)])
    return steps


def stepper(
    task: Task, model: Callable[..., Any], steps: int, bf16: bool
) -> Callable[[Batch], None]:
    """A function that takes one step of that many, with the paper's optimizer and warm-up."""
    task.model.train()
    trainable = [weight for weight in task.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, task.learning_rate, (0.9, 0.98), 1e-6, 0.1, fused=True)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(0.06 * steps), steps)

    def step(batch: Batch) -> None:
        loss = loss_of(model, batch, bf16)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
        if not loss.isfinite():
            raise RuntimeError(f"the loss is not finite at step {rates.last_epoch}")

    return step


def train(
    task: Task,
    model: Callable[..., Any],
    steps: list[Tensor],
    seed: int,
    bf16: bool,
    checkpoint: Callable[[int], dict[str, Any]],
    checkpoints: int,
) -> list[results.Record]:
    """The results of `checkpoint(step)`, which runs at even intervals."""
    torch.manual_seed(seed)
    task.reset(task.model)
    take_step = stepper(task, model, len(steps), bf16)
    stops = {round(len(steps) * (part + 1) / checkpoints) for part in range(checkpoints)}
    curve = []
    for step, rows in enumerate(tqdm(steps, unit="step", mininterval=10), 1):
        take_step(task.batch(task.train, rows))
        if step in stops:
            curve.append({"step": step, **checkpoint(step)})
    return curve


def calibrated_policy(task: Task, steps: list[Tensor], bf16: bool, after: int) -> rmm_fx.Policy:
    """What `calibrate` finds after that many exact steps."""
    train(task, task.model, steps[:after], 0, bf16, lambda _: {}, 1)
    batches = [task.batch(task.train, rows) for rows in steps[-2:]]
    return rmm_fx.calibrate(task.model, lambda model, batch: loss_of(model, batch, bf16), batches)


def prepare(
    task: Task, variant: str, steps: list[Tensor], bf16: bool, codegen: bool = True
) -> tuple[Callable[..., Any], rmm_fx.Policy | None]:
    """The task's model as the variant runs it, and the policy if one was calibrated."""
    if not variant.startswith(("inductor", "rmm", "calibrated=")):
        raise ValueError(f"a variant here is inductor, rmm or calibrated=N, not {variant}")
    more: dict[str, Any] = {} if codegen else {"compiler": "aot_eager"}
    if variant.startswith("calibrated="):
        more["policy"] = calibrated_policy(task, steps, bf16, int(variant.partition("=")[2]))
        variant = "rmm"
    elif variant == "inductor" and not codegen:
        variant = "eager"
    return variants.prepare(task.model, variant, task.blocks, **more), more.get("policy")


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face model or its folder, for the task's own")
    parser.add_argument(
        "--data", type=Path, help=f"without it, data come from the hub. {tasks.build.__doc__}"
    )
    parser.add_argument("--examples", type=int, help="train on this many examples at most")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--fp32", action="store_true", help="without bf16 autocast")
    parser.add_argument("--device", default=results.default_device())


def load_task(name: str, arguments: argparse.Namespace) -> tuple[Task, results.Record]:
    """The task that `add_task_arguments` describes, and the fields that name it in a result."""
    model = arguments.model or tasks.DEFAULT_MODELS[name]
    task = tasks.build(name, model, arguments.data, arguments.examples)
    task.model.to(arguments.device).train()
    return task, {"task": name, "model": Path(model).name, "bf16": not arguments.fp32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=list(tasks.DEFAULT_MODELS))
    parser.add_argument("--variants", nargs="+", default=["inductor", "rmm"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=results.FOLDER / "quality.jsonl")
    parser.add_argument(
        "--no-codegen",
        action="store_true",
        help="compile no kernels: aot_eager for rmm, eager for inductor",
    )
    add_task_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        _run_task(name, arguments)


def _run_task(name: str, arguments: argparse.Namespace) -> None:
    task, identity = load_task(name, arguments)
    identity["codegen"] = not arguments.no_codegen
    bf16 = identity["bf16"]
    for variant in arguments.variants:
        model, policy = None, None
        for seed in range(arguments.seeds):
            steps = schedule(task, seed, arguments.epochs)
            key = {**identity, "variant": variant, "seed": seed, "steps": len(steps)}
            if any(key.items() <= record.items() for record in results.read(arguments.output)):
                continue
            print(*key.values(), flush=True)
            if model is None:
                torch.compiler.reset()
                model, policy = prepare(task, variant, steps, bf16, identity["codegen"])
            curve = train(
                task,
                model,
                steps,
                seed,
                bf16,
                lambda _: evaluate(task, bf16),
                _EVALUATIONS if not task.score else 3,
            )
            batch = task.batch(task.train, steps[0])
            forward = functools.partial(loss_of, model, batch, bf16)
            record = {
                "curve": curve,
                "saved_bytes": saved_bytes(task.model, forward),
                "hardware": results.hardware(torch.device(arguments.device)),
            }
            results.append(
                arguments.output, key | record | ({"policy": policy.to_dict()} if policy else {})
            )
            print(curve[-1], flush=True)


if __name__ == "__main__":
    main()
