"""Tell the pass what a graph's inputs are, and keep the graph to inputs that are alike."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from rmm_fx import _torch
from rmm_fx.backend import parallelism
from rmm_fx.backend.state import locate
from rmm_fx.names import Names, Owner, within
from rmm_fx.names.search import nearby_modules
from rmm_fx.passes.choose import LARGE_VOCABULARY
from rmm_fx.passes.graph.inputs import Inputs, Weight
from rmm_fx.policy import Policy

# A graph with no parameters, such as a loss, is a small part of its model.
_MANY_GRAPHS = 100
_GUARD = "rmm-fx: the same layers rule applies"


def describe_inputs(values: Sequence[Any], policy: Policy) -> Inputs:
    """`values` are a graph's real inputs."""
    parameters = {at: value for at, value in enumerate(values) if isinstance(value, nn.Parameter)}
    trainable = {at: value for at, value in parameters.items() if value.requires_grad}
    matrices = [value for value in trainable.values() if value.dim() > 1]
    budgeted = policy.memory_budget is not None
    thorough = bool(policy.layers) or budgeted or parallelism.several_ranks()
    ruled = _ruled_frozen(parameters, policy)
    sought = list(parameters.values()) if budgeted else [*matrices, *ruled.values()]
    _, names = locate(sought, thorough)
    models = names.models_of(sought)
    parallel = parallelism.is_tensor_parallel(values, models)
    weights = {
        at: Weight(_owners(names, value, policy), parallel and not parallelism.split_dims(value))
        for at, value in trainable.items()
    }
    held = {id(tensor) for module in within(nearby_modules()) for tensor in _torch.state_of(module)}
    embeddings = [module for module in within(models) if isinstance(module, nn.Embedding)]
    return Inputs(
        weights,
        frozen=tuple(at for at in parameters if at not in trainable),
        buffers=tuple(at for at, value in enumerate(values) if id(value) in held),
        vocabularies=tuple(
            sorted({e.num_embeddings for e in embeddings if e.num_embeddings > LARGE_VOCABULARY})
        ),
        other_graphs=_other_graphs(parameters.values(), models) if budgeted else 0,
        sharded=parallelism.is_sharded([*models, *nearby_modules()]),
        bits=policy.bits,
        bits_by_weight={
            at: owner.settings.bits
            for at, value in parameters.items()
            if policy.rounds and policy.layers and value.dim() > 1
            for owner in _owners(names, value, policy)[-1:]
        },
    )


def _ruled_frozen(parameters: Mapping[int, Tensor], policy: Policy) -> dict[int, Tensor]:
    """The frozen matrices, if rules concern them: `bits` covers the activations of any layer."""
    concerned = policy.layers and policy.rounds
    return {
        at: p for at, p in parameters.items() if concerned and p.dim() > 1 and not p.requires_grad
    }


def _other_graphs(parameters: Iterable[Tensor], models: Iterable[nn.Module]) -> float:
    whole = max((sum(p.numel() for p in model.parameters()) for model in models), default=0)
    own = sum(parameter.numel() for parameter in parameters)
    return round(max(whole / own - 1, 0), 1) if own else _MANY_GRAPHS


def _owners(names: Names, weight: Tensor, policy: Policy) -> tuple[Owner, ...]:
    # With no rules, names are left out: blocks then share one entry in the compile cache.
    if not policy.layers:
        return (Owner("", policy.settings()),)
    return names.owners(weight, policy) if names.holders(weight) else ()


def guard_rules(
    graph: fx.GraphModule, values: Sequence[Any], inputs: Inputs, policy: Policy
) -> None:
    """Dynamo reuses one graph for every block of a model. This tells it when the rules differ."""
    resolver, placeholders = _Resolver(policy), graph.graph.find_nodes(op="placeholder")
    for index, weight in inputs.trainable.items():
        if policy.layers and values[index].dim() > 1:
            check = resolver.same_as(weight.owners)
            _torch.guard_input(placeholders[index], check, _GUARD)
    for index in inputs.bits_by_weight.keys() - inputs.trainable.keys():
        _torch.guard_input(placeholders[index], resolver.like(values[index]), _GUARD)


class _Resolver:
    """A guard runs at every call, so this resolves each weight of a model only once."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._known: dict[int, tuple[weakref.ref[Tensor], list[Any]]] = {}

    def same_as(self, owners: tuple[Owner, ...]) -> Callable[[Tensor], bool]:
        expected = _unnamed(owners)
        return lambda weight: self._resolve(weight) == expected

    def like(self, example: Tensor) -> Callable[[Tensor], bool]:
        expected = self._resolve(example)
        return lambda weight: self._resolve(weight) == expected

    def _resolve(self, weight: Tensor) -> list[Any]:
        entry = self._known.get(id(weight))
        if entry is None or entry[0]() is not weight:
            self._learn(weight)
        return self._known[id(weight)][1]

    def _learn(self, weight: Tensor) -> None:
        _, names = locate([weight], thorough=True)
        family = [p for model in names.models_of([weight]) for p in model.parameters()]
        unknown = [p for p in family if p.dim() > 1 and id(p) not in self._known]
        for parameter in (weight, *unknown):
            owners = _unnamed(_owners(names, parameter, self._policy))
            self._known[id(parameter)] = weakref.ref(parameter), owners


def _unnamed(owners: tuple[Owner, ...]) -> list[Any]:
    return [(owner.settings, owner.by_rule) for owner in owners]
