"""Step time, saved bytes, peak memory and compile time of each variant, against Inductor.

Each variant runs in its own process with an empty compile cache. The processes then take turns to
be timed, so that a drift in the machine's speed falls on all alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import results, variants, workloads
from rmm_fx.diagnostics.memory import peak_bytes, saved_bytes
from rmm_fx.report import format_bytes, format_table


def _serve(
    name: str, variant: str, device_name: str, started: Any, slots: Any, pipe: Connection
) -> None:
    device = torch.device(device_name)

    def timed(steps: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            workload.step(model)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / steps

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        # Nothing compiles while others are still importing torch.
        started.wait()
        with slots:
            workload = workloads.build(name, device)
            model = variants.prepare(workload.model, variant)
            first_step = timed(1)
            record = {
                "peak_bytes": peak_bytes(lambda: workload.step(model), device),
                "saved_bytes": saved_bytes(workload.model, lambda: workload.forward(model)),
                "weight_bytes": sum(weight.nbytes for weight in workload.model.parameters()),
                "first_step_seconds": first_step,
                "hardware": results.hardware(device),
            }
            torch.cuda.empty_cache()
        pipe.send(record)
        while seconds := pipe.recv():
            # A quick step is repeated; its first run only warms the caches and the allocator.
            once = timed(1)
            result = once if once > seconds else timed(int(seconds / once))
            torch.cuda.empty_cache()
            pipe.send(result)


def measure(
    jobs: list[tuple[str, str]], device: str, parallel: int, rounds: int
) -> list[results.Record]:
    """Time each (workload, variant). `parallel` processes may compile at once."""
    context = multiprocessing.get_context("spawn")
    started, slots = context.Barrier(len(jobs)), context.Semaphore(parallel)
    pipes = {}
    for job in jobs:
        pipes[job], theirs = context.Pipe()
        context.Process(target=_serve, args=(*job, device, started, slots, theirs)).start()
        theirs.close()
    records = {}
    for job, pipe in pipes.items():
        try:
            records[job] = {
                "workload": job[0],
                "variant": job[1],
                **pipe.recv(),
                "step_seconds": [],
            }
            print("compiled", *job, flush=True)
        except EOFError:
            print("FAILED", *job, flush=True)
    try:
        for _ in range(rounds):
            for job, record in records.items():
                pipes[job].send(0.4)
                record["step_seconds"].append(pipes[job].recv())
    finally:
        for job in records:
            pipes[job].close() if pipes[job].poll() else pipes[job].send(0)
    return list(records.values())


def step_time(record: results.Record) -> float:
    return statistics.median(record["step_seconds"])


def compile_time(record: results.Record) -> float:
    return record["first_step_seconds"] - step_time(record)


def inductor_beside(record: results.Record, records: list[results.Record]) -> results.Record:
    """Inductor's result on the same workload in the same run."""
    wanted = record["run"], record["workload"], "inductor"
    return next(r for r in records if (r["run"], r["workload"], r["variant"]) == wanted)


def rows(records: list[results.Record]) -> list[list[str]]:
    """Speed and `less by` are Inductor's figure over the variant's; the rest, the reverse."""
    table = []
    for record in records:
        peer = inductor_beside(record, records)
        compiled = record["variant"] != "eager"
        table.append(
            [
                record["workload"],
                record["variant"],
                f"{1000 * step_time(record):.1f}",
                f"{step_time(peer) / step_time(record):.2f}x",
                format_bytes(record["peak_bytes"]),
                f"{peer['peak_bytes'] / record['peak_bytes']:.2f}x",
                f"{record['saved_bytes'] / peer['saved_bytes']:.2f}",
                f"{compile_time(record) / compile_time(peer):.2f}" if compiled else "",
            ]
        )
    return table


HEADER = (
    "workload",
    "variant",
    "step, ms",
    "speed",
    "peak",
    "less by",
    "saved share",
    "compile time",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=variants.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="+", choices=list(workloads.WORKLOADS))
    parser.add_argument("--variants", nargs="+", default=["eager", "rmm"], help="besides inductor")
    parser.add_argument("--device", default=results.default_device())
    parser.add_argument("--parallel", type=int, default=1, help="how many variants compile at once")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="add the results to this file of JSON lines")
    arguments = parser.parse_args()

    names = list(dict.fromkeys(["inductor", *arguments.variants]))
    jobs = [(workload, variant) for workload in arguments.workloads for variant in names]
    run = {"run": time.strftime("%Y-%m-%d %H:%M:%S"), "parallel": arguments.parallel}
    records = [
        {**run, **record}
        for record in measure(jobs, arguments.device, arguments.parallel, arguments.rounds)
    ]
    for record in records if arguments.output else ():
        results.append(arguments.output, record)
    print(format_table(HEADER, rows(records)))
    if len(records) < len(jobs):
        raise SystemExit("some variants failed")


if __name__ == "__main__":
    main()
