"""Give a graph one seed for each device, and each group a stream of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.insert import BACKWARD, FORWARD, insert
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan.groups import Group
from rmm_fx.sketches.randomness import new_seed, seed_from_bytes, seed_to_bytes

_DROPOUTS = {"inductor_random", "bernoulli", "rand", "rand_like", "native_dropout"}
# Each tensor that goes into the seed costs a few launches.
_MOST_CHECKED = 2


@dataclass(frozen=True)
class Draw:
    """A seed as each pass sees it and as it is saved, and a group's number under it."""

    in_forward: Node
    saved: Node
    in_backward: Node
    stream: int


Draws = Mapping[Group | Node, Draw]


def insert_seeds(
    joint: Joint, drawers: Sequence[Group | Node], recomputed: Collection[Node]
) -> Draws:
    """For groups, and for activations that are rounded at random."""
    seeds: dict[torch.device, tuple[Node, Node, Node]] = {}
    draws = {}
    for stream, drawer in enumerate(drawers):
        first = drawer if isinstance(drawer, Node) else drawer.layers[0].activation.node
        if (device := nodes.value(first).device) not in seeds:
            seeds[device] = _insert_seed(joint, first, recomputed)
        draws[drawer] = Draw(*seeds[device], stream)
    return draws


def _insert_seed(
    joint: Joint, first: Node, recomputed: Collection[Node]
) -> tuple[Node, Node, Node]:
    device = nodes.value(first).device
    # On a GPU, torch may move a recomputed dropout that it does not fuse to a generator of its own.
    unfused = {node for node in recomputed if operator_name(node) != "inductor_random"}
    moved = set() if device.type == "cpu" else unfused
    advance = not any(_draws_on(node, device) for node in joint.forward - moved)
    inputs = [
        node
        for node in joint.graph.find_nodes(op="placeholder")
        if node in joint.forward and node not in joint.static and _has_bits(node, device)
    ]
    batch = sorted(inputs, key=nodes.nbytes, reverse=True)[:_MOST_CHECKED]
    # Ahead of any dropout, or else as soon as there is some data.
    start = next(node for node in joint.graph.nodes if node.op != "placeholder")
    if not batch:
        batch, start = [first], max(first.next, start)

    def draw(*tensors: Tensor) -> list[Tensor]:
        seed = new_seed(list(tensors), advance)
        return [seed, seed_to_bytes(seed)]

    seed, saved = insert(draw, batch, start, FORWARD)
    (again,) = insert(lambda saved: [seed_from_bytes(saved)], [saved], start, BACKWARD)
    return seed, saved, again


def _has_bits(node: Node, device: torch.device) -> bool:
    value = nodes.value(node)
    return (
        nodes.is_tensor(node)
        and nodes.nbytes(node) > 0
        and (value.device, value.layout) == (device, torch.strided)
        and not value.is_complex()
    )


def _draws_on(node: Node, device: torch.device) -> bool:
    name = operator_name(node)
    if name not in _DROPOUTS or "generator" in node.kwargs:
        return False
    result = _torch.flatten(nodes.value(node))[0][0]
    active = name != "native_dropout" or (bool(node.args[2]) and node.args[1] not in (0, 1))
    return active and result.device == device and _torch.known(result.numel() > 0)
