"""Run the GPU tests and measure every GPU figure, within a time limit and with no network.

The tests that need a GPU come first, then the figures, most important first. Whatever time is left
goes to the rest of the test suite, which uses the GPU too. At the limit, what has finished is kept.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks import results, speed, timing
from benchmarks.results import Record

# The variants of each workload, besides Inductor. Those of one wave are on the GPU together, and
# their peaks add up to under 70 GiB.
Wave = Mapping[str, Sequence[str]]
WAVES: Sequence[Wave] = (
    {
        "llama": (
            *("budget=0.5", "checkpoint", "rmm", "rmm:ratio=4", "rmm:ratio=8"),
            "rmm:ratio=8,memory_budget=0.15",
        )
    },
    {
        "roberta": ("budget=0.5", "checkpoint", "rmm", "rmm:ratio=4"),
        "vit": ("rmm:ratio=4",),
    },
    {"causal-lm": ("checkpoint+rmm", "rmm", "rmm:bits=4"), "lora": ("rmm:ratio=4",)},
)

_ROOT = Path(__file__).parent.parent
_ROUNDS = 3
# The most of the limit that the first tests may take.
_TEST_SHARE = 0.25
# Stopping processes and writing results takes a moment.
_SPARE_SECONDS = 10
_OUTCOME = re.compile(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) ", re.MULTILINE)


def run_tests(arguments: Sequence[str], log: Path, seconds: float) -> Record:
    """How many tests had each outcome within `seconds`, and whether pytest came to its end."""
    workers = max(_cores() // 2, 1)
    command = [sys.executable, "-m", "pytest", "-v", "--color=no", "-n", str(workers), *arguments]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, cwd=_ROOT, env=environment, start_new_session=True
        )
        try:
            status = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # The whole group, or pytest's workers would still be on the GPU when timing starts.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    outcomes = collections.Counter(word.lower() for word in _OUTCOME.findall(log.read_text()))
    return {"exit_status": status, **outcomes}


def run_figures(waves: Sequence[Wave], device: str, path: Path, seconds: float) -> list[timing.Job]:
    """Add each wave's records to `path` as it ends. Returns the jobs that have no record."""
    deadline, missing = time.monotonic() + seconds, []
    for wave in waves:
        jobs = [(name, variant) for name in wave for variant in ("inductor", *wave[name])]
        parallel = min(len(jobs), _cores())
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(_cores() // parallel)
        left = deadline - time.monotonic()
        records = timing.measure(jobs, device, parallel, _ROUNDS, left) if left > 0 else []
        for record in records:
            results.append(path, record)
        speed.show(records)
        done = {(record["workload"], record["variant"]) for record in records}
        missing += [job for job in jobs if job not in done]
    return missing


def run(
    folder: Path,
    seconds: float,
    device: str = "cuda",
    waves: Sequence[Wave] = WAVES,
    tests: Sequence[str] = ("tests",),
) -> Record:
    start = time.monotonic()

    def left() -> float:
        return seconds - _SPARE_SECONDS - (time.monotonic() - start)

    folder.mkdir(parents=True, exist_ok=True)
    figures = folder / "speed-gpu.jsonl"
    figures.unlink(missing_ok=True)
    summary: Record = {}
    first = [*tests, "-m", "gpu"]
    summary["gpu_tests"] = run_tests(first, folder / "gpu-tests.log", _TEST_SHARE * left())
    summary["missing_figures"] = run_figures(waves, device, figures, left())
    others = [*tests, "-m", "not gpu"]
    summary["other_tests"] = run_tests(others, folder / "other-tests.log", left())
    summary["seconds"] = round(time.monotonic() - start)
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    return summary


def succeeded(summary: Record) -> bool:
    """The rest of the suite is not expected to finish, but what ran of it must pass."""
    others = summary["other_tests"]
    return (
        summary["gpu_tests"]["exit_status"] == 0
        and not summary["missing_figures"]
        and others["exit_status"] in (0, None)
        and not (others.get("failed") or others.get("error"))
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="a folder")
    # A little under ten minutes, because starting Python and torch comes before the clock starts.
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU. Without one, see the simulated device in docs/gpu.md")
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    summary = run(arguments.output.resolve(), arguments.seconds)
    print(json.dumps(summary, indent=2))
    if not succeeded(summary):
        raise SystemExit(f"not everything passed or finished: see {arguments.output}")


if __name__ == "__main__":
    main()
