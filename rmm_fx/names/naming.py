"""The names of a known set of modules, and the rules that they match."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from rmm_fx import _torch
from rmm_fx.names.weights import matrix_parameters
from rmm_fx.policy import Policy, matches
from rmm_fx.settings import Settings

# For each package, the attributes under which its wrappers hold the user's model.
_WRAPPED_AS = {
    "torch": {
        "_orig_mod",
        "module",
        "_checkpoint_wrapped_module",
        "_fsdp_wrapped_module",
        "orig_module",
    },
    "peft": {"base_model", "model"},
    "lightning": {"_forward_module", "_original_module"},
    "lightning_fabric": {"_forward_module", "_original_module"},
}

# A module, and the attribute under which it holds a parameter.
Holder = tuple[nn.Module, str]


@dataclass(frozen=True)
class Owner:
    """A layer that holds a weight, with the settings that the policy gives it."""

    name: str
    settings: Settings
    by_rule: bool = False


class Names:
    """The names of the parameters of some modules.

    A layer has its name in `named_modules()` of the whole model, with or without the parts that
    wrappers add; the first name is the full one. It also has a short name in each part of the model
    that was compiled or wrapped.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._parents: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._holders: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        self._names: dict[tuple[int, bool], list[str]] = {}
        self._names_a_layer: dict[tuple[str, int], bool] = {}
        for module in modules:
            for attribute, child in _torch.children(module).items():
                self._parents[id(child)].append((module, attribute))
            for attribute, parameter in _torch.own_parameters(module).items():
                self._holders[id(parameter)].append((module, attribute))

    def holders(self, parameter: Tensor) -> list[Holder]:
        """The modules that hold the parameter now (FSDP swaps them), with the attribute."""
        return self._holders.get(id(parameter), [])

    def of_call(self, weight: Tensor, call_path: str) -> str:
        """The full name of the layer that used `weight` in the module at `call_path`."""
        holders = [self.of_layer(*holder)[0] for holder in self.holders(weight)]
        return holders[nearest_caller(holders, call_path)] if holders else call_path

    def of_layer(self, module: nn.Module, attribute: str, short: bool = True) -> list[str]:
        return [layer_name(_join(name, attribute)) for name in self._of_module(module, short)]

    def rule_for(self, policy: Policy, module: nn.Module, attribute: str) -> str | None:
        """The first rule that matches. Short names count for one that matches no full name."""
        full, every = (self.of_layer(module, attribute, short) for short in (False, True))
        for pattern in policy.matching(every):
            if matches(pattern, full) or not self._is_full(pattern, module):
                return pattern
        return None

    def _is_full(self, pattern: str, near: nn.Module) -> bool:
        models = self.outermost([near]) or [near]
        if (key := (pattern, id(models[0]))) not in self._names_a_layer:
            layers = matrix_parameters(inner for model in models for inner in model.modules())
            self._names_a_layer[key] = any(
                matches(pattern, self.of_layer(module, attribute, False))
                for module, attribute, _ in layers
            )
        return self._names_a_layer[key]

    def owners(self, parameter: Tensor, policy: Policy) -> tuple[Owner, ...]:
        found = [
            (self.of_layer(*holder)[0], self.rule_for(policy, *holder))
            for holder in self.holders(parameter)
        ]
        return tuple(
            Owner(name, policy.settings(rule), rule is not None)
            for name, rule in found or [("", None)]
        )

    def around(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        """The modules, and every module that holds one of them at any depth."""
        found: dict[int, nn.Module] = {}
        waiting = list(modules)
        while waiting:
            module = waiting.pop()
            if id(module) not in found:
                found[id(module)] = module
                waiting += [parent for parent, _ in self._parents.get(id(module), ())]
        return list(found.values())

    def outermost(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        """The whole models that the modules are parts of."""
        return [module for module in self.around(modules) if not self._parents.get(id(module))]

    def models_of(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        return self.outermost(module for p in parameters for module, _ in self.holders(p))

    def _of_module(self, module: nn.Module, short: bool) -> list[str]:
        if (key := (id(module), short)) not in self._names:
            self._names[key] = []  # ends the recursion if modules hold each other
            names, top = [], _torch.is_compiled(module)
            for parent, attribute in self._parents.get(id(module), ()):
                above = self._of_module(parent, short)
                names += [_join(name, attribute) for name in above]
                if _is_wrapper(parent, attribute):
                    names, top = [*names, *above], True
            if not names or (short and top):
                names.append("")
            self._names[key] = list(dict.fromkeys(names))
        return self._names[key]


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _is_wrapper(module: nn.Module, attribute: str) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__[:-2]}
    return any(attribute in _WRAPPED_AS.get(package, ()) for package in packages)


def layer_name(parameter_name: str) -> str:
    """`a.b` for `a.b.weight`, however it is parametrized. Any other parameter keeps its name."""
    return re.sub(
        r"(^|\.)(parametrizations\.weight\.\w+|weight(_[gv]|_orig)?)$", "", parameter_name
    )


def nearest_caller(names: Sequence[str], call_path: str) -> int:
    """Which of the layers that share a weight made a call: the one whose name ends most alike."""
    called = call_path.split(".")[::-1]

    def agreement(name: str) -> list[bool]:
        return [a == b for a, b in zip(name.split(".")[::-1], called, strict=False)]

    return max(range(len(names)), key=lambda index: agreement(names[index]))
