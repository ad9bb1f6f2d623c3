"""`gradient_noise`: how much variance a policy adds to each layer, against the minibatch's own."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from rmm_fx.diagnostics.explanation import check_rules
from rmm_fx.diagnostics.probe import LossFunction, Observation, observe
from rmm_fx.passes.choose import Exact, Gradient
from rmm_fx.passes.plan.groups import Group
from rmm_fx.policy import Policy, PolicyLike, as_policy
from rmm_fx.sketches.estimator import Estimator, ratio_of
from rmm_fx.sketches.sums import widen
from rmm_fx.sketches.table import EXACT
from rmm_fx.tables import format_table


@dataclass(frozen=True)
class LayerNoise:
    """Means over the batches. A variance is summed over the entries of the weight's gradient."""

    name: str
    sketch: str
    ratio: float
    sketch_variance: float
    # The paper's Lemma 1, which takes each row as one sample.
    minibatch_variance: float
    # Of the exact gradient from one batch to the next; None for a single batch.
    between_batch_variance: float | None
    # sketch_variance / minibatch_variance
    noise: float
    alpha: float
    # The paper's Theorem 1 says that scaled_noise = noise * k / (B - 1) is at most `bound`.
    scaled_noise: float
    bound: float


@dataclass(frozen=True)
class NoiseReport:
    layers: tuple[LayerNoise, ...]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain data for a logger: each layer's fields under its name."""
        return {layer.name: dataclasses.asdict(layer) for layer in self.layers}

    def __str__(self) -> str:
        def cell(value: Any) -> str:
            return "" if value is None else value if isinstance(value, str) else f"{value:.3g}"

        header = ("layer", "sketch", "ratio", "sketch var", "minibatch var", "between batches")
        rows = [[cell(value) for value in dataclasses.astuple(layer)] for layer in self.layers]
        return format_table((*header, "noise", "alpha", "scaled noise", "bound"), rows)


@dataclass
class _Batch:
    """One layer's sums over its calls in one batch."""

    gradient: Tensor | float = 0.0
    rows: int = 0
    x_squares: float = 0
    y_squares: float = 0
    products: float = 0


@dataclass
class Tally:
    """One layer's sums over the batches so far."""

    group: Group
    planned: Gradient
    siblings: Sequence[str] = ()
    batches: int = 0
    rows: int = 0
    variances: dict[Estimator, float] = field(default_factory=lambda: defaultdict(float))
    minibatch: float = 0
    alpha: float = 0
    # Welford's running mean of the gradient, on the CPU, and its sum of squared deviations.
    mean: Tensor | float = 0.0
    deviations: float = 0

    def noise(self, estimator: Estimator) -> float:
        return _quotient(self.variances[estimator], self.minibatch)

    def add(self, batch: _Batch) -> None:
        gradient = torch.as_tensor(batch.gradient)
        square = float(gradient.square().sum(dtype=torch.float64))
        self.batches += 1
        self.rows += batch.rows
        self.minibatch += max(batch.rows * batch.products - square, 0) / max(batch.rows - 1, 1)
        self.alpha += _quotient(square, batch.x_squares * batch.y_squares)
        step = gradient - self.mean
        self.mean = self.mean + step / self.batches
        self.deviations += float(step.square().sum()) * (self.batches - 1) / self.batches


def tally(
    model: nn.Module,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    policy: Policy,
    candidates: Callable[[Group, Estimator], Sequence[Estimator]],
    progress: str | None = None,
) -> dict[str, Tally]:
    """For each layer, in forward order, the variance of each of the `candidates` for its sketch."""
    if isinstance(batches, Mapping | Tensor):
        raise ValueError(
            "batches must be a list of batches, or another iterable of them; for one batch, "
            "pass [batch]"
        )
    tallies: dict[str, Tally] = {}
    current: dict[str, _Batch] = defaultdict(_Batch)

    def on_group(seen: Observation) -> None:
        tried = () if isinstance(seen.planned, Exact) else candidates(seen.group, seen.planned)
        variances = {estimator: seen.variances(estimator) for estimator in tried}
        x_squares = widen(seen.x).square().sum(-1).double()
        for index, name in reversed(list(enumerate(seen.names))):
            y_squares = widen(seen.ys[index]).square().sum(-1).double()
            if not (x_squares.sum() + y_squares.sum()).isfinite():
                raise ValueError(f"the input or the gradient of {name} is not finite")
            batch = current[name]
            batch.gradient = batch.gradient + seen.gradients[index].cpu()
            batch.rows += x_squares.numel()
            batch.x_squares += float(x_squares.sum())
            batch.y_squares += float(y_squares.sum())
            batch.products += float((x_squares * y_squares).sum())
            total = tallies.setdefault(name, Tally(seen.group, seen.planned, seen.names))
            if isinstance(total.planned, Exact):
                total.group, total.planned, total.siblings = seen.group, seen.planned, seen.names
            for estimator, values in variances.items():
                total.variances[estimator] += values[index]

    def on_batch() -> None:
        while current:
            name, batch = current.popitem()
            tallies[name].add(batch)

    with tqdm(batches, progress, unit="batch", disable=progress is None) as shown:
        observe(model, loss_fn, shown, policy, on_group, on_batch)
    if not tallies:
        raise ValueError("loss_fn reaches no linear layer whose weight is a trainable nn.Parameter")
    return dict(reversed(tallies.items()))


def gradient_noise(
    model: nn.Module, loss_fn: LossFunction, batches: Iterable[Any], policy: PolicyLike = None
) -> NoiseReport:
    """Measure each layer on `batches`, with the sketch that the backend would give it.

    `loss_fn(model, batch)` returns a scalar. The model, its gradients and the random number
    generators are left as they were.
    """
    resolved = as_policy(policy)
    tallies = tally(model, loss_fn, batches, resolved, lambda _, planned: [planned])
    check_rules(resolved, model)
    return NoiseReport(tuple(_summary(name, total) for name, total in tallies.items()))


def _summary(name: str, total: Tally) -> LayerNoise:
    estimator = None if isinstance(total.planned, Exact) else total.planned
    count, rows = total.batches, round(total.rows / total.batches)
    variance = sum(total.variances.values())
    noise, alpha = _quotient(variance, total.minibatch), total.alpha / count
    return LayerNoise(
        name=name,
        sketch=estimator.sketch if estimator else EXACT,
        ratio=ratio_of(estimator) if estimator else 1,
        sketch_variance=variance / count,
        minibatch_variance=total.minibatch / count,
        between_batch_variance=total.deviations / (count - 1) if count > 1 else None,
        noise=noise,
        alpha=alpha,
        scaled_noise=noise
        * (estimator.matmul_rows.kept(rows) if estimator else rows)
        / max(rows - 1, 1),
        bound=_quotient(alpha + 1, alpha),
    )


def _quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else 0.0
