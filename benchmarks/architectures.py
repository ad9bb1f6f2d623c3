"""Run the backend on small configurations of many Hugging Face architectures.

For each, report the share of the weight-gradient FLOPs that is sketched, the bytes saved against
Inductor's, and whether the mean of many gradients is the exact one.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import rmm_fx
from benchmarks import results
from benchmarks.bias import Evidence, gather_evidence
from rmm_fx.operators.lazy import LazyTensor
from rmm_fx.tables import format_table

_LEAST_DRAWS = 24
# An untrained model's gradient is mostly noise. This ratio has a twelfth of the default's variance
# or less, so tens of draws show a wrong scale that would otherwise take thousands.
_JUDGED_RATIO = 1.25
_VOCABULARY, _LARGE_VOCABULARY = 300, 16384
_COMMON = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
_ENCODER = {**_COMMON, **_SIZES}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
_GPT = {
    **_COMMON,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "use_cache": False,
}
_BART = {
    **_COMMON,
    "d_model": 64,
    "decoder_start_token_id": 1,
    "use_cache": False,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 128))
    },
}
_T5 = {
    **_COMMON,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 128,
    "num_heads": 4,
    "num_layers": 1,
    "decoder_start_token_id": 0,
    "use_cache": False,
}
_IMAGE = {"image_size": 32, "patch_size": 4}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2, "dtype": torch.bfloat16}

# The model type, then the head to put on it and its configuration.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("MaskedLM", _ENCODER),
    "roberta": ("SequenceClassification", _ENCODER),
    "distilbert": (
        "MaskedLM",
        {**_COMMON, "dim": 64, "hidden_dim": 128, "n_heads": 4, "n_layers": 2},
    ),
    "albert": ("MaskedLM", {**_ENCODER, "embedding_size": 32}),
    "deberta-v2": ("SequenceClassification", {**_ENCODER, "pooler_hidden_size": 64}),
    "modernbert": ("MaskedLM", {**_ENCODER, "cls_token_id": 1, "sep_token_id": 2}),
    "gpt2": ("CausalLM", _GPT),
    "gpt_neox": ("CausalLM", {**_GPT, "intermediate_size": 128}),
    "opt": ("CausalLM", {**_GPT, "ffn_dim": 128, "word_embed_proj_dim": 64}),
    "falcon": ("CausalLM", _GPT),
    "llama": ("CausalLM", _DECODER),
    "qwen3": ("CausalLM", _DECODER),
    "gemma2": ("CausalLM", _DECODER),
    "phi3": ("CausalLM", _DECODER),
    "t5": ("Seq2SeqLM", _T5),
    "bart": ("Seq2SeqLM", _BART),
    "vit": ("ImageClassification", {**_SIZES, **_IMAGE}),
    "swin": (
        "ImageClassification",
        {**_IMAGE, "embed_dim": 32, "depths": [1, 1], "num_heads": [2, 4], "window_size": 4},
    ),
    "convnext": (
        "ImageClassification",
        {**_IMAGE, "num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
    ),
    "whisper": ("SpeechSeq2Seq", {**_BART, "num_mel_bins": 8, "max_source_positions": 32}),
    "wav2vec2": (
        "AudioClassification",
        {
            **_SIZES,
            "conv_dim": [16, 16],
            "conv_stride": [4, 2],
            "conv_kernel": [8, 2],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
            "layerdrop": 0.0,
            "apply_spec_augment": False,
        },
    ),
    "mixtral": ("CausalLM", {**_EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": (
        "CausalLM",
        {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 64, "dtype": torch.float32},
    ),
    "llama4_text": ("CausalLM", {**_DECODER, "num_local_experts": 4, "intermediate_size_mlp": 128}),
}


def build(name: str, device: str = "cpu", **overrides: Any) -> tuple[Any, dict[str, Any]]:
    """A small model in training mode, and a batch of about 256 rows."""
    torch.manual_seed(0)
    head, settings = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **{**settings, **overrides})
    ids = torch.randint(3, _VOCABULARY, (8, 32))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    if "Classification" in head:
        config.problem_type = "single_label_classification"
        batch["labels"] = ids[:, 0] % 2
    if head.startswith(("Image", "Speech", "Audio")):
        key, shape = {
            "I": ("pixel_values", (3, 32, 32)),
            "S": ("input_features", (8, 64)),
            "A": ("input_values", (264,)),
        }[head[0]]
        # An offset for each sample is a signal that survives pooling.
        offsets = torch.randn(8, *[1] * len(shape))
        batch = {key: torch.randn(8, *shape) + offsets, "labels": batch["labels"]}
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return model.to(device).train(), {key: value.to(device) for key, value in batch.items()}


def judge(model: Any, run: Callable[..., Any], batch: dict[str, Any]) -> dict[str, Evidence]:
    """Draw gradients from `run` until each parameter's is shown to be biased, or not to be."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def gradients(run: Callable[..., Any]) -> dict[str, Tensor]:
        loss = run(**batch).loss
        found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        return dict(zip(trained, found, strict=True))

    # With dropout off there is one exact gradient to compare with.
    model.eval()
    exact, sizes = gradients(model), {}
    for name in trained:
        # Softmax ignores the keys' bias, so its gradient is what rounding leaves of zero.
        weight = exact.get(name.removesuffix("bias") + "weight")
        if weight is not None and exact[name].norm() < 1e-5 * weight.norm():
            exact[name], sizes[name] = torch.zeros_like(exact[name]), float(weight.norm())
    pairs = ((gradients(run), exact) for _ in itertools.count())
    return gather_evidence(pairs, _LEAST_DRAWS, sizes)


