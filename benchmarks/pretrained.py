"""Workloads with pretrained weights and real text.

A noise limit keeps the rows that matter. Random weights make all rows alike, and so show nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from benchmarks import tasks
from benchmarks.workloads import Workload


def _first_batch(name: str, model: str, data: Path | None, count: int) -> Workload:
    task = tasks.build(name, model, data, count)
    batch = task.batch(task.train, torch.arange(count))
    # Copies, without the mark that makes their length dynamic.
    return Workload(task.model, {key: value.clone() for key, value in batch.items()})


def mrpc(data: Path | None) -> Workload:
    """roberta-base on the first 32 pairs, padded to the longest."""
    return _first_batch("mrpc", "FacebookAI/roberta-base", data, 32)


def smollm2(data: Path | None, sequences: int = 8) -> Workload:
    """SmolLM2-135M-Instruct on sequences of 256 tokens of WikiText-2."""
    return _first_batch("lm", tasks.DEFAULT_MODELS["lm"], data, sequences)


def masked_lm(data: Path | None) -> Workload:
    """roberta-base on 16 x 128 tokens of WikiText-2, of which 15% are masked."""
    name = "FacebookAI/roberta-base"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(tasks.wikitext(data, "train")[:20000], verbose=False).input_ids
    ids = torch.tensor(tokens[: 16 * 128]).view(16, 128)
    masked = torch.rand(ids.shape) < 0.15
    batch = {
        "input_ids": ids.masked_fill(masked, tokenizer.mask_token_id),
        "labels": ids.masked_fill(~masked, -100),
    }
    return Workload(transformers.AutoModelForMaskedLM.from_pretrained(name), batch)


def t5(data: Path | None) -> Workload:
    return _first_batch("t5", tasks.DEFAULT_MODELS["t5"], data, 16)


def smollm2_lora(data: Path | None) -> Workload:
    """The same with LoRA, on the first 8 paragraphs, padded to the longest."""
    name = tasks.DEFAULT_MODELS["lora"]
    lines = [line for line in tasks.wikitext(data, "train").splitlines() if len(line) > 200][:8]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        lines, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return Workload(tasks.build("lora", name, data, 1).model, {**batch, "labels": labels})


WORKLOADS: dict[str, Callable[[Path | None], Workload]] = {
    "mrpc": mrpc,
    "masked-lm": masked_lm,
    "smollm2": smollm2,
    "smollm2-4k": functools.partial(smollm2, sequences=16),
    "smollm2-lora": smollm2_lora,
    "t5": t5,
}


def build(name: str, device: torch.device, data: Path | None) -> Workload:
    """In fp32. `data` is as for `tasks.build`."""
    torch.manual_seed(0)
    workload = WORKLOADS[name](data)
    batch = {key: value.to(device) for key, value in workload.batch.items()}
    return Workload(workload.model.to(device).train(), batch)
