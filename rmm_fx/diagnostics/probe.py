"""Run exact backward passes, and show each planned group's `X` and `Y` as backward reaches it.

The graph and the plan are the backend's own, so what is measured is what training would do.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from rmm_fx import _torch
from rmm_fx._torch import Graphs
from rmm_fx.backend.compile import compile_with, prepare
from rmm_fx.backend.options import Options
from rmm_fx.diagnostics.untouched import untouched
from rmm_fx.names import Names
from rmm_fx.passes import pipeline
from rmm_fx.passes.choose import Gradient
from rmm_fx.passes.plan.groups import Group
from rmm_fx.passes.rewrite.gradients import as_rows, weight_gradient
from rmm_fx.policy import Policy
from rmm_fx.sketches.estimator import Estimator
from rmm_fx.sketches.sums import widen

LossFunction = Callable[[Any, Any], Tensor]

# Draws go on until the standard error of a variance is this share of it.
_PRECISION = 0.04
_DRAWS_AT_ONCE, _MOST_DRAWS = 8, 64


@dataclass(frozen=True)
class Observation:
    """One group's activation, and each of its layers' name, output gradient and exact gradient."""

    group: Group
    planned: Gradient
    names: list[str]
    x: Tensor
    ys: list[Tensor]
    gradients: list[Tensor]
    offsets: Tensor | None

    def variances(self, estimator: Estimator) -> list[float]:
        """Each layer's mean squared error under `estimator`, over a fixed series of draws."""
        x, ys = as_rows(self.x, False), [as_rows(y, False) for y in self.ys]
        if len(x) <= estimator.rows.min_rows:
            return [0.0] * len(ys)
        seed = torch.tensor(0, device=x.device)
        errors = torch.zeros(_MOST_DRAWS, len(ys), dtype=torch.float64, device=x.device)
        for stream in range(_MOST_DRAWS):
            summary = estimator.summarise(x, seed, stream)
            factors = estimator.factorise(summary, ys, x.__getitem__, seed, stream)
            for index, layer in enumerate(self.group.layers):
                estimate = weight_gradient(layer, factors, index, self.offsets)
                errors[stream, index] = (widen(estimate) - self.gradients[index]).square().sum()
            so_far = errors[: stream + 1]
            if len(so_far) % _DRAWS_AT_ONCE == 0 and _settled(so_far):
                break
        return so_far.mean(0).tolist()


def _settled(errors: Tensor) -> bool:
    """An error that a few directions dominate varies much from draw to draw, and needs more."""
    return not (errors.std(0) / len(errors) ** 0.5 > _PRECISION * errors.mean(0)).any()


def observe(
    model: nn.Module,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    policy: Policy,
    on_group: Callable[[Observation], None],
    on_batch: Callable[[], None],
) -> None:
    """Call `on_group` during each batch's backward pass, and `on_batch` after it."""
    model = _torch.uncompiled(model)
    # A head is measured like any other layer, from the gradient of its logits.
    options = Options(policy.under({"chunk_loss": False}), "aot_eager", {})

    def probing_backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        real = _torch.real_tensors(inputs)
        request, _ = prepare(graph, inputs, options)
        # A probe knows its layers' names, so no other block may reuse this graph.
        placeholders = graph.graph.find_nodes(op="placeholder")
        for index in request.inputs.trainable:
            _torch.guard_input(
                placeholders[index], partial(operator.is_, real[index]), "rmm-fx: probed"
            )
        return compile_with(_Prober(request, real, names, on_group), graph, inputs, options)

    def loss_of(batch: Any) -> Tensor:
        return loss_fn(model, batch)

    count = 0
    with untouched(model), _torch.compiled_once(loss_of, probing_backend, dynamic=None) as compiled:
        names = Names(model.modules())
        for batch in batches:
            loss = compiled(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise ValueError(
                    "loss_fn(model, batch) must return a scalar tensor that requires grad"
                )
            loss.backward()
            model.zero_grad()
            on_batch()
            count += 1
    if not count:
        raise ValueError("batches is empty: give at least one batch")


@dataclass(frozen=True)
class _Prober:
    """A partitioner that returns Inductor's graphs, with a probe after each weight gradient."""

    request: pipeline.Request
    inputs: Sequence[Any]
    names: Names
    on_group: Callable[[Observation], None]

    def __call__(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
        survey = pipeline.survey(joint, inputs, options, self.request)
        forward, backward = survey.inductor
        by_name = {node.name: node for node in backward.graph.nodes}
        for group, planned in survey.plan.gradients.items():
            probe = self._probe_for(group, planned)
            for index, layer in enumerate(group.layers):
                gradient = by_name[layer.gradient.name]
                with backward.graph.inserting_after(gradient):
                    probed = backward.graph.call_function(
                        probe, (index, gradient, *gradient.args[:3])
                    )
                probed.meta = gradient.meta
                gradient.replace_all_uses_with(probed, partial(operator.is_not, probed))
        backward.recompile()
        return forward, backward

    def uuid(self) -> None:
        return None

    def _probe_for(self, group: Group, planned: Gradient) -> Callable[..., Tensor]:
        names = [
            self.names.of_call(self.inputs[layer.weight], layer.path) for layer in group.layers
        ]
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def probe(
            index: int, gradient: Tensor, left: Tensor, right: Tensor, offsets: Tensor | None = None
        ) -> Tensor:
            layer = group.layers[index]
            y, x = (right, left.mT) if layer.flipped else (left.mT, right)
            # Inductor may have padded the matmul.
            rows = layer.activation.rows if isinstance(layer.activation.rows, int) else None
            x, y = x[..., :rows, : layer.activation.width], y[..., :rows, : layer.output_grad.width]
            sizes = (x.shape[-1], y.shape[-1]) if layer.flipped else (y.shape[-1], x.shape[-1])
            seen[index] = y, widen(gradient[..., : sizes[0], : sizes[1]])
            if len(seen) == len(names):
                ys, gradients = zip(*(seen.pop(i) for i in range(len(names))), strict=True)
                self.on_group(
                    Observation(group, planned, names, x, list(ys), list(gradients), offsets)
                )
            return gradient

        return probe