def check_head(name: str, compiler: str = "aot_eager") -> results.Record:
    """With a vocabulary worth chunking: the head's fate, and its results' errors against eager."""
    model, batch = build(name, vocab_size=_LARGE_VOCABULARY)
    weights = [weight for weight in model.eval().parameters() if weight.requires_grad]

    def results_of(run: Callable[..., Any]) -> tuple[Tensor, Tensor, Tensor]:
        output = run(**batch)
        gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
        return output.loss, torch.cat([g.flatten() for g in gradients]), output.logits

    wanted = results_of(model)
    options: dict[str, Any] = {"compiler": compiler, "max_noise": 0}
    found = results_of(torch.compile(model, backend="rmm", options=options))
    unread = isinstance(found[2], LazyTensor) and found[2].is_unread
    (head,) = rmm_fx.explain(model, **batch).heads
    errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(found, wanted, strict=True)]
    return {
        "head": head.reason.name if head.reason else "chunked" if unread else "read",
        # In units of the type's rounding.
        "head_error": float(torch.stack(errors).detach().max()) / torch.finfo(model.dtype).eps,
    }


def has_head(name: str) -> bool:
    return "Classification" not in ARCHITECTURES[name][0]


def sweep(name: str, compiler: str = "aot_eager") -> results.Record:
    model, batch = build(name)
    report = rmm_fx.explain(model, policy=rmm_fx.Policy(ratio=4), **batch)
    options: dict[str, Any] = {"compiler": compiler, "ratio": _JUDGED_RATIO}
    evidence = judge(model, torch.compile(model, backend="rmm", options=options), batch)
    return {
        "model": name,
        "layers": len(report.layers),
        "sketched": sum(layer.sketched for layer in report.layers),
        "flops_share": report.sketched_flops_share,
        "saved_share": report.saved_share,
        "bias_score": max(found.score for found in evidence.values()),
        "draws": max(found.draws for found in evidence.values()),
        "noisy_gradients": sum(found.varies for found in evidence.values()),
        "faults": [f"{name} is {found.fault}" for name, found in evidence.items() if found.fault],
        "reasons": sorted(
            {layer.reason.name for layer in report.layers if layer.reason and not layer.sketched}
        ),
    }


HEADER = (
    "model",
    "layers sketched",
    "FLOPs sketched",
    "saved share",
    "bias score",
    "why some are exact",
)


def rows(records: list[results.Record]) -> list[list[str]]:
    return [
        [
            r["model"],
            f"{r['sketched']} of {r['layers']}",
            f"{r['flops_share']:.0%}",
            f"{r['saved_share']:.2f}",
            f"{r['bias_score']:.1f}",
            ", ".join(r["reasons"]),
        ]
        for r in records
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--compiler", default="aot_eager")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    records = []
    for name in arguments.models:
        torch.compiler.reset()
        records.append(sweep(name, arguments.compiler))
        print(*rows(records[-1:])[0], sep="  ", flush=True)
        if arguments.output:
            results.append(arguments.output, records[-1])
    print(format_table(HEADER, rows(records)))


if __name__ == "__main__":
    main()
