"""`rmm-fx demo`: train one model with Inductor and with rmm, and compare the two."""

from __future__ import annotations

import copy
import inspect
import os
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from rmm_fx.diagnostics.explanation import explain
from rmm_fx.diagnostics.memory import saved_bytes
from rmm_fx.policy import Policy
from rmm_fx.tables import format_bytes, format_table

_LENGTH = 128


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, 64)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class ByteTransformer(nn.Module):
    """A small causal language model over bytes. Calling it gives its loss."""

    def __init__(self, width: int = 512, depth: int = 2, length: int = _LENGTH) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]])
        logits = self.head(self.norm(hidden))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@dataclass(frozen=True)
class _Task:
    model: nn.Module
    tokens: Tensor
    learning_rate: float
    # For a masked language model, the token that hides another.
    mask_token: int | None = None

    def batch(self, rows: int, generator: torch.Generator) -> dict[str, Tensor]:
        starts = torch.randint(len(self.tokens) - _LENGTH, (rows, 1), generator=generator)
        ids = labels = self.tokens[starts + torch.arange(_LENGTH)]
        if self.mask_token is not None:
            hidden = torch.rand(ids.shape, generator=generator) < 0.15
            ids, labels = ids.masked_fill(hidden, self.mask_token), ids.masked_fill(~hidden, -100)
        device = next(self.model.parameters()).device
        return {"input_ids": ids.to(device), "labels": labels.to(device)}


def _text() -> str:
    """Text that every installation has: torch's own documentation of its functions."""
    return " ".join(
        " ".join((inspect.getdoc(f) or "").split())
        for f in vars(functional).values()
        if inspect.isfunction(f)
    )


def _check_location(name: str) -> None:
    """Refuse a path that holds no model, which transformers would take for a name on the Hub."""
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise ValueError(f"--model {name}: the folder has no config.json")
    elif os.path.exists(name):
        raise ValueError(f"--model {name}: this is a file; give the model's folder")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ValueError(f"--model {name}: no such folder")


def _pretrained(name: str) -> _Task:
    _check_location(name)
    try:
        import transformers
    except ImportError:
        raise ValueError('--model needs transformers: install the "hf" extra') from None
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        if os.path.isdir(name):
            raise
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"--model {name}: no such folder, and the Hugging Face Hub gave no model ({cause})"
        ) from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    masked = (
        tokenizer.mask_token_id is not None
        and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if config.is_encoder_decoder:
        kind, masked = transformers.AutoModelForSeq2SeqLM, False
    else:
        kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    tokens = torch.tensor(tokenizer(_text(), verbose=False).input_ids)
    return _Task(model.train(), tokens, 2e-5, tokenizer.mask_token_id if masked else None)


def loss_in(output: Any) -> Tensor:
    """The loss in what a `ByteTransformer` or a Hugging Face model returns."""
    return output if isinstance(output, Tensor) else output.loss


def _train(
    task: _Task, batches: list[dict[str, Tensor]], backend: str, options: dict[str, Any] | None
) -> tuple[int, float, float]:
    """Saved bytes, the median step time and the final loss."""
    model = copy.deepcopy(task.model)
    compiled = torch.compile(model, backend=backend, options=options)
    optimizer = torch.optim.AdamW(model.parameters(), task.learning_rate, fused=True)
    torch.manual_seed(0)
    times, losses = [], []
    with tqdm(batches, f"{backend} (the first step compiles)", unit="step") as shown:
        for batch in shown:
            start = time.perf_counter()
            loss = loss_in(compiled(**batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            times.append(time.perf_counter() - start)
            shown.set_postfix(loss=f"{losses[-1]:.3f}")
    saved = saved_bytes(model, lambda: compiled(**batches[0]))
    return saved, statistics.median(times[1:]), statistics.mean(losses[-5:])


def run_demo(model_name: str | None, steps: int | None, policy: Policy) -> None:
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    if model_name is None:
        task = _Task(ByteTransformer(), torch.tensor(list(_text().encode())), 5e-4)
    else:
        task = _pretrained(model_name)
    task.model.to("cuda" if gpu else "cpu")
    rows = (16 if model_name is None else 8) * (8 if gpu else 1)
    generator = torch.Generator().manual_seed(0)
    batches = [
        task.batch(rows, generator) for _ in range(steps or (40 if model_name is None else 10))
    ]

    print(
        f"{model_name or 'A small transformer'} on the {'GPU' if gpu else 'CPU'}: "
        f"{len(batches)} steps of {rows} x {_LENGTH} tokens\n",
        flush=True,
    )
    print(explain(task.model, policy=policy, **batches[0]), end="\n\n", flush=True)
    runs = {
        "inductor": _train(task, batches, "inductor", None),
        "rmm": _train(task, batches, "rmm", {"policy": policy}),
    }
    table = [
        (name, format_bytes(saved), f"{1000 * step:.0f} ms", f"{loss:.3f}")
        for name, (saved, step, loss) in runs.items()
    ]
    print("\n" + format_table(("backend", "saved bytes", "step time", "final loss"), table))
    (their_bytes, their_time, _), (our_bytes, our_time, _) = runs.values()
    print(
        f"\nrmm saves {our_bytes / their_bytes:.2f}x Inductor's bytes and runs at "
        f"{their_time / our_time:.2f}x its speed."
    )
