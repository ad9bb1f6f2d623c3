"""Linear layers that share an input and a sketch, for eager autograd."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rmm_fx import _torch
from rmm_fx.passes import payoff
from rmm_fx.passes.choose import Choice, Exact, Gradient
from rmm_fx.passes.traced.calls import is_hooked
from rmm_fx.passes.traced.producers import Rebuild
from rmm_fx.policy import Policy
from rmm_fx.report import Reason, RMMWarning
from rmm_fx.sketches import meters
from rmm_fx.sketches.basis import Summary
from rmm_fx.sketches.estimator import Estimator, TakeRows
from rmm_fx.sketches.live_rows import input_gradient
from rmm_fx.sketches.randomness import pinned_seed, seed_from_bytes, seed_to_bytes
from rmm_fx.sketches.sizes import peaks


class SketchedLinears(nn.Module):
    """Stands in for the calls of a `plan.Group`, and gives their outputs in order.

    It holds no tensors and no modules, so it adds nothing to a state dict.
    """

    def __init__(
        self,
        policy: Policy,
        choice: Choice,
        stream: int,
        transposed: tuple[bool, ...],
        branches: tuple[tuple[int, ...], ...],
        held: bool,
        rebuild: Rebuild | None,
    ) -> None:
        super().__init__()
        self.policy, self.choice, self.stream = policy, choice, stream
        self.transposed, self.branches = transposed, branches
        self.held, self.rebuild = held, rebuild

    @property
    def gradient(self) -> Gradient:
        """For a batch that is large enough."""
        return self.choice.without_input or self.choice.with_input

    def extra_repr(self) -> str:
        return repr(self.gradient)

    def forward(
        self,
        x: Tensor,
        parameters: tuple[tuple[Tensor, Tensor | None], ...],
        layers: tuple[nn.Module | None, ...],
        sources: tuple[Any, ...],
        between: tuple[nn.Module, ...],
    ) -> tuple[Tensor, ...]:
        """`parameters` and `layers` have each call's weight and bias, and its module if any.

        `sources` are what `rebuild` reads, and `between` the modules whose hooks could undo it.
        """
        weights = [
            w.T if flip else w for (w, _), flip in zip(parameters, self.transposed, strict=True)
        ]
        biases = [bias for _, bias in parameters]
        training = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        hooked = _any_hooked(layers)
        obstacle = _obstacle(x, weights, hooked) if training else None
        exact = isinstance(self.gradient, Exact)
        if obstacle and not exact and not torch.compiler.is_compiling():
            warnings.warn(f"rmm-fx: some layers stay exact: {obstacle}", RMMWarning, stacklevel=1)
        min_rows = 0 if isinstance(self.gradient, Exact) else self.gradient.rows.min_rows
        labels = (
            [] if torch.compiler.is_compiling() else [meters.watch(w, self) for w, _ in parameters]
        )
        if training and labels:
            rows = 0 if obstacle else x.numel() // max(x.shape[-1], 1)
            fixed = 0 if isinstance(self.gradient, Exact) else self.gradient.matmul_rows.kept(rows)
            meters.note(labels, fixed / rows if fixed else 1)
        if obstacle or not training or x.numel() <= min_rows * x.shape[-1]:
            return tuple(
                layer(x) if hooked and layer is not None else functional.linear(x, weight, bias)
                for layer, weight, bias in zip(layers, weights, biases, strict=True)
            )
        rebuilds = self.rebuild and self.rebuild.fits(sources, x) and not _any_hooked(between)
        return self._sketched(x, weights, biases, sources if rebuilds else (), labels)

    def _sketched(
        self,
        x: Tensor,
        weights: list[Tensor],
        biases: list[Any],
        sources: tuple[Any, ...],
        labels: list[int],
    ) -> tuple[Tensor, ...]:
        """With no `sources`, the input is not rebuilt."""
        rows, device = x.reshape(-1, x.shape[-1]), x.device.type
        seed = pinned_seed([rows.detach()], True)
        if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
            rows, weights = rows.to(dtype), [weight.to(dtype) for weight in weights]
            biases = [None if bias is None else bias.to(dtype) for bias in biases]
        # Autograd holds the input itself, not a copy that a reshape or a cast had to make.
        held = self.held and x.requires_grad and x.is_contiguous() and rows.dtype == x.dtype
        rebuild = self.rebuild if sources else None
        sizes = len(rows), rows.shape[1], [len(weight) for weight in weights]
        choice = payoff.tuned(self.choice, *sizes, rows)
        gradient, summary = choice.without_input or choice.with_input, {}
        skips_rows, outputs = choice.limited and not torch.compiler.is_compiling(), {}
        with torch.autocast(device, enabled=False):
            # A summary in forward pays only if it lets the input go.
            if not (isinstance(gradient, Exact) or held or (gradient.reads_rows and not sources)):
                summary = gradient.summarise(rows.detach(), seed, self.stream)
            saved: list[Tensor | None] = [seed_to_bytes(seed), *summary.values()]
            saved += [None if source is None else source.detach() for source in sources]
            # A node of autograd's for each branch, so that backward through one leaves the others.
            for branch in self.branches:
                own = [weights[index] for index in branch], [biases[index] for index in branch]
                if any(weight.requires_grad for weight in own[0]):
                    named = [labels[index] for index in branch if labels]
                    recipe = gradient, self.stream, rebuild, tuple(summary), skips_rows, named
                    results = _Linears.apply(recipe, len(branch), rows, *own[0], *own[1], *saved)
                else:
                    results = [functional.linear(rows, *pair) for pair in zip(*own, strict=True)]
                for index, result in zip(branch, results, strict=True):
                    outputs[index] = result.view(*x.shape[:-1], result.shape[-1])
        return tuple(outputs[index] for index in range(len(weights)))


def _any_hooked(modules: Sequence[nn.Module | None]) -> bool:
    """Asked at each call, since a hook may be added at any time."""
    return any(
        module is not None and (is_hooked(module) or _torch.has_global_hooks())
        for module in modules
    )


def _obstacle(x: Tensor, weights: list[Tensor], hooked: bool) -> str | None:
    """Why this call cannot be sketched, where the graph could not tell."""
    if hooked:
        return "they have hooks, or there is a hook on every module"
    if x.is_nested or any(tensor.layout != torch.strided for tensor in (x, *weights)):
        return "their input is jagged or sparse, or their weight is; use dense tensors"
    if x.dtype.is_complex:
        return Reason.COMPLEX.value
    if _torch.in_function_transform():
        return "they run under torch.func or forward-mode differentiation; use backward()"
    return None


class _Linears(torch.autograd.Function):
    """Takes a recipe, a count, the input, that many weights and biases, then what is to be saved.

    That is the seed, the summary, and the sources of a rebuild.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Any, count: int, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        _, _, rebuild, summary_keys, *_ = recipe
        weights, biases, saved = rest[:count], rest[count : 2 * count], rest[2 * count :]
        ctx.save_for_backward(*weights, *saved, *(() if rebuild or summary_keys else (x,)))
        ctx.recipe, ctx.input_count = recipe, len(rest)
        if not torch.compiler.is_compiling():
            # A layer whose output is not differentiated gets no gradient, rather than zeros.
            ctx.set_materialize_grads(False)
        return tuple(functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, stream, rebuild, summary_keys, skips_rows, labels = ctx.recipe
        count, tensors = len(output_grads), ctx.saved_tensors
        weights, seed, rest = tensors[:count], seed_from_bytes(tensors[count]), tensors[count + 1 :]
        summary = dict(zip(summary_keys, rest, strict=False))
        # The sources of a rebuild, or else the input, or nothing.
        stored = tuple(rest[len(summary) :])
        wants_input, *wanted = ctx.needs_input_grad[2:]
        ys = {index: y for index, y in enumerate(output_grads) if y is not None}
        trained = {index: y for index, y in ys.items() if wanted[index]}

        def take_rows(drawn: Tensor | slice) -> Tensor:
            rows = rebuild.rows(stored, drawn) if rebuild else stored[0][drawn]
            return rows.to(next(iter(ys.values())).dtype)

        weight_grads: dict[int, Tensor] = {}
        sums: dict[int, Tensor] = {}
        with torch.autocast(seed.device.type, enabled=False):
            with torch.no_grad():
                if trained and isinstance(gradient, Exact):
                    x = take_rows(slice(None))
                    weight_grads = {index: y.T @ x for index, y in trained.items()}
                elif trained:
                    summary = summary or gradient.summarise(stored[0], seed, stream)
                    weight_grads, sums = _estimate(
                        gradient, summary, trained, take_rows, seed, stream, labels
                    )
            input_grad = None
            for index, y in ys.items() if wants_input else ():
                input_grad = _plus_product(input_grad, y, weights[index], skips_rows)
        if torch.is_grad_enabled():
            # Under create_graph, the other gradients can be differentiated again; these cannot.
            sums = {}
            weight_grads = {i: _FirstOrder.apply(g, weights[i]) for i, g in weight_grads.items()}
        bias_grads = {
            index: sums[index].to(y.dtype, copy=True) if index in sums else y.sum(0)
            for index, y in ys.items()
            if wanted[count + index]
        }
        found = [grads.get(index) for grads in (weight_grads, bias_grads) for index in range(count)]
        return (None, None, input_grad, *found, *[None] * (ctx.input_count - 2 * count))


def _plus_product(total: Tensor | None, y: Tensor, weight: Tensor, skips_rows: bool) -> Tensor:
    """`total + y @ weight`. The operator that skips rows cannot be differentiated."""
    skips_rows &= not torch.is_grad_enabled()
    if skips_rows and (pays := payoff.of_input_gradient(len(y), weight.shape[1], len(weight), y)):
        product = input_gradient(y, weight, peaks(y), *pays)
        return product if total is None else total.add_(product)
    return y @ weight if total is None else total.addmm_(y, weight)


def _estimate(
    estimator: Estimator,
    summary: Summary,
    output_grads: dict[int, Tensor],
    take_rows: TakeRows,
    seed: Tensor,
    stream: int,
    labels: Sequence[int],
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Each layer's weight gradient; and its bias gradient, where that comes for free."""
    weight_grads: dict[int, Tensor] = {}
    sums: dict[int, Tensor] = {}
    indices = list(output_grads)
    most = int(min(estimator.most_layers, len(indices)))
    for start in range(0, len(indices), most):
        sharers = indices[start : start + most]
        ys = [output_grads[index] for index in sharers]
        named = [labels[index] for index in sharers if labels]
        factors = estimator.factorise(summary, ys, take_rows, seed, stream, named)
        sums.update(zip(sharers, factors.column_sums or (), strict=False))
        weight_grads.update(zip(sharers, factors.gradients, strict=True))
    return weight_grads, sums


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, weight: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "rmm-fx cannot differentiate a weight gradient, because the layer's input was not "
            'saved. Give the layers that need it sketch="exact"'
        )
