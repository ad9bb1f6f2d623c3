"""Why a trainable matrix is not the weight of any layer that was found."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Node

from rmm_fx import _torch
from rmm_fx._torch import operator_name
from rmm_fx.passes.graph import nodes
from rmm_fx.passes.graph.joint import Joint
from rmm_fx.report import Reason


def skipped_weights(joint: Joint, found: Collection[int]) -> dict[int, Reason]:
    """By input. A matrix that no matmul seems to read, such as an embedding, is left out."""
    reasons = {
        index: _reason(node, joint)
        for node, index in joint.trainable.items()
        if index not in found and nodes.is_tensor(node) and len(nodes.shape(node)) in (2, 3)
    }
    return {index: reason for index, reason in reasons.items() if reason}


def _reason(weight: Node, joint: Joint) -> Reason | None:
    forms, waiting = {weight}, [weight]
    while waiting:
        form = waiting.pop()
        for user in form.users:
            if user not in joint.forward or user in forms:
                continue
            if operator_name(user) in nodes.MATMULS and form in nodes.matrices(user):
                if nodes.value(weight).is_complex():
                    return Reason.COMPLEX
                if form not in joint.weights:
                    return Reason.MIXED_WEIGHT
                return Reason.NO_BATCH if user in joint.weights else Reason.NOT_FOUND
            if _torch.is_control_flow(user):
                return Reason.CONTROL_FLOW
            if _keeps_the_weight(user, form):
                forms.add(user)
                waiting.append(user)
    return None


def _keeps_the_weight(step: Node, form: Node) -> bool:
    """A sum is not followed: that is how position embeddings join the activations."""
    if not nodes.is_tensor(step) or operator_name(step) == "add":
        return False
    return nodes.is_view(step) or (
        nodes.is_pointwise(step) and nodes.shape(step) == nodes.shape(form)
    )
