"""What eager autograd keeps of the operation that makes a linear layer's input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from rmm_fx._torch import has_hooks

# Operations whose backward reads their own output.
_KEEP_OUTPUT = {"relu", "tanh", "sigmoid", "softmax", "exp", "scaleddotproductattention"}
_RESHAPES = {"view", "reshape", "flatten", "identity", "alias"}
_RELAYOUTS = _RESHAPES | {"transpose", "permute", "contiguous"}
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "itruediv", "setitem"}


@dataclass(frozen=True)
class Rebuild:
    """Computes rows of an activation from tensors that autograd keeps for another operation."""

    operation: str
    option: Any = None

    def rows(self, sources: tuple[Any, ...], drawn: Tensor | slice) -> Tensor:
        def take(source: Tensor) -> Tensor:
            return source if source.dim() < 2 else source.flatten(0, -2)[drawn]

        x = take(sources[0])
        if self.operation == "mul":
            return x * take(sources[1])
        if self.operation == "gelu":
            return functional.gelu(x, approximate=self.option)
        if self.operation == "silu":
            return functional.silu(x)
        weights = [None if weight is None else weight.float() for weight in sources[1:]]
        normalise: Any = (
            functional.layer_norm if self.operation == "layernorm" else functional.rms_norm
        )
        return normalise(x.float(), x.shape[-1:], *weights, eps=self.option)

    def fits(self, sources: tuple[Any, ...], x: Tensor) -> bool:
        """Whether autograd keeps the sources, and each has `x`'s rows or is the same in all."""
        tensors = [source for source in sources if source is not None]
        if not all(isinstance(source, Tensor) for source in tensors):
            return False
        whole = [s for s in tensors if s.dim() > 1]
        shaped = all(s.numel() == x.numel() and s.shape[-1] == x.shape[-1] for s in whole)
        return (
            len(whole) > 0
            and shaped
            and x.requires_grad
            and (self.operation != "mul" or all(s.requires_grad for s in tensors))
        )


@dataclass(frozen=True)
class Origin:
    held: bool = False
    rebuild: Rebuild | None = None
    # Nodes, the names of a module's attributes, or None.
    sources: tuple[Any, ...] = ()


def call_name(node: Node, module: fx.GraphModule) -> str:
    """One spelling for a module, function, method or ATen operator: `layernorm`, `gelu`."""
    return _raw_name(node, module).lower().replace("_", "")


def _raw_name(node: Node, module: fx.GraphModule) -> str:
    if node.op == "call_module":
        cls = type(module.get_submodule(str(node.target)))
        return cls.__name__ if cls.__module__.startswith("torch.") else ""
    if node.op == "call_function":
        ours = (getattr(node.target, "__module__", None) or "torch").startswith(
            ("torch", "_operator")
        )
        return getattr(node.target, "__name__", "").partition(".")[0] if ours else ""
    return str(node.target) if node.op == "call_method" else ""


def changes_in_place(node: Node, module: fx.GraphModule) -> bool:
    name = _raw_name(node, module)
    if node.op == "call_module":
        return bool(getattr(module.get_submodule(str(node.target)), "inplace", False))
    flagged = node.kwargs.get("inplace") or "out" in node.kwargs
    return (
        bool(flagged)
        or name in _IN_PLACE_OPERATORS
        or (name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__"))
    )


def origin_of(node: Node, module: fx.GraphModule, unchanged: Callable[[Node], bool]) -> Origin:
    """`unchanged(node)` tells that nothing was changed in place since that node ran."""
    reordered = False
    while True:
        name = call_name(node, module)
        if name in _KEEP_OUTPUT:
            return Origin(held=True)
        if changes_in_place(node, module) or not unchanged(node):
            return Origin()
        if name not in _RELAYOUTS:
            return Origin() if reordered else _rebuildable(node, name, module)
        reordered |= name not in _RESHAPES
        node = node.all_input_nodes[0]


def _rebuildable(node: Node, name: str, module: fx.GraphModule) -> Origin:
    if name not in ("mul", "gelu", "silu", "layernorm", "rmsnorm"):
        return Origin()
    x = node.all_input_nodes[0]
    given: dict[str, Any]
    if node.op == "call_module":
        layer = module.get_submodule(str(node.target))
        if has_hooks(layer):
            return Origin()
        given = {
            **vars(layer),
            **{key: f"{node.target}.{key}" for key, _ in layer.named_parameters()},
        }
    else:
        positions = {
            "gelu": ("approximate",),
            "layernorm": ("normalized_shape", "weight", "bias", "eps"),
            "rmsnorm": ("normalized_shape", "weight", "eps"),
            "mul": ("other",),
        }.get(name, ())
        given = {**dict(zip(positions, node.args[1:], strict=False)), **node.kwargs}
    if name == "mul":
        both = isinstance(node.args[0], Node) and isinstance(given.get("other"), Node)
        return Origin(rebuild=Rebuild(name), sources=(x, given["other"])) if both else Origin()
    if name in ("gelu", "silu"):
        return Origin(rebuild=Rebuild(name, given.get("approximate", "none")), sources=(x,))
    normalised, eps = (
        given.get("normalized_shape"),
        given.get("eps", 1e-5 if name == "layernorm" else None),
    )
    if not isinstance(normalised, list | tuple) or len(normalised) != 1 or isinstance(eps, Node):
        return Origin()
    weights = [
        given.get(key) for key in (("weight", "bias") if name == "layernorm" else ("weight",))
    ]
    return Origin(rebuild=Rebuild(name, eps), sources=(x, *weights))
