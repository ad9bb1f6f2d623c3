"""What eager autograd keeps of the operation that makes a linear layer's input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from rmm_fx.passes.traced.calls import (
    arguments,
    call_name,
    calls_hooks,
    changes_in_place,
    first_argument,
)
from rmm_fx.sketches.sums import widen

# Operations whose backward reads their own output.
_KEEP_OUTPUT = {"relu", "tanh", "sigmoid", "softmax", "exp", "scaleddotproductattention"}
_RESHAPES = {"view", "reshape", "flatten", "identity", "alias"}
_RELAYOUTS = _RESHAPES | {"transpose", "permute", "contiguous"}
# The operations that can be rebuilt, and the arguments that each takes after its input.
_REBUILT = {
    "gelu": ("approximate",),
    "silu": (),
    "layernorm": ("normalized_shape", "weight", "bias", "eps"),
    "rmsnorm": ("normalized_shape", "weight", "eps"),
    "mul": ("other",),
}
_TENSORS = {"weight", "bias", "other"}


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
        x = widen(x)
        weights = [None if weight is None else weight.to(x.dtype) for weight in sources[1:]]
        normalise: Any = (
            functional.layer_norm if self.operation == "layernorm" else functional.rms_norm
        )
        return normalise(x, x.shape[-1:], *weights, eps=self.option)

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
    """How backward can come by a layer's input without saving it. By default, it cannot."""

    # Whether autograd saves the input anyway.
    held: bool = False
    rebuild: Rebuild | None = None
    # The operation that `rebuild` repeats.
    producer: Node | None = None
    # What it reads: nodes, the names of a module's attributes, or None.
    sources: tuple[Any, ...] = ()


def origin_of(node: Any, module: fx.GraphModule, epochs: dict[Node, int], epoch: int) -> Origin:
    """Of the value of `node` as it is in `epoch`. Each in-place change starts a new epoch."""
    reordered = False
    while isinstance(node, Node) and not calls_hooks(node, module):
        name = call_name(node, module)
        if name in _KEEP_OUTPUT:
            return Origin(held=True)
        if changes_in_place(node, module) or epochs[node] != epoch:
            break
        if name in _REBUILT and not reordered:
            return _rebuilt(node, name, module)
        if name not in _RELAYOUTS:
            break
        reordered |= name not in _RESHAPES
        node = first_argument(node)
    return Origin()


def _rebuilt(node: Node, name: str, module: fx.GraphModule) -> Origin:
    x = first_argument(node)
    given: dict[str, Any]
    if node.op == "call_module":
        layer = module.get_submodule(str(node.target))
        given = vars(layer) | {key: f"{node.target}.{key}" for key, _ in layer.named_parameters()}
    else:
        given = arguments(node, "input", *_REBUILT[name])

    option, sources = None, (x, *(given.get(key) for key in _REBUILT[name] if key in _TENSORS))
    if name == "mul" and not all(isinstance(source, Node) for source in sources):
        return Origin()
    if name == "gelu":
        option = given.get("approximate", "none")
    if name in ("layernorm", "rmsnorm"):
        normalised = given.get("normalized_shape")
        if not isinstance(normalised, list | tuple) or len(normalised) != 1:
            return Origin()
        option = given.get("eps", 1e-5 if name == "layernorm" else None)
    if isinstance(option, Node) or not isinstance(x, Node):
        return Origin()
    return Origin(rebuild=Rebuild(name, option), producer=node, sources=sources)
