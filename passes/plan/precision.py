"""How few bits of a saved tensor its readers in backward can bear.

Only what is known to be safe is allowed: sums, products and smooth functions with a bounded slope.
An error in a divisor, or in an exponent that is set against a saved sum, can grow without bound.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.plan.ledger import Ledger

FEWEST, CAREFUL, ALL = 4, 8, math.inf

_HARMLESS = {
    *("add", "sub", "rsub", "mul", "neg", "fma", "abs", "clone", "cat", "getitem", "where"),
    *("sum", "mean", "var_mean", "constant_pad_nd", "slice_scatter", "select_scatter"),
    *("sigmoid", "tanh", "erf", "silu", "gelu", "relu", "clamp_min", "clamp_max"),
    *("mm", "addmm", "_grouped_mm", "convolution", "convolution_backward"),
    # These are left whole where there are no decompositions, as under `partitioner`.
    *("gelu_backward", "silu_backward", "tanh_backward", "sigmoid_backward"),
    *("native_layer_norm", "native_layer_norm_backward"),
}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
# Their slopes are computed from their results, and are near zero where a coarse step is not.
_SATURATING = {"sigmoid", "tanh", "exp", "div", "_softmax"}


@dataclass(frozen=True)
class Need:
    bits: float = FEWEST
    # Comparisons that backward computes from the tensor. Forward must save those in its place.
    masks: frozenset[Node] = frozenset()


def needs(ledger: Ledger, before_a_layer: Collection[Node]) -> dict[Node, Need]:
    """For each saved node. `before_a_layer` are the nodes that a linear layer depends on."""
    joint, found = ledger.joint, dict[Node, Need]()
    for node in reversed(joint.sorted(ledger.saved | ledger.recomputed)):
        bits, masks = float(FEWEST), set[Node]()
        for user in filter(nodes.holds_tensors, node.users):
            again = user in ledger.recomputed
            if again and operator_name(user) in _COMPARISONS:
                masks.add(user)
            elif again or user in joint.backward:
                bits = max(bits, _read_by(user, node, ledger, before_a_layer))
                later = found[user] if again else Need()
                bits, masks = max(bits, later.bits), masks | later.masks
        found[node] = Need(bits, frozenset(masks))
    for node in ledger.saved:
        if operator_name(node) in _SATURATING:
            found[node] = Need(max(found[node].bits, CAREFUL), found[node].masks)
    return found


def _read_by(user: Node, node: Node, ledger: Ledger, before_a_layer: Collection[Node]) -> float:
    name = operator_name(user)
    if name.startswith("_scaled_dot_product"):
        return _by_attention(user, node, ledger.recomputed)
    if name in ("bmm", "baddbmm"):
        return CAREFUL
    if name == "sub" and _is_a_difference(user):
        # Near a model's end it may be that of a prediction and its target, which is small.
        return CAREFUL if user in before_a_layer else ALL
    plain_view = nodes.is_view(user) and not nodes.reinterprets(user)
    harmless = (
        plain_view
        or name in _HARMLESS
        or nodes.is_cast(user)
        or (name == "pow" and user.args[1] in (1, 2, 3))
        or (name == "div" and (node is not user.args[1] or _is_kept_from_zero(node)))
        or (name in ("rsqrt", "reciprocal", "sqrt") and _is_kept_from_zero(node))
        or (name == "exp" and _is_bounded(user))
    )
    return FEWEST if harmless else ALL


def _by_attention(user: Node, node: Node, again: Collection[Node]) -> float:
    """Backward exponentiates the product of queries and keys against forward's log-sum-exp. Where
    that is large even 8 bits blow up, unless the sum is found again from the same values.
    """
    if any(node is _torch.argument(user, name) for name in ("value", "out")):
        return CAREFUL
    own = operator_name(node) == "getitem" and "_scaled_dot" in operator_name(nodes.source(node))
    paired = any(node is _torch.argument(user, name) for name in ("query", "key"))
    agrees = "backward" not in operator_name(user) or _torch.argument(user, "logsumexp") in again
    return CAREFUL if agrees and (own or paired) else ALL


def _is_a_difference(sub: Node) -> bool:
    """Of two whole tensors of forward, and not of one and its mean."""
    sides = [side for side in sub.args[:2] if isinstance(side, Node) and nodes.is_tensor(side)]
    whole = len(sides) == 2 and all(nodes.shape(side) == nodes.shape(sub) for side in sides)
    return whole and sub.meta.get("partitioner_tag") != "is_backward"


def _plus_a_constant(node: Node) -> bool:
    term = node.args[1] if operator_name(node) == "add" else None
    return isinstance(term, int | float) and term > 0


def _is_kept_from_zero(node: Node) -> bool:
    """A logistic function's divisor, or a norm's variance with its epsilon."""
    if not _plus_a_constant(node):
        return False
    term = nodes.source(node)
    if operator_name(term) == "getitem":
        return operator_name(nodes.source(term)) == "var_mean" and not term.args[1]
    term = nodes.source(term) if operator_name(term) in ("mean", "sum") else term
    return operator_name(term) == "exp" or _is_a_square(term)


def _is_a_square(node: Node) -> bool:
    name = operator_name(node)
    return (name == "pow" and node.args[1:] == (2,)) or (
        name == "mul" and node.args[0] is node.args[1]
    )


def _is_bounded(exp: Node) -> bool:
    """In a logistic function, or the bell curve of GELU's slope."""
    power = nodes.source(exp)
    factor = power.args[1] if operator_name(power) == "mul" else None
    bell = isinstance(factor, float) and factor < 0 and _is_a_square(nodes.source(power))
    return bell or all(map(_plus_a_constant, exp.users))
