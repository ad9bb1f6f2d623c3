"""The models and batches that the speed benchmark times. All weights are random."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss


@dataclass(frozen=True)
class Workload:
    model: Any
    batch: dict[str, Tensor]
    autocast: bool = False
    # For a model with no loss of its own: the gradient of its last hidden state.
    output_grad: Tensor | None = None
    # The share of the rows that have a label. The simulated device cannot count them.
    live_share: float = 1

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def precision(self) -> torch.autocast:
        device = next(self.model.parameters()).device.type
        return torch.autocast(device, torch.bfloat16, enabled=self.autocast)

    def forward(self, model: Callable[..., Any]) -> Tensor:
        with self.precision():
            output = model(**self.batch)
        return output.loss if self.output_grad is None else output.last_hidden_state

    def step(self, model: Callable[..., Any]) -> None:
        self.forward(model).backward(self.output_grad)
        self.model.zero_grad()


def _llama_config(gpu: bool) -> Any:
    width, mlp, heads, layers = (2048, 8192, 32, 8) if gpu else (768, 3072, 12, 4)
    return transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        use_cache=False,
    )


def _native(model: nn.Module, gpu: bool) -> Any:
    return model.to(torch.bfloat16 if gpu else torch.float32)


def llama(gpu: bool, sequences: int = 8) -> Workload:
    config = _llama_config(gpu)
    ids = torch.randint(config.vocab_size, (sequences, 2048 if gpu else 512))
    model = _native(transformers.LlamaModel(config), gpu)
    gradient = torch.randn(*ids.shape, config.hidden_size, dtype=next(model.parameters()).dtype)
    return Workload(model, {"input_ids": ids}, output_grad=gradient / ids.numel())


def lora(gpu: bool) -> Workload:
    import peft

    base = llama(gpu)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return Workload(peft.get_peft_model(base.model, config), base.batch, gpu, base.output_grad)


def causal_lm(gpu: bool) -> Workload:
    """The shape of Llama 3.2 1B, and on the CPU of SmolLM2-135M, with fewer layers."""
    config = _llama_config(gpu)
    config.tie_word_embeddings = True
    config.vocab_size = 128256 if gpu else 49152
    if not gpu:
        config.update({"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9})
    ids = torch.randint(config.vocab_size, (4, 2048 if gpu else 256))
    model = _native(transformers.LlamaForCausalLM(config), gpu)
    return Workload(model, {"input_ids": ids, "labels": ids})


def llama_1b(gpu: bool) -> Workload:
    """The whole shape of Llama 3.2 1B. It is for a GPU."""
    config = _llama_config(gpu=True)
    config.update({"vocab_size": 128256, "num_hidden_layers": 16, "tie_word_embeddings": True})
    return _with_loss(transformers.LlamaForCausalLM(config), gpu)


def gemma_270m(gpu: bool) -> Workload:
    """The whole shape of Gemma 3 270M, two thirds of which is its vocabulary. It is for a GPU."""
    config = transformers.Gemma3TextConfig(
        vocab_size=262144,
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
        use_cache=False,
    )
    return _with_loss(transformers.Gemma3ForCausalLM(config), gpu)


def _with_loss(model: Any, gpu: bool) -> Workload:
    ids = torch.randint(model.config.vocab_size, (8, 2048) if gpu else (1, 256))
    return Workload(_native(model, gpu), {"input_ids": ids, "labels": ids})


class _Head(nn.Module):
    """A causal language model with no layers."""

    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.lm_head = nn.Linear(width, words, bias=False)

    def model(self, inputs_embeds: Tensor) -> Any:
        return transformers.modeling_outputs.BaseModelOutput(inputs_embeds)

    def forward(self, inputs_embeds: Tensor, labels: Tensor) -> Any:
        # Inductor's `auto_chunker` gives up on logits of three dimensions.
        logits = self.lm_head(inputs_embeds.flatten(0, 1))
        loss = ForCausalLMLoss(logits, labels, self.lm_head.out_features)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def head(gpu: bool, live_share: float = 1) -> Workload:
    """The head of Llama 3.2 1B, and on the CPU of SmolLM2-135M, with its loss."""
    width, words, length = (2048, 128256, 2048) if gpu else (576, 49152, 256)
    model = _native(_Head(width, words), gpu)
    hidden = torch.randn(8, length, width, dtype=model.lm_head.weight.dtype, requires_grad=True)
    labels = torch.randint(words, (8, length))
    labels[:, round(live_share * length) :] = -100
    return Workload(model, {"inputs_embeds": hidden, "labels": labels}, live_share=live_share)


def roberta(
    gpu: bool,
    autocast: bool = True,
    sequences: tuple[int, int] = (128, 32),
    layers: tuple[int, int] = (12, 4),
) -> Workload:
    """roberta-base on padded sequences of 128 tokens. Pairs of sizes are for (GPU, CPU)."""
    count = sequences[not gpu]
    config = transformers.RobertaConfig(
        vocab_size=50265 if gpu else 8000,
        max_position_embeddings=514,
        type_vocab_size=1,
        num_hidden_layers=layers[not gpu],
        problem_type="single_label_classification",
    )
    mask = torch.arange(128) < torch.randint(32, 129, (count, 1))
    ids = torch.where(mask, torch.randint(3, config.vocab_size, mask.shape), config.pad_token_id)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(2, (count,))}
    return Workload(transformers.RobertaForSequenceClassification(config), batch, autocast)


def vit(gpu: bool) -> Workload:
    # Left unset, the problem type is filled in by the first step, and the second compiles again.
    config = transformers.ViTConfig(
        num_hidden_layers=12 if gpu else 4,
        num_labels=1000,
        problem_type="single_label_classification",
    )
    count = 128 if gpu else 8
    batch = {
        "pixel_values": torch.randn(count, 3, 224, 224),
        "labels": torch.randint(1000, (count,)),
    }
    return Workload(transformers.ViTForImageClassification(config), batch, autocast=gpu)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input, self.hidden = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, steps: Tensor) -> Any:
        state = torch.zeros_like(steps[0])
        for step in steps:
            state = torch.tanh(self.input(step) + self.hidden(state))
        return transformers.modeling_outputs.CausalLMOutput(loss=state.square().mean())


def rnn(_: bool) -> Workload:
    """A cell of width 32, looped 200 times: many layers, each far too small to gain."""
    return Workload(_Recurrent(), {"steps": torch.randn(200, 128, 32)})


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "llama": llama,
    "roberta": roberta,
    "roberta-fp32": functools.partial(roberta, autocast=False),
    "roberta-fp32-2k": functools.partial(roberta, autocast=False, sequences=(16, 16)),
    "causal-lm": causal_lm,
    "llama-1b": llama_1b,
    "gemma-270m": gemma_270m,
    "head": head,
    "head-half-ignored": functools.partial(head, live_share=0.5),
    "lora": lora,
    "vit": vit,
    "rnn": rnn,
    "roberta-small": functools.partial(roberta, sequences=(8, 2)),
    "roberta-10x": functools.partial(roberta, sequences=(1280, 320), layers=(3, 1)),
}


def build(name: str, device: torch.device) -> Workload:
    """At the size for that device. On `meta` it has a GPU's size, and takes no memory."""
    torch.manual_seed(0)
    with device:
        workload = WORKLOADS[name](device.type != "cpu")
    workload.model.train()
    return workload
