"""Inductor's options, compiler and cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from rmm_fx._torch.aot import Graphs
from rmm_fx._torch.lookup import need


def inductor_option_names() -> list[str]:
    return list(need("_inductor.config", "get_config_copy")())


def inductor_modes() -> list[str]:
    return list(need("_inductor", "list_mode_options")())


def inductor_config(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `torch.compile` makes of a mode and options for Inductor, with its type checks."""
    return dict(torch._TorchCompileInductorWrapper(mode, dict(options), None).config)


def compile_with_inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]
) -> Callable[..., Any]:
    return need("_inductor.compile_fx", "compile_fx")(graph, inputs, config_patches=config)


def compile_without_codegen(
    graph: fx.GraphModule, inputs: Sequence[Any], config: dict[str, Any]
) -> Callable[..., Any]:
    """Inductor's decompositions, joint passes and partitioning; the two graphs then run eagerly."""

    def run_eagerly(module: fx.GraphModule, *_: Any, **__: Any) -> Callable[..., Any]:
        return need("_functorch._aot_autograd.utils", "make_boxed_func")(module)

    def partition(joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Graphs:
        return need("_inductor.compile_fx", "partition_fn")(joint, joint_inputs, **options)

    # Run eagerly, Inductor's random operators ignore their seed: a recomputed mask would differ.
    with need("_inductor.config", "patch")({**config, "fallback_random": True}):
        table = need("_inductor.decomposition", "select_decomp_table")()
        fake_mode = need("_guards", "detect_fake_mode")(inputs)
        with need("_inductor.virtualized", "V").set_fake_mode(fake_mode):
            return need("_dynamo.backends.common", "aot_autograd")(
                fw_compiler=run_eagerly,
                decompositions=table,
                partition_fn=partition,
                keep_inference_input_mutations=True,
            )(graph, inputs)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        need("_inductor.cudagraph_trees", "reset_cudagraph_trees")()


def cache_directory() -> Path:
    return Path(need("_inductor.runtime.runtime_utils", "cache_dir")())
