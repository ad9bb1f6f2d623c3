"""Measure the memory of a real training step, under any compiler or none."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def saved_tensors(model: nn.Module, forward: Callable[[], Any]) -> list[Tensor]:
    """What `forward()` saves for backward, once for each storage, bar the model's tensors."""
    own = {_address(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())}
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if _address(tensor) not in own:
            saved.setdefault(_address(tensor), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        forward()
    return list(saved.values())


def saved_bytes(model: nn.Module, forward: Callable[[], Any]) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors(model, forward))


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int:
    """The most memory that tensors take during `step()`, above what they took before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
