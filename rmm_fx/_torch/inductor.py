"""Inductor's options, compiler and cache."""

from __future__ import annotations

import contextlib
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
    config = {**config, "fallback_random": True}
    if any(getattr(value, "is_meta", False) for value in inputs):
        # This pass replaces every operator on the meta device by an empty tensor.
        config["joint_graph_constant_folding"] = False
    with need("_inductor.config", "patch")(config):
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


def captures_cuda_graphs() -> bool:
    """Whether the graph being compiled is for CUDA graphs."""
    return bool(need("_inductor.config", "triton.cudagraphs"))


def write_cache_entry(path: Path, text: str) -> None:
    """At once, since ranks that share a cache write the same file, and with the umask's mode."""
    need("_inductor.codecache", "write_atomic")(str(path), text, make_dirs=True, encode_utf_8=True)


def cache_hits() -> int:
    """How many graphs AOTAutograd has taken from its cache, without calling a partitioner."""
    return int(need("_dynamo.utils", "counters")["aot_autograd"]["autograd_cache_hit"])


def partitioning_again() -> contextlib.AbstractContextManager[Any]:
    """Bypass AOTAutograd's cache, and do not wait for other ranks, which may have hit theirs."""
    return need("_functorch.config", "patch")(
        enable_autograd_cache=False,
        enable_remote_autograd_cache=False,
        _sync_decision_cross_ranks=False,
    )


def written_once(matrix: torch.Tensor) -> torch.Tensor:
    """While the pass traces, have Inductor keep a matrix in one buffer for all of its readers.

    It would otherwise write a copy for each custom operator, and the terms of it for the others.
    """
    if torch.compiler.is_dynamo_compiling():
        return matrix
    if need("fx.experimental.proxy_tensor", "get_proxy_mode")() is None:
        return matrix
    return need("_inductor.inductor_prims", "force_stride_order")(matrix, [matrix.shape[1], 1])


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is being captured, in which nothing can wait for the device."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
