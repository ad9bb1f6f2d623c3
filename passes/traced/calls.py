"""Read the calls of a traced graph, however they are spelled, and find the linear ones."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import Node

from rmm_fx import _torch

_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "itruediv", "setitem"}
# What each function calls its input, its weight and its bias; and the order that it takes them in.
_LINEAR_FUNCTIONS = {
    "linear": (("input", "weight", "bias"), ("input", "weight", "bias")),
    "matmul": (("input", "other", None), ("input", "other")),
    "mm": (("input", "mat2", None), ("input", "mat2")),
    "addmm": (("mat1", "mat2", "input"), ("input", "mat1", "mat2")),
}


@dataclass(frozen=True)
class LinearCall:
    """`linear(input, weight, bias)`. A string stands for an attribute of the module."""

    node: Node
    input: Node
    weight: str
    bias: str | None
    # Whether the weight is inputs x outputs, as in `x @ w`.
    transposed: bool = False

    @property
    def layer(self) -> str | None:
        """The `nn.Linear` that is called, if the call is to a module."""
        return str(self.node.target) if self.node.op == "call_module" else None


def linear_calls(module: fx.GraphModule) -> list[LinearCall]:
    return [call for node in module.graph.nodes if (call := _as_linear(node, module))]


def embedding_tables(module: fx.GraphModule) -> list[Tensor]:
    tables = [inner.weight for inner in module.modules() if isinstance(inner, nn.Embedding)]
    for node in module.graph.nodes:
        if node.op == "call_function" and call_name(node, module) == "embedding":
            read = [n for n in node.all_input_nodes if _is_parameter(n, module, 2)]
            tables += [attribute(module, str(n.target)) for n in read]
    return tables


def attribute(module: nn.Module, target: str) -> Tensor:
    return operator.attrgetter(target)(module)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    """A call's arguments by name, given the names of the leading ones in order."""
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def first_argument(node: Node) -> Any:
    """What torch's functions call `input`, and `nn.RMSNorm` calls `x`."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("x"))


def call_name(node: Node, module: fx.GraphModule) -> str:
    """One spelling for a module, function, method or ATen operator: `layernorm`, `gelu`."""
    return _raw_name(node, module).lower().replace("_", "")


def is_hooked(layer: nn.Module) -> bool:
    """Whether calling a module runs more than its class's `forward`, which Accelerate replaces."""
    return _torch.has_hooks(layer) or "forward" in layer.__dict__


def calls_hooks(node: Node, module: fx.GraphModule) -> bool:
    return node.op == "call_module" and is_hooked(module.get_submodule(str(node.target)))


def changes_in_place(node: Node, module: fx.GraphModule) -> bool:
    if node.op == "call_module":
        return bool(getattr(module.get_submodule(str(node.target)), "inplace", False))
    name = _raw_name(node, module)
    flagged = node.kwargs.get("inplace") or node.kwargs.get("out") is not None
    return (
        bool(flagged)
        or name in _IN_PLACE_OPERATORS
        or (name.endswith("_") and name not in ("and_", "or_") and not name.endswith("__"))
    )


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


def _as_linear(node: Node, module: fx.GraphModule) -> LinearCall | None:
    if node.op == "call_module":
        layer = module.get_submodule(str(node.target))
        plain = type(layer).forward is nn.Linear.forward and not is_hooked(layer)
        if not (plain and isinstance(layer.weight, nn.Parameter)):
            return None
        bias = None if layer.bias is None else f"{node.target}.bias"
        return LinearCall(node, first_argument(node), f"{node.target}.weight", bias)

    name = call_name(node, module)
    if name not in _LINEAR_FUNCTIONS:
        return None
    roles, order = _LINEAR_FUNCTIONS[name]
    given = arguments(node, *order)
    if len(node.args) > len(order) or given.keys() - order:
        return None  # `out`, `alpha` and the like
    x, weight, offset = (given.get(role or "") for role in roles)
    transposed = name != "linear"
    if isinstance(weight, Node) and _is_transpose(weight, module):
        weight, transposed = first_argument(weight), not transposed
    if not (isinstance(x, Node) and isinstance(weight, Node) and _is_parameter(weight, module, 2)):
        return None
    if offset is not None and not _is_parameter(offset, module, 1):
        return None
    return LinearCall(node, x, str(weight.target), offset and offset.target, transposed)


def _is_transpose(node: Node, module: fx.GraphModule) -> bool:
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    name = call_name(node, module)
    if name != "transpose":
        return name in ("t", "numpyt", "mt")
    given = arguments(node, "input", "dim0", "dim1")
    return (given.get("dim0"), given.get("dim1")) in ((0, 1), (1, 0), (-1, -2), (-2, -1))


def _is_parameter(node: Any, module: fx.GraphModule, dims: int) -> bool:
    tensor = attribute(module, str(node.target)) if getattr(node, "op", "") == "get_attr" else None
    return isinstance(tensor, nn.Parameter) and tensor.dim() == dims
