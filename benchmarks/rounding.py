"""The variance that `bits` adds to each linear layer's gradient, over the variance between batches.

It is taken for single batches, and for the mean of them all. The second shows an error that is
alike from batch to batch. Dropout is off, no row is sampled, and blocks are compiled one by one.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from benchmarks import quality, results, tasks
from benchmarks.tasks import Batch


class _Moments:
    """The sum of each layer's tensors, and of their squared norms."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self.squares = torch.zeros(())

    def add(self, tensors: list[Tensor]) -> None:
        self.sums = self.sums or [torch.zeros_like(tensor) for tensor in tensors]
        for total, tensor in zip(self.sums, tensors, strict=True):
            total += tensor
        self.squares = self.squares + _squares(tensors)


def _squares(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.flatten().dot(tensor.flatten()) for tensor in tensors]).cpu()


def _blocks(model: nn.Module) -> list[nn.Module]:
    return [inner for inner in model.modules() if type(inner).__name__.endswith("Layer")]


def _gradients(model: nn.Module, batch: Batch, bf16: bool) -> list[Tensor]:
    layers = [m for block in _blocks(model) for m in block.modules() if isinstance(m, nn.Linear)]
    loss = quality.loss_of(model, batch, bf16)
    return list(torch.autograd.grad(loss, [layer.weight for layer in layers]))


def measure(
    model: nn.Module, batches: list[Batch], bf16: bool, widths: list[int]
) -> results.Record:
    rounded = {bits: copy.deepcopy(model.eval()) for bits in widths}
    for bits, own in rounded.items():
        options: dict[str, Any] = {"bits": bits, "max_noise": 0, "compiler": "aot_eager"}
        for block in _blocks(own):
            block.compile(backend="rmm", options=options, dynamic=False)
    exact, errors = _Moments(), {bits: _Moments() for bits in widths}
    for batch in tqdm(batches, unit="batch", mininterval=10):
        wanted = _gradients(model, batch, bf16)
        exact.add(wanted)
        for bits, own in rounded.items():
            found = _gradients(own, batch, bf16)
            errors[bits].add([a.sub_(b) for a, b in zip(found, wanted, strict=True)])
    count = len(batches)
    between = (exact.squares - _squares(exact.sums) / count) / (count - 1)
    return {
        str(bits): {
            "single": (error.squares / count / between).tolist(),
            "mean": (_squares(error.sums) / count / between).tolist(),
        }
        for bits, error in errors.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(tasks.DEFAULT_MODELS))
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4])
    parser.add_argument("--batches", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="each sequence is cut to this")
    parser.add_argument("--output", type=Path, default=results.FOLDER / "rounding.jsonl")
    quality.add_task_arguments(parser)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    task, identity = quality.load_task(arguments.task, arguments)
    rows = torch.randperm(len(task.train["labels"]))[: arguments.batches * arguments.batch_size]
    batches = [
        {
            key: (value[part, : arguments.length] if value.dim() == 2 else value[part]).to(
                arguments.device
            )
            for key, value in task.train.items()
        }
        for part in rows.split(arguments.batch_size)
    ]
    found = measure(task.model, batches, identity["bf16"], arguments.bits)
    for bits, ratios in found.items():
        print(bits, {key: (statistics.mean(each), max(each)) for key, each in ratios.items()})
    hardware = results.hardware(torch.device(arguments.device))
    record = {**identity, "hardware": hardware, "batches": len(batches), "bits": found}
    results.append(arguments.output, record)


if __name__ == "__main__":
    main()
