"""Find live modules: those that are close at hand, or every one in the process."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from rmm_fx import _torch


def nearby_modules() -> list[nn.Module]:
    """The modules that are being called, and those that Dynamo has traced into."""
    return _modules_among([*_torch.modules_being_called(), *_torch.traced_objects()])


def every_module() -> list[nn.Module]:
    """This takes a walk over the heap. Nothing else finds the model around a compiled block."""
    objects = gc.get_objects()
    return _modules_among(_with_frozen(objects) if gc.get_freeze_count() else objects)


def _with_frozen(objects: list[Any]) -> Iterable[Any]:
    """`gc.freeze()` hides objects from `get_objects`, but not from whatever refers to them."""
    frontier = [*objects, sys.modules, *_frame_variables()]
    found: dict[int, Any] = {}
    while frontier:
        new = {id(item): item for item in frontier if gc.is_tracked(item) and id(item) not in found}
        found |= new
        frontier = gc.get_referents(*new.values())
    return found.values()


def _frame_variables() -> Iterable[Any]:
    frame: Any = sys._getframe(2)
    while frame is not None:
        yield from (frame.f_globals, *frame.f_locals.values())
        frame = frame.f_back


def _modules_among(objects: Iterable[Any]) -> list[nn.Module]:
    # Not isinstance: that reads `__class__`, which lazy proxies answer by loading things.
    return [item for item in objects if issubclass(type(item), nn.Module)]
