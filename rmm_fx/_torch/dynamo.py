"""Dynamo's guards, settings and cache."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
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
