"""Have backward read what a treatment gives back, while forward reads the activation itself.

before    a = gelu(h);  out = mm(a, w);  dw = mm(y.T, a)         with `a` recomputed
after     a = gelu(h);  out = mm(a, w);  dw = mm(y.T, gelu(unpack(pack(h))))
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch.fx import Node

from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.insert import BACKWARD, ONLY_BACKWARD
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.passes.plan.ledger import Ledger


def read_restored(joint: Joint, restored: Mapping[Node, Node], saved: Collection[Node]) -> None:
    """`joint` is the graph as it is now, and `saved` all else that forward saves."""
    ledger, others = Ledger.of(joint, {*saved, *restored}), dict(restored)
    for node in joint.sorted(ledger.recomputed | joint.backward):
        changed = [argument for argument in node.all_input_nodes if argument in others]
        if not changed or not nodes.holds_tensors(node):
            continue
        if node in joint.backward:
            for argument in changed:
                node.replace_input_with(argument, others[argument])
            continue
        assert not nodes.makes_random_numbers(node), f"a copy of {node} would draw other numbers"
        with joint.graph.inserting_after(node):
            others[node] = joint.graph.node_copy(node, lambda old: others.get(old, old))
        # The partitioner would look for the twin in forward of an attention that is recomputed.
        seeded = nodes.has_tag(node, torch.Tag.nondeterministic_seeded)
        others[node].meta.update(ONLY_BACKWARD if seeded else BACKWARD)
