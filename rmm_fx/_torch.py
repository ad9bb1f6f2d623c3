"""Every private torch name that this package uses, and every workaround for torch.

Names are looked up on first use: importing Dynamo takes seconds and sets an environment variable,
and `import rmm_fx` must do neither.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

Graphs = tuple[fx.GraphModule, fx.GraphModule]

# The submodule through which an exported module checks its inputs.
EXPORT_CHECKS = "_guards_fn"


def need(module: str, name: str) -> Any:
    """Return `torch.<module>.<name>`, or say clearly that this torch lacks it."""
    try:
        return operator.attrgetter(name)(importlib.import_module(f"torch.{module}"))
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"rmm-fx needs torch.{module}.{name}, which torch {torch.__version__} lacks. "
            "It is tested with torch 2.11 to 2.16: install one of those, or upgrade rmm-fx."
        ) from error


# Tensors and graphs


def flatten(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves of nested containers, and a function that puts other leaves in their places."""
    leaves, spec = need("utils._pytree", "tree_flatten")(tree)
    return leaves, spec.unflatten


def hint(size: int | torch.SymInt) -> int:
    """A size's value in the batch being compiled, without a guard on it."""
    if isinstance(size, int):
        return size
    return 1024 if size.node.hint is None else int(size.node.hint)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for every batch, without a guard on it."""
    return bool(need("fx.experimental.symbolic_shapes", "statically_known_true")(condition))


def clamp_size(size: int, least: int, most: int) -> int:
    """`min(most, max(least, size))` for sizes that may be symbolic, without a guard on them."""
    # Dynamo in torch 2.11 cannot trace `sym_max` of plain numbers.
    if all(isinstance(value, int) for value in (size, least, most)):
        return min(most, max(least, size))
    return torch.sym_min(most, torch.sym_max(least, size))


def depends_on_data(value: Any) -> bool:
    """Whether a size, or a tensor's shape, is known only once other tensors' values are."""
    sized = isinstance(value, torch.Tensor | torch.SymInt)
    return sized and bool(need("fx.experimental.symbolic_shapes", "free_unbacked_symbols")(value))


def operator_name(node: fx.Node) -> str:
    """`mm` for any overload of `aten.mm`, `ns::op` outside ATen and prims, else ""."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return "getitem" if node.target is operator.getitem else ""
    return node.target._schema.name.removeprefix("aten::").removeprefix("prims::")


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def input_indices(primals: Sequence[fx.Node]) -> list[int | None]:
    """Which input of the compiled function each primal of a joint graph is, or is a shard of."""
    # Inductor's "lite" mode traces the joint graph again, which loses the descriptions.
    return [
        _index_of(node.meta["desc"]) if "desc" in node.meta else at
        for at, node in enumerate(primals)
    ]


def gradient_indices(output: fx.Node, forward_outputs: int) -> list[int | None]:
    """Which input of the compiled function each backward output is the gradient of."""
    if "desc" not in output.meta:
        return list(range(len(flatten(output.args)[0]) - forward_outputs))
    return [_index_of(entry) for entry in flatten(output.meta["desc"])[0][forward_outputs:]]


def _index_of(description: Any) -> int | None:
    for link in ("base", "grad_of"):
        if hasattr(description, link):
            return _index_of(getattr(description, link))
    plain = need("_functorch._aot_autograd.descriptors", "PlainAOTInput")
    return int(description.idx) if isinstance(description, plain) else None


def eliminate_common_subexpressions(graph: fx.Graph) -> fx.Graph:
    return need("_functorch.compile_utils", "fx_graph_cse")(graph)


def sort_topologically(graph: fx.Graph) -> None:
    need("_inductor.pattern_matcher", "stable_topological_sort")(graph)


