"""What torch loads the first time that `backend="rmm"` is asked for. `import rmm_fx` does not."""

from __future__ import annotations

from typing import Any

from rmm_fx import _torch
from rmm_fx.backend import compile_graph as backend
from rmm_fx.options import parse_options
from rmm_fx.watch import WatchedCalls


def _settle_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Read a policy file once, and make equal settings equal arguments.

    Dynamo shares code between equal arguments. A bare path would go on meaning the policy that the
    file first held, and two dicts of rules would be equal whatever their order.
    """
    try:
        parsed = parse_options(keywords.get("mode"), keywords.get("options"))
    except (ValueError, OSError):
        return keywords  # The backend raises this again, where torch expects a backend's errors.
    return parsed.as_keywords()


backend.reset = _torch.reset_cuda_graphs  # type: ignore[attr-defined]
_torch.on_torch_compile(backend, _settle_options, WatchedCalls)
