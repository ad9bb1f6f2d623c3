"""Dynamo's guards, settings and cache."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from rmm_fx._torch.lookup import need


def guard_input(placeholder: fx.Node, check: Callable[[Any], bool], label: str) -> None:
    """Let Dynamo reuse the graph being compiled only while `check` holds for one of its inputs."""

    def build(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(check, [label], guard.user_stack)

    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    need("_dynamo.guards", "install_guard")(source.make_guard(build))


def tracing_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Without this, Dynamo gives up on a checkpointed layer that touches any outer object."""
    return need("_dynamo.config", "patch")(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


Context = Callable[[], contextlib.AbstractContextManager[Any]]


def on_torch_compile(
    backend: Callable[..., Any], set_up: Callable[[dict[str, Any]], tuple[dict[str, Any], Context]]
) -> None:
    """When `torch.compile` is given `backend`, call `set_up` with its keyword arguments. That
    returns those to use instead, and the context that each call of the result is to run in.

    Dynamo asks a backend for a `backend_ctx_ctor`, but the wrappers that `torch.compile` puts
    around a backend do not forward it. This adds the attribute, for `backend` alone.
    """

    def backend_ctx_ctor(outer: Any) -> Context:
        inner = outer._torchdynamo_orig_backend
        if inner is backend:
            return set_up({})[1]
        if getattr(inner, "compiler_fn", None) is not backend:
            raise AttributeError("backend_ctx_ctor")
        try:
            inner.kwargs, context = set_up(inner.kwargs)
        except AttributeError as error:
            # Dynamo would take this for a backend that has no context.
            raise RuntimeError(f"rmm-fx cannot set itself up: {error}") from error
        return context

    wrapper = need("_dynamo.repro.after_dynamo", "WrapBackendDebug")
    wrapper.backend_ctx_ctor = functools.cached_property(backend_ctx_ctor)
    wrapper.backend_ctx_ctor.__set_name__(wrapper, "backend_ctx_ctor")


def traced_objects() -> list[Any]:
    """The user's objects that the frame now being compiled has touched; none at other times."""
    tracer = getattr(need("_dynamo.symbolic_convert", "tls"), "current_tx", None)
    return [] if tracer is None else list(tracer.output.side_effects.keepalive)


def compiles_by_frame() -> Counter[int]:
    return need("_dynamo.convert_frame", "FRAME_COMPILE_COUNTER")


def recompile_limits() -> tuple[int, int]:
    """For one function with the same objects, and for one function in all."""
    config = need("_dynamo", "config")
    return config.recompile_limit, config.accumulated_recompile_limit


@contextlib.contextmanager
def compiling_up_to(limit: int, total_limit: int, at_all: bool) -> Iterator[None]:
    """Unless `at_all`, graphs that exist still run, and everything else runs eagerly."""
    with contextlib.ExitStack() as stack:
        if (limit, total_limit) != recompile_limits():
            limits = {"recompile_limit": limit, "accumulated_recompile_limit": total_limit}
            stack.enter_context(need("_dynamo.config", "patch")(limits))
        if not at_all and compiles_by_default():
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        yield


def compiles_by_default() -> bool:
    """Whether the user has left `torch.compiler.set_stance` alone."""
    return bool(need("_dynamo.eval_frame", "_stance").stance == "default")


def hit_a_recompile_limit() -> bool:
    reasons = need("_dynamo.utils", "counters")["unimplemented"]
    return any("recompile limit" in reason or "recompile_limit" in reason for reason in reasons)


@contextlib.contextmanager
def compiled_once(
    function: Callable[..., Any], backend: Any, dynamic: bool | None
) -> Iterator[Callable[..., Any]]:
    """Compile a function for a diagnostic, and leave nothing behind to count as a recompile."""
    assert isinstance(function, types.FunctionType)
    private = types.FunctionType(
        function.__code__.replace(), function.__globals__, closure=function.__closure__
    )
    try:
        with compiling_up_to(1024, 1024, at_all=True), tracing_through_checkpoints():
            yield torch.compile(private, backend=backend, dynamic=dynamic)
    finally:
        entries_of = need("_dynamo.eval_frame", "_debug_get_cache_entry_list")
        for reference in need("_dynamo.convert_frame", "input_codes").seen:
            code = reference()
            if code and any(_backend_of(entry) is backend for entry in entries_of(code)):
                need("_dynamo.eval_frame", "reset_code")(code)


def _backend_of(cache_entry: Any) -> Any:
    return getattr(cache_entry.backend, "compiler_fn", None)


def example_value(argument: Any) -> Any:
    """What an argument of a node in Dynamo's graph was as it was traced, with fake tensors."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("example_value"))


def is_in_a_compile() -> bool:
    """DDP calls each part of a graph on fake tensors, to compile the next."""
    return need("_guards", "TracingContext").try_get() is not None


def add_example_values(new: Iterable[fx.Node]) -> None:
    """Give new nodes of Dynamo's graph their fake values. torch caches no graph without them."""
    for node in new:
        args, kwargs = example_value((node.args, node.kwargs))
        function = node.target if callable(node.target) else getattr(torch.Tensor, node.target)
        leaves = need("utils._pytree", "tree_leaves")((args, kwargs))
        modes = [leaf.fake_mode for leaf in leaves if hasattr(leaf, "fake_mode")]
        with (
            modes[0] if modes else contextlib.nullcontext(),
            need("_dispatch.python", "enable_python_dispatcher")(),
        ):
            node.meta["example_value"] = function(*args, **kwargs)
