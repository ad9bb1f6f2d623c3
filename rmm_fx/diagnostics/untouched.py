"""Run a model without leaving a trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rmm_fx import _torch


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Enable gradients; afterwards restore buffers, gradients and random number generators."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be an nn.Module, not {type(model).__name__}")
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    devices = {
        parameter.device
        for parameter, _ in gradients
        if parameter.is_cuda and _torch.has_values(parameter)
    }
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        with torch.random.fork_rng(list(devices)), torch.enable_grad():
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, name, buffer, value in buffers:
            if _torch.has_values(buffer) and not torch.equal(buffer, value):
                buffer.detach().copy_(value)
            setattr(module, name, buffer)
