"""Linear layers that share an input and a sketch, for eager autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rmm_fx.passes.choose import Exact, Gradient
from rmm_fx.passes.traced.producers import Rebuild
from rmm_fx.policy import Policy
from rmm_fx.sketches.randomness import pinned_seed, seed_from_bytes, seed_to_bytes


class SketchedLinears(nn.Module):
    """Called with the input, the sources of `rebuild`, then each layer's weight and bias.

    It holds no tensors, so it adds nothing to a state dict.
    """

    def __init__(
        self,
        policy: Policy,
        gradient: Gradient,
        stream: int,
        transposed: tuple[bool, ...],
        held: bool,
        rebuild: Rebuild | None,
    ) -> None:
        super().__init__()
        self.gradient, self.stream, self.transposed = gradient, stream, transposed
        self.policy, self.held, self.rebuild = policy, held, rebuild

    def extra_repr(self) -> str:
        return repr(self.gradient)

    def forward(self, x: Tensor, sources: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        weights = [
            w.T if flip else w for w, flip in zip(tensors[::2], self.transposed, strict=True)
        ]
        biases = list(tensors[1::2])
        training = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        min_rows = 0 if isinstance(self.gradient, Exact) else self.gradient.rows.min_rows
        if not training or x.numel() <= min_rows * x.shape[-1]:
            return tuple(functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))

        rebuild = self.rebuild if self.rebuild and self.rebuild.fits(sources, x) else None
        sources = tuple(None if s is None else s.detach() for s in sources) if rebuild else ()
        rows = x.reshape(-1, x.shape[-1])
        operands = [rows, *weights, *biases]
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
            operands = [None if tensor is None else tensor.to(dtype) for tensor in operands]
        # Autograd holds the input itself, not a copy that a reshape or a cast had to make.
        held = self.held and x.requires_grad and x.is_contiguous() and operands[0].dtype == x.dtype
        seed = pinned_seed([rows.detach()], True)
        outputs = _Linears.apply(
            self.gradient, self.stream, held, rebuild, seed, *operands, *sources, len(weights)
        )
        return tuple(output.view(*x.shape[:-1], output.shape[-1]) for output in outputs)


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gradient: Gradient,
        stream: int,
        held: bool,
        rebuild: Rebuild | None,
        seed: Tensor,
        x: Tensor,
        *rest: Any,
    ) -> tuple[Tensor, ...]:
        count = rest[-1]
        weights, biases, sources = rest[:count], rest[count : 2 * count], rest[2 * count : -1]
        # A summary in forward pays only if it lets the input go.
        early = (
            not isinstance(gradient, Exact)
            and not held
            and (rebuild is not None or not gradient.reads_rows)
        )
        with torch.autocast(x.device.type, enabled=False):
            kept = (
                gradient.summarise(x, seed, stream)
                if early and not isinstance(gradient, Exact)
                else {}
            )
            outputs = tuple(
                functional.linear(x, *pair) for pair in zip(weights, biases, strict=True)
            )
        needed = sources if rebuild else () if early else (x,)
        ctx.save_for_backward(seed_to_bytes(seed), *weights, *kept.values(), *needed)
        ctx.plan = gradient, stream, rebuild, count, list(kept), len(sources)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        gradient, stream, rebuild, count, keys, source_count = ctx.plan
        seed, *saved = ctx.saved_tensors
        seed = seed_from_bytes(seed)
        weights, needed = saved[:count], tuple(saved[count + len(keys) :])
        kept = dict(zip(keys, saved[count:], strict=False))
        wants_input, *wanted = ctx.needs_input_grad[5:]
        dtype = output_grads[0].dtype

        def take_rows(drawn: Tensor | slice) -> Tensor:
            return (rebuild.rows(needed, drawn) if rebuild else needed[0][drawn]).to(dtype)

        weight_grads: list[Tensor | None] = [None] * count
        sums: dict[int, Tensor] = {}
        trained = [index for index in range(count) if wanted[index]]
        with torch.autocast(seed.device.type, enabled=False), torch.no_grad():
            if isinstance(gradient, Exact):
                x = take_rows(slice(None))
                for index in trained:
                    weight_grads[index] = output_grads[index].T @ x
            else:
                kept = kept or gradient.summarise(needed[0], seed, stream)
                most = min(gradient.most_layers, count)
                for start in range(0, len(trained), most):
                    sharers = trained[start : start + most]
                    ys = [output_grads[index] for index in sharers]
                    factors = gradient.factorise(kept, ys, take_rows, seed, stream)
                    sums.update(zip(sharers, factors.column_sums or (), strict=False))
                    for index, left in zip(sharers, factors.lefts, strict=True):
                        weight_grads[index] = left.T @ factors.right
        if torch.is_grad_enabled():
            # Under create_graph, the other gradients can be differentiated again; these cannot.
            sums.clear()
            weight_grads = [
                g if g is None else _FirstOrder.apply(g, w)
                for g, w in zip(weight_grads, weights, strict=True)
            ]
        with torch.autocast(seed.device.type, enabled=False):
            input_grad = output_grads[0] @ weights[0] if wants_input else None
            for y, weight in zip(output_grads[1:], weights[1:], strict=True):
                input_grad = None if input_grad is None else input_grad.addmm_(y, weight)
        bias_grads = [
            None
            if not wanted[count + index]
            else sums[index].to(dtype, copy=True)
            if index in sums
            else y.sum(0)
            for index, y in enumerate(output_grads)
        ]
        return (*[None] * 5, input_grad, *weight_grads, *bias_grads, *[None] * (source_count + 1))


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
