"""The training tasks of the quality benchmark: their data, models and scores."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rmm_fx import _torch
from rmm_fx.demo import ByteTransformer

Batch = dict[str, Tensor]

GLUE_FIELDS = {
    "cola": ("sentence",),
    "mrpc": ("sentence1", "sentence2"),
    "sst2": ("sentence",),
    "stsb": ("sentence1", "sentence2"),
}
DEFAULT_MODELS = {
    **dict.fromkeys(GLUE_FIELDS, "sentence-transformers/all-MiniLM-L6-v2"),
    "lm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lora": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "scratch": "4 layers of width 256",
}


@dataclass(frozen=True)
class Task:
    """`reset(model)` restores the first weights, and draws the new ones again."""

    model: nn.Module
    reset: Callable[[Any], None]
    train: Batch
    validation: Batch
    batch_size: int
    epochs: int
    learning_rate: float
    # From predictions and labels. None for a task that is judged by its loss.
    score: Callable[[Tensor, Tensor], float] | None = None

    @property
    def blocks(self) -> list[nn.Module]:
        """A deep decoder is compiled block by block, which is many times quicker."""
        return [
            inner for inner in self.model.modules() if type(inner).__name__.endswith("DecoderLayer")
        ]

    def by_length(self, split: Batch, rows: Tensor) -> Tensor:
        if self.score is None:
            return rows
        return rows[split["attention_mask"][rows].sum(1).argsort(stable=True)]

    def batch(self, split: Batch, rows: Tensor) -> Batch:
        """Those rows, cut to the longest of them, rounded up to a multiple of 8."""
        batch = {key: value[rows] for key, value in split.items()}
        if self.score is not None:
            length = 8 * math.ceil(int(batch["attention_mask"].sum(1).max()) / 8)
            batch = {
                key: value[:, :length] if value.dim() == 2 else value
                for key, value in batch.items()
            }
        device = next(self.model.parameters()).device
        batch = {key: value.contiguous().to(device) for key, value in batch.items()}
        for value in batch.values():
            if self.score is not None and value.dim() == 2:
                # This spares a first compile for one length only.
                _torch.need("_dynamo", "maybe_mark_dynamic")(value, 1)
        return batch


def build(name: str, model: str, data: Path | None, examples: int | None) -> Task:
    """`data` is a folder of `glue/<task>/<split>.jsonl` and `text/wikitext2-small/<split>.txt`."""
    if name in GLUE_FIELDS:
        return _glue(name, model, data, examples)
    return (
        _from_scratch(data, examples)
        if name == "scratch"
        else _pretrained_lm(name, model, data, examples)
    )


def _restorer(model: nn.Module, fresh: Callable[[str], bool]) -> Callable[[Any], None]:
    first = {key: value.clone() for key, value in model.state_dict().items()}

    def reset(model: nn.Module) -> None:
        model.load_state_dict(first)
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) and fresh(name):
                module.reset_parameters()

    return reset


def _glue(name: str, model_name: str, data: Path | None, examples: int | None) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

    def split(part: str, most: int | None) -> Batch:
        if data is None:
            import datasets

            rows = list(datasets.load_dataset("nyu-mll/glue", name, split=part))
        else:
            with (data / "glue" / name / f"{part}.jsonl").open(encoding="utf-8") as file:
                rows = [json.loads(line) for line in file]
        rows = rows[:most]
        texts = [[row[field] for row in rows] for field in GLUE_FIELDS[name]]
        encoded = tokenizer(
            *texts, padding="max_length", truncation=True, max_length=128, return_tensors="pt"
        )
        labels = torch.tensor(
            [row["label"] for row in rows], dtype=torch.float32 if name == "stsb" else torch.long
        )
        return {**encoded, "labels": labels}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        model_name,
        num_labels=1 if name == "stsb" else 2,
        problem_type="regression" if name == "stsb" else "single_label_classification",
        dtype=torch.float32,
    )
    # Half of a small encoder, and most of the time of its optimizer step; no linear layer.
    model.get_input_embeddings().requires_grad_(False)
    score = {"cola": _matthews, "stsb": _pearson}.get(name, _accuracy)
    rate = 1e-4 if model.config.hidden_size < 768 else 3e-5
    reset = _restorer(model, lambda name: name.startswith("classifier"))
    return Task(
        model,
        reset,
        split("train", examples),
        split("validation", None),
        32,
        1 if name == "sst2" else 3,
        rate,
        score,
    )


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * float((logits.argmax(1) == labels).double().mean())


def _pearson(predictions: Tensor, labels: Tensor) -> float:
    return 100 * float(
        torch.stack([predictions.flatten(), labels]).double().corrcoef()[0, 1].nan_to_num()
    )


def _matthews(logits: Tensor, labels: Tensor) -> float:
    """For two classes, Matthews' correlation is Pearson's."""
    return _pearson(logits.argmax(1), labels)


def wikitext(data: Path | None, part: str) -> str:
    """To keep runs short, the training text is WikiText-2's test split."""
    if data is not None:
        return (data / "text" / "wikitext2-small" / f"{part}.txt").read_text(encoding="utf-8")
    import datasets

    split = {"train": "test"}.get(part, part)
    return "".join(
        datasets.load_dataset("Salesforce/wikitext", "wikitext-2-v1", split=split)["text"]
    )


def _windows(tokens: Tensor, length: int, most: int | None) -> Tensor:
    return tokens[: len(tokens) // length * length].view(-1, length)[:most]


def _pretrained_lm(name: str, model_name: str, data: Path | None, examples: int | None) -> Task:
    """Next-token prediction on WikiText-2. T5 continues 128 tokens with the next 128."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

    def split(part: str, most: int | None) -> Batch:
        tokens = tokenizer(wikitext(data, part), verbose=False).input_ids
        windows = _windows(torch.tensor(tokens), 256, most)
        if name == "t5":
            return {"input_ids": windows[:, :128], "labels": windows[:, 128:]}
        return {"input_ids": windows, "labels": windows}

    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(model_name, dtype=torch.float32)
    model.config.use_cache = False
    if name == "lora":
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        )
    rate = {"lm": 1e-4, "lora": 5e-4, "t5": 3e-4}[name]
    reset = _restorer(model, lambda name: "lora_A" in name)
    return Task(
        model,
        reset,
        split("train", examples),
        split("validation", 32),
        4 if name != "t5" else 8,
        1,
        rate,
    )


def _from_scratch(data: Path | None, examples: int | None) -> Task:
    """One epoch of a byte-level model on WikiText-2."""

    def split(part: str, most: int | None) -> Batch:
        windows = _windows(torch.tensor(list(wikitext(data, part).encode())), 128, most)
        return {"input_ids": windows, "labels": windows}

    def reset(model: nn.Module) -> None:
        model.load_state_dict(ByteTransformer(256, 4).state_dict())

    return Task(
        ByteTransformer(256, 4),
        reset,
        split("train", examples),
        split("validation", 256),
        16,
        1,
        1e-3,
    )
