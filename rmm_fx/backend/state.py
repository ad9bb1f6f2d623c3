"""All that the backend remembers of one model. It never keeps the model alive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rmm_fx import _torch
from rmm_fx.names import Names, within
from rmm_fx.names.search import every_module, nearby_modules
from rmm_fx.passes.describe import GraphReport
from rmm_fx.policy import Policy

# A parameter's module, by its id, and the attribute that holds the parameter.
Place = tuple[int, str]


@dataclass
class History:
    """What has happened to a model under one policy."""

    # The graphs that have run since the user was last told anything.
    unjudged: list[GraphReport] = field(default_factory=list)
    # The trainable parameters that graphs have read, and those found to be linear layers'.
    reached: set[Place] = field(default_factory=set)
    found: set[Place] = field(default_factory=set)
    active: bool = False
    rounded: bool = False
    told: set[str] = field(default_factory=set)


@dataclass(eq=False)
class ModelState:
    # Whether the heap has been walked for the modules around the ones that are compiled.
    searched: bool = False
    histories: dict[Policy, History] = field(default_factory=lambda: defaultdict(History))


# By outermost module. A model has several if wrappers hold it, or parts of it.
_states = WeakIdKeyDictionary()


def models_of(states: Sequence[ModelState]) -> list[nn.Module]:
    return [model for model, state in _states.items() if state in states]


def locate(weights: Sequence[Tensor], thorough: bool) -> tuple[ModelState | None, Names]:
    """The state of the model that holds the weights, if a module does, and its layers' names.

    `thorough` asks for the whole model, even if only a part of it is compiled or running.
    """
    names = Names(within([*_states.keys(), *nearby_modules()]))
    state = _known_state(names, weights)
    searching = thorough and not (state and state.searched and all(map(names.holders, weights)))
    if searching and weights:
        names = Names(every_module())
        state = _known_state(names, weights)
    models = names.outermost(within(names.models_of(weights)))
    if not models:
        return None, names
    state = state or ModelState()
    state.searched |= searching
    for model in models:
        # The wrapper that `torch.compile` returns may be gone by the time backward runs.
        _states[model] = _states[_torch.uncompiled(model)] = state
    return state, names


def _known_state(names: Names, weights: Sequence[Tensor]) -> ModelState | None:
    modules = names.around(module for weight in weights for module, _ in names.holders(weight))
    return next((_states[module] for module in modules if module in _states), None)
