"""Find the tensors between a model's blocks. Saving those keeps each recomputation in one block."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection

from torch.fx import Node

from rmm_fx._torch import operator_name
from rmm_fx.passes import cost
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.joint import Joint
from rmm_fx.passes.ledger import Ledger

# A numbered module with more matmuls than this is a stage of several blocks.
_MOST_MATMULS = 48


def block_boundaries(joint: Joint, saved: Collection[Node]) -> list[Node]:
    """Activations that one block makes and a later one reads."""
    forward = [
        n for n in joint.sorted(joint.forward) if n not in joint.weights and n.op == "call_function"
    ]
    block_of = _blocks_by_module(forward)
    if len(set(block_of.values())) < 2:
        return _narrow_points(forward, saved)
    return [
        node
        for node in forward
        if any(block_of.get(user, block_of[node]) != block_of[node] for user in node.users)
    ]


def anchors(ledger: Ledger, boundaries: list[Node]) -> set[Node]:
    """What must never be recomputed: each boundary, and what backward now computes it from."""
    pinned: set[Node] = set()
    stops = Ledger(ledger.joint, set(ledger.saved), set())
    for boundary in map(nodes.storage, boundaries):
        sources = _free_sources(stops, boundary)
        if sources and (boundary in ledger.recomputed or _no_larger(sources, boundary)):
            pinned |= sources
        else:
            pinned.add(boundary)
            stops.saved.add(boundary)
    return pinned


def unchained(ledger: Ledger, boundaries: list[Node]) -> Ledger:
    """Inductor may recompute the residual stream from the first block on, by adding up each block's
    output. Saving the boundaries in place of those terms takes no more bytes, and ends the chain.
    """
    stops = Ledger(ledger.joint, set(ledger.saved), set())
    for boundary in map(nodes.storage, boundaries):
        if not _no_larger(_free_sources(stops, boundary), boundary):
            stops.saved.add(boundary)
    shorter = Ledger.of(ledger.joint, stops.saved)
    return shorter if shorter.bytes <= ledger.bytes else ledger


def _free_sources(stops: Ledger, boundary: Node) -> frozenset[Node]:
    """The saved tensors that pointwise work turns into `boundary`, if there are such."""
    recipe = None if stops.holds(boundary) else stops.recipe(boundary, cost.is_light)
    return recipe.reads if recipe and not recipe.extra else frozenset()


def _no_larger(sources: frozenset[Node], boundary: Node) -> bool:
    # The half allows for a norm's statistics and a dropout mask.
    return 0 < sum(map(nodes.nbytes, sources)) < 1.5 * nodes.nbytes(boundary)


def _blocks_by_module(forward: list[Node]) -> dict[Node, str]:
    """A block is an entry of a ModuleList or Sequential, such as `layers.3`."""
    numbered = {
        node: [path for path in nodes.module_paths(node) if path.rpartition(".")[2].isdigit()]
        for node in forward
    }
    matmuls = Counter(
        path for node in forward if operator_name(node) in nodes.MATMULS for path in numbered[node]
    )
    block_of, block = {}, ""
    for node in forward:
        # Nodes that Inductor's own passes made have no module; they go with their neighbours.
        if "nn_module_stack" in node.meta:
            block = next(
                (path for path in numbered[node] if 2 <= matmuls[path] <= _MOST_MATMULS), ""
            )
        block_of[node] = block
    return block_of


def _narrow_points(forward: list[Node], saved: Collection[Node]) -> list[Node]:
    """With no modules to go by: about sqrt(n) saved tensors that the whole forward pass goes
    through.
    """
    spacing = math.sqrt(sum(operator_name(node) in nodes.MATMULS for node in forward))
    members = set(forward)
    readers: dict[Node, set[Node]] = {}
    points, since = [], 0
    for node in forward:
        for argument in node.all_input_nodes:
            if argument in readers:
                readers[argument].discard(node)
                if not readers[argument]:
                    del readers[argument]
        readers[node] = members.intersection(node.users)
        since += operator_name(node) in nodes.MATMULS
        if len(readers) == 1 and since >= spacing and node in saved:
            points.append(node)
            since = 0
    return points
