"""Measure variants, each in its own process with an empty compile cache.

On a real device the processes take turns to be timed, so that a drift in the machine's speed falls
on all alike.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import rmm_fx
from benchmarks import pretrained, results, simulated, variants, workloads
from benchmarks.results import Record
from benchmarks.workloads import Workload
from rmm_fx.diagnostics.memory import peak_bytes, saved_bytes

# A workload's name and a variant.
Job = tuple[str, str]

_TURN_SECONDS = 0.4
# Compiling stops this long before a deadline, for each turn that is still to be timed.
_RESERVE_SECONDS = 1.0


def measure(
    jobs: Sequence[Job],
    device: str,
    parallel: int,
    rounds: int,
    seconds: float = math.inf,
    data: Path | None = None,
) -> list[Record]:
    """A record for each job that finished within `seconds`. `parallel` of them compile at once."""
    deadline = time.monotonic() + seconds
    run = {"run": time.strftime("%Y-%m-%d %H:%M:%S"), "parallel": parallel}
    context = multiprocessing.get_context("spawn")
    started, slots = context.Barrier(len(jobs)), context.Semaphore(parallel)
    with contextlib.ExitStack() as cleanup:
        pipes, processes = {}, {}
        for job in jobs:
            cache = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            pipes[job], theirs = context.Pipe()
            arguments = job, device, data, cache, started, slots, theirs
            processes[job] = context.Process(target=_serve, args=arguments)
            processes[job].start()
            cleanup.callback(_stop, processes[job])
            theirs.close()

        records = {}
        reserve = min(_RESERVE_SECONDS * rounds * len(jobs), seconds / 4)
        for job, pipe in pipes.items():
            record = _receive(pipe, deadline - reserve)
            print("FAILED or ran out of time:" if record is None else "compiled", *job, flush=True)
            if record is None:
                # Or it would go on compiling while the others are timed.
                _stop(processes[job])
            else:
                records[job] = {**run, "workload": job[0], "variant": job[1], **record}
        for _ in range(0 if device == simulated.NAME else rounds):
            for job, record in records.items():
                if time.monotonic() < deadline and processes[job].is_alive():
                    pipes[job].send(_TURN_SECONDS)
                    turn = _receive(pipes[job], deadline)
                    record["step_seconds"] += [] if turn is None else [turn]
    return [record for record in records.values() if record["step_seconds"]]


def _receive(pipe: Connection, deadline: float) -> Any:
    """None if the other process has died, or says nothing in time."""
    wait = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
    try:
        return pipe.recv() if pipe.poll(wait) else None
    except (EOFError, ConnectionError):
        return None


def _stop(process: Any) -> None:
    process.kill()
    process.join()


def _serve(
    job: Job, device: str, data: Path | None, cache: str, started: Any, slots: Any, pipe: Connection
) -> None:
    name, variant = job
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    # Nothing compiles while others are still importing torch.
    started.wait()
    if device == simulated.NAME:
        with slots:
            pipe.send(simulated_record(workloads.build(name, torch.device("meta")), variant))
    else:
        _take_turns(name, variant, torch.device(device), data, slots, pipe)


def _take_turns(
    name: str, variant: str, device: torch.device, data: Path | None, slots: Any, pipe: Connection
) -> None:
    def timed(steps: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            workload.step(model)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / steps

    with slots:
        real = name in pretrained.WORKLOADS
        workload = pretrained.build(name, device, data) if real else workloads.build(name, device)
        model = variants.prepare(workload.model, variant)
        first_step = timed(1)
        record = {
            "peak_bytes": peak_bytes(lambda: workload.step(model), device),
            "saved_bytes": saved_bytes(workload.model, lambda: workload.forward(model)),
            "weight_bytes": workload.weight_bytes,
            "first_step_seconds": first_step,
            "step_seconds": [],
            "hardware": results.hardware(device),
            "rows_kept": _mean_rows_kept(workload),
            **_prediction(workload, variant),
        }
        torch.cuda.empty_cache()
        pipe.send(record)
    while seconds := pipe.recv():
        # A quick step is repeated; its first run only warms the caches and the allocator.
        once = timed(1)
        result = once if once > seconds else timed(int(seconds / once))
        torch.cuda.empty_cache()
        pipe.send(result)


def simulated_record(workload: Workload, variant: str) -> Record:
    step = simulated.simulate(workload, variant, compile_kernels=True)
    with simulated.Device():
        prediction = _prediction(simulated.placed(workload), variant)
    return {
        "simulated": True,
        "peak_bytes": step.peak_bytes,
        "saved_bytes": step.saved_bytes,
        "weight_bytes": workload.weight_bytes,
        "launches": len(step.launches),
        "kernels": len(step.kernels),
        "generation_seconds": step.generation_seconds,
        "kernel_compile_seconds": step.kernel_compile_seconds,
        "step_seconds": [step.seconds],
        "hardware": f"simulated H100, torch {torch.__version__}",
        **prediction,
    }


def _mean_rows_kept(workload: Workload) -> float | None:
    """Over the layers, each weighted by its size."""
    shares = rmm_fx.rows_kept(workload.model)
    sizes = {name: workload.model.get_submodule(name).weight.numel() for name in shares}
    return sum(shares[n] * sizes[n] for n in shares) / sum(sizes.values()) if shares else None


def _prediction(workload: Workload, variant: str) -> Record:
    policy = variants.policy_of(variant)
    if policy is None:
        return {}
    variants.set_checkpointing(workload.model, variant)
    with workload.precision():
        report = rmm_fx.explain(workload.model, **workload.batch, policy=policy)
    return {"predicted_peak_bytes": report.peak_bytes}