def trace(function: Callable[..., Any], arguments: Sequence[Any], fake: torch.Tensor) -> fx.Graph:
    """Trace tensor code on a joint graph's fake values, into the operators that Inductor takes."""
    functional = need("_subclasses.functional_tensor", "dispatch_functionalize")(
        function, need("_subclasses.functional_tensor", "FunctionalTensorMode")()
    )
    table = need("_inductor.decomposition", "select_decomp_table")()
    with (
        need("_guards", "detect_fake_mode")([fake]),
        need("_dispatch.python", "enable_python_dispatcher")(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        make_fx = need("fx.experimental.proxy_tensor", "make_fx")
        graph: fx.Graph = make_fx(lambda *values: functional(*values), table)(*arguments).graph
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return graph


def real_tensors(values: Sequence[Any]) -> list[Any]:
    """Swap fake parameters for the real ones that they stand for. DDP hands us their fakes, and
    functorch detached copies of those.
    """

    def identity(tensor: torch.Tensor) -> Any:
        if type(tensor) is not need("_subclasses", "FakeTensor") or tensor.layout != torch.strided:
            return id(tensor)
        return tensor.untyped_storage()._cdata, str((tensor.storage_offset(), tensor.shape))

    fake_mode_of = need("_subclasses.fake_tensor", "maybe_get_fake_mode")
    real: dict[Any, torch.Tensor] = {}
    for mode in {fake_mode_of(value) for value in values} - {None}:
        converter = mode.fake_tensor_converter.meta_converter
        for tensor, key in list(converter.describer.lookup_tensor.items()):
            fake = converter.tensor_memo.get(key)
            if (
                isinstance(tensor, torch.nn.Parameter)
                and fake is not None
                and not fake_mode_of(tensor)
            ):
                real[identity(fake)] = tensor
    return [real.get(identity(value), value) for value in values]


def forget_tracer(module: fx.GraphModule) -> None:
    """Unpickling builds a module's tracer with no arguments, and that of export needs some."""
    module.graph._tracer_cls = module._tracer_cls = None


# The stock partitioner


def min_cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
    partition = need("_functorch.partitioners", "min_cut_rematerialization_partition")
    return partition(joint, inputs, **options)


def obeying_tags() -> contextlib.AbstractContextManager[Any]:
    """Stop the stock partitioner from merging nodes, or from applying torch's budget again."""
    return need("_functorch.config", "patch")(cse=False, activation_memory_budget=1.0)


def accept_as_partitioner(cls: type) -> None:
    need("_inductor.custom_graph_pass", "CustomPartitionerFn").register(cls)


# Compilers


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


def torch_memory_budget() -> float:
    return float(need("_functorch.config", "activation_memory_budget"))


# Dynamo


def guard_input(placeholder: fx.Node, check: Callable[[Any], bool], label: str) -> None:
    """Let Dynamo reuse the graph being compiled only while `check` holds for one of its inputs."""

    def build(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(check, [label], guard.user_stack)

    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    need("_dynamo.guards", "install_guard")(source.make_guard(build))


def tracing_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Without this, Dynamo gives up on a checkpointed layer that touches any outer object."""
    return need("_dynamo.config", "patch")(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def on_torch_compile(
    backend: Callable[..., Any],
    prepare: Callable[[dict[str, Any]], dict[str, Any]],
    new_context: Callable[[], Callable[[], contextlib.AbstractContextManager[Any]]],
) -> None:
    """When `torch.compile` is given `backend`, pass its keyword arguments through `prepare`, and
    call `new_context` for the context that each call of the result is to run in.

    Dynamo asks a backend for a `backend_ctx_ctor`, but the wrappers that `torch.compile` puts
    around a backend do not forward it. This adds the attribute, for `backend` alone.
    """

    def backend_ctx_ctor(outer: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        inner = outer._torchdynamo_orig_backend
        if getattr(inner, "compiler_fn", None) is not backend:
            raise AttributeError("backend_ctx_ctor")
        inner.kwargs = prepare(inner.kwargs)
        return new_context()

    wrapper = need("_dynamo.repro.after_dynamo", "WrapBackendDebug")
    wrapper.backend_ctx_ctor = functools.cached_property(backend_ctx_ctor)
    wrapper.backend_ctx_ctor.__set_name__(wrapper, "backend_ctx_ctor")


@contextlib.contextmanager
def compiled_once(
    function: Callable[..., Any], backend: Any, dynamic: bool | None
) -> Iterator[Callable[..., Any]]:
    """Compile a function for a diagnostic, and leave nothing behind to count as a recompile."""
    assert isinstance(function, types.FunctionType)
    private = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    limits = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}
    try:
        with need("_dynamo.config", "patch")(limits), tracing_through_checkpoints():
            yield torch.compile(private, backend=backend, dynamic=dynamic)
    finally:
        entries_of = need("_dynamo.eval_frame", "_debug_get_cache_entry_list")
        for reference in need("_dynamo.convert_frame", "input_codes").seen:
            code = reference()
            if code and any(_backend_of(entry) is backend for entry in entries_of(code)):
                need("_dynamo.eval_frame", "reset_code")(code)


def _backend_of(cache_entry: Any) -> Any:
    return getattr(cache_entry.backend, "compiler_fn", None)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called, or `module` is what `torch.compile` returned."""
    state = vars(module)
    return state.get("_compiled_call_impl") is not None or "_orig_mod" in children(module)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or else `module` itself."""
    return children(module).get("_orig_mod", module)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, safe on a half-built module, and lists a repeated child again."""
    return getattr(module, "__dict__", {}).get("_modules", {})


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})


def has_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind) for kind in kinds)


# Autograd


def run_exactly_once(operator: Any) -> None:
    """Declare that a custom operator has an effect, so that no partitioner repeats it."""
    operator.register_effect(need("_library.effects", "EffectType").ORDERED)


def in_reentrant_recompute() -> bool:
    """Whether this forward pass is being replayed by a reentrant checkpoint."""
    node = torch._C._current_autograd_node()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return node is not None and (hooks is None or "checkpoint" not in hooks[0].__module__)


def after_backward(callback: Callable[[], Any]) -> None:
    """Run `callback` when the backward pass now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
