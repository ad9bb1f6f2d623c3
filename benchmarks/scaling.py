"""Checks of growth and of the eager route. Each prints ratios that were measured in one run.

rows      each sketch's time and peak memory at 64,000 rows, over those at 6,400
layers    the pass's time for 40 layers, over that for 4
soak      2,000 steps with varying lengths: compiles and memory after warm-up
apply     `rmm_fx.apply` against eager, at 2,048 tokens
"""

from __future__ import annotations

import argparse
import functools
import gc
import random
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import rmm_fx
from benchmarks import architectures, results, workloads
from rmm_fx import _torch, demo
from rmm_fx.diagnostics.memory import peak_bytes, saved_bytes
from rmm_fx.passes import pipeline
from rmm_fx.sketches import table

CPU = torch.device("cpu")


def seconds(*steps: Callable[[], Any], rounds: int = 7) -> list[float]:
    """The median time of each step. They take turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds + 1):
        for step, record in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times]


def _step(model: nn.Module, forward: Callable[[], torch.Tensor]) -> None:
    forward().sum().backward()
    model.zero_grad()


def rows() -> Iterator[results.Record]:
    model = nn.Sequential(nn.Linear(768, 768))
    inputs = [torch.randn(count, 768) for count in (6400, 64000)]
    for sketch in ["exact", table.IMPORTANCE, *table.PROJECTIONS]:
        torch.compiler.reset()
        keywords: dict[str, Any] = (
            {} if sketch == "exact" else {"backend": "rmm", "options": {"sketch": sketch}}
        )
        compiled = torch.compile(model, dynamic=True, **keywords)
        steps = [functools.partial(_step, model, functools.partial(compiled, x)) for x in inputs]
        small, large = seconds(*steps, rounds=5)
        peaks = [peak_bytes(step, CPU) for step in steps]
        yield {"sketch": sketch, "time": large / small, "peak": peaks[1] / peaks[0]}


def layers() -> Iterator[results.Record]:
    spent: dict[str, float] = {}

    def timing(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[name] = spent.get(name, 0) + time.perf_counter() - start
            return result

        return timed

    def compile_times(depth: int, budget: float | None) -> tuple[float, float]:
        model, batch = architectures.build("llama", num_hidden_layers=depth)
        spent.clear()
        gc.collect()
        with (
            mock.patch.object(pipeline, "run", timing("all", pipeline.run)),
            mock.patch.object(_torch, "min_cut", timing("stock", _torch.min_cut)),
        ):
            rmm_fx.explain(model, policy=rmm_fx.Policy(ratio=4, memory_budget=budget), **batch)
        return spent["all"] - spent["stock"], spent["all"]

    compile_times(1, None)
    for budget in (None, 0.3):
        rounds = [[compile_times(depth, budget) for depth in (4, 40)] for _ in range(3)]
        own, both = (
            statistics.median(many[part] / few[part] for few, many in rounds) for part in (0, 1)
        )
        yield {"memory_budget": budget, "pass": own, "with_stock_partitioner": both}


def soak() -> Iterator[results.Record]:
    model = demo.ByteTransformer(64, 2)
    compiled = torch.compile(model, backend="rmm", options={"ratio": 4})
    optimizer, lengths = torch.optim.AdamW(model.parameters()), random.Random(0)

    def state_after(steps: int) -> list[int]:
        for _ in range(steps):
            ids = torch.randint(256, (8, lengths.randint(4, 128)))
            compiled(ids, ids.clone()).backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
        graphs = _torch.need("_dynamo.utils", "counters")["stats"]["unique_graphs"]
        return [graphs, tensors, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]

    warm, end = state_after(100), state_after(2000)
    yield {
        "new_graphs": end[0] - warm[0],
        "new_tensors": end[1] - warm[1],
        "resident_memory": end[2] / warm[2],
    }


def apply() -> Iterator[results.Record]:
    block, x = demo.Block(768), torch.randn(16, 128, 768, requires_grad=True)
    roberta = workloads.build("roberta-fp32-2k", CPU)
    cases: list[tuple[str, Any, Any, Callable[[Any], torch.Tensor]]] = [
        ("traced block", block, torch.fx.symbolic_trace(block), lambda model: model(x)),
        (
            "exported RoBERTa",
            roberta.model,
            torch.export.export(roberta.model, (), roberta.batch).module(),
            lambda model: model(**roberta.batch).loss,
        ),
    ]
    for name, model, traced, run in cases:
        forwards = [
            functools.partial(run, module)
            for module in (model, rmm_fx.apply(traced, rmm_fx.Policy(ratio=4)))
        ]
        theirs, ours = seconds(
            *(functools.partial(_step, model, forward) for forward in forwards), rounds=5
        )
        sizes = [saved_bytes(model, forward) for forward in forwards]
        yield {"model": name, "speed": theirs / ours, "saved_share": sizes[1] / sizes[0]}


CHECKS = {check.__name__: check for check in (rows, layers, soak, apply)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=list(CHECKS))
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    for name in arguments.checks:
        torch.manual_seed(0)
        for record in CHECKS[name]():
            print(name, record, flush=True)
            if arguments.output:
                results.append(
                    arguments.output, {"check": name, "hardware": results.hardware(CPU), **record}
                )


if __name__ == "__main__":
    main()
