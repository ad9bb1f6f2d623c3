"""Look a private name up."""

from __future__ import annotations

import importlib
import operator
from typing import Any

import torch


def need(module: str, name: str) -> Any:
    """Return `torch.<module>.<name>`, or say clearly that this torch lacks it."""
    try:
        return operator.attrgetter(name)(importlib.import_module(f"torch.{module}"))
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"rmm-fx needs torch.{module}.{name}, which torch {torch.__version__} lacks. "
            "It is tested with torch 2.11 to 2.16: install one of those, or upgrade rmm-fx."
        ) from error
