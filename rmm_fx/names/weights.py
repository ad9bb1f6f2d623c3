"""List a model's modules, and the parameters that look like linear layers' weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from rmm_fx import _torch

_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RNNBase)


def matrix_parameters(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The parameters that could be a linear layer's weight, with their module and attribute."""
    for module in modules:
        if not isinstance(module, _NOT_LINEAR) and not hasattr(module, "kernel_size"):
            for attribute, weight in _torch.own_parameters(module).items():
                if weight is not None and weight.dim() in (2, 3):
                    yield module, attribute, weight


def linear_weights(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Those of `matrix_parameters` that are named as linear layers and experts name theirs."""
    for module, attribute, weight in matrix_parameters(modules):
        if attribute.endswith(("weight", "proj")):
            yield module, attribute, weight


def within(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules and all that they hold, each once."""
    found: dict[int, nn.Module] = {}
    waiting = list(modules)[::-1]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(list(_torch.children(module).values()))
    return list(found.values())
