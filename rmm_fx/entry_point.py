"""What torch loads the first time that `backend="rmm"` is asked for. `import rmm_fx` does not."""

from __future__ import annotations

from typing import Any

from rmm_fx import _torch
from rmm_fx.backend import recompiles
from rmm_fx.backend.calls import Calls
from rmm_fx.backend.compile import compile_graph as backend
from rmm_fx.backend.options import parse_options


def _on_torch_compile(keywords: dict[str, Any]) -> tuple[dict[str, Any], Calls]:
    """Read a policy file once, and make equal settings equal arguments.

    Dynamo shares code between equal arguments. A bare path would go on meaning the policy that the
    file first held, and two dicts of rules would be equal whatever their order.
    """
    try:
        parsed = parse_options(keywords.get("mode"), keywords.get("options"))
    except (ValueError, OSError):
        # The backend raises this again, where torch expects a backend's errors.
        return keywords, Calls(None)
    return parsed.as_keywords(), Calls(parsed.policy)


def _reset() -> None:
    _torch.reset_cuda_graphs()
    recompiles.forget()


backend.reset = _reset  # type: ignore[attr-defined]
_torch.on_torch_compile(backend, _on_torch_compile)
