"""Results are files of JSON lines. Tables and plots are made from them and from nothing else."""

from __future__ import annotations

import json
import platform
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent / "results"
Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def named(name: str) -> list[Record]:
    """The results that the docs are made from."""
    return read(FOLDER / f"{name}.jsonl")


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware(device: torch.device) -> str:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, torch {torch.__version__}"
