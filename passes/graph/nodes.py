"""Questions about single nodes of an ATen graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name

# For each matmul, the positions of its two matrix arguments.
MATMULS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "_grouped_mm": (0, 1)}
RESHAPES = {"view", "_unsafe_view", "reshape", "alias", "detach", "unsqueeze", "squeeze"}
CASTS = {"convert_element_type", "_to_copy"}
VIEWS = RESHAPES | {
    *("permute", "t", "transpose", "expand", "slice", "select"),
    *("split", "split_with_sizes", "unbind"),
}


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value(node), torch.Tensor)


def holds_tensors(node: Node) -> bool:
    """A tensor, or the tuple that an operator with several results returns."""
    return any(isinstance(leaf, torch.Tensor) for leaf in _torch.flatten(value(node))[0])


def shape(node: Node) -> list[int]:
    """The node's sizes in the batch being compiled."""
    return [_torch.hint(size) for size in value(node).shape]


def nbytes(node: Node) -> int:
    return math.prod(shape(node)) * value(node).element_size() if is_tensor(node) else 0


def same_sizes(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(_torch.known(x == y) for x, y in zip(a, b, strict=True))


def source(node: Node) -> Node:
    """The first argument: what a view views, or a cast casts."""
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def is_view(node: Node) -> bool:
    name = operator_name(node)
    return name in VIEWS or (name == "getitem" and is_view(source(node)))


def storage(node: Node) -> Node:
    """The node whose memory this one uses."""
    while is_view(node):
        node = source(node)
    return node


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_pointwise(node: Node) -> bool:
    """Each element is a fixed function of the same element of each argument."""
    if has_tag(node, torch.Tag.nondeterministic_seeded) or _torch.mutates(node):
        return False
    return has_tag(node, torch.Tag.pointwise) or operator_name(node) in CASTS


def matrices(matmul: Node) -> tuple[Node, Node]:
    left, right = (matmul.args[position] for position in MATMULS[operator_name(matmul)])
    assert isinstance(left, Node)
    assert isinstance(right, Node)
    return left, right


def module_paths(node: Node) -> list[str]:
    """The modules that a forward node ran in, outermost first, named from the compiled frame."""
    paths = []
    for path, _ in node.meta.get("nn_module_stack", {}).values():
        path = re.sub(r"^[LG]\['args'\]\[\d+\]|^[LG]\['\w+'\]", "", path)
        words = re.findall(r"\w+", path)
        paths.append(".".join(word for word in words if word not in ("_modules", "__dict__")))
    return paths


def upstream_of(targets: Iterable[Node], graph: Graph) -> set[Node]:
    """Every node that one of the targets depends on."""
    found = {argument for node in targets for argument in node.all_input_nodes}
    for node in reversed(graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found
