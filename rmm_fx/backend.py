"""The `torch.compile` backend, and its counterpart for `functorch.compile`."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rmm_fx import _torch, watch
from rmm_fx._torch import Graphs
from rmm_fx.names import Owner, live_names
from rmm_fx.options import COMPILERS, Options, parse_options
from rmm_fx.partition import Partitioner, parameters_among
from rmm_fx.passes import pipeline
from rmm_fx.policy import Policy, PolicyLike, as_policy
from rmm_fx.sketches.sampled import uses_triton


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """What Dynamo calls for each graph that it captures. `name` only labels a region in traces."""
    parsed = parse_options(mode, options)
    partitioner = partitioner_for(graph, example_inputs, parsed)
    compiled = compile_with(partitioner, graph, example_inputs, parsed)
    weights = list(partitioner.parameters.trainable)
    # A frozen teacher or a loss function has nothing to sketch, and that is no news. Weights that
    # are plain tensors are another matter.
    plain_weights = not partitioner.parameters.frozen and any(
        isinstance(value, Tensor) and value.is_leaf and value.requires_grad and value.dim() == 2
        for value in example_inputs
    )
    of_interest = weights or plain_weights or parsed.policy.memory_budget is not None
    return watch.WatchedGraph(
        compiled, parsed.policy, partitioner.report() if of_interest else None, weights
    )


def partitioner_for(graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Partitioner:
    """Resolve the policy for a Dynamo graph, and make sure that it serves only layers alike."""
    real = _torch.real_tensors(inputs)
    policy = options.policy
    parameters = parameters_among(real if torch.is_grad_enabled() else (), policy)
    if policy.layers:
        resolver = _Resolver(policy)
        placeholders = graph.graph.find_nodes(op="placeholder")
        for index, weight in parameters.trainable.items():
            if real[index].dim() > 1:
                check = resolver.same_as(weight.owners)
                _torch.guard_input(
                    placeholders[index], check, "rmm-fx: the same layers rule applies"
                )
    context = (
        graph.print_readable(print_output=False, include_stride=True, include_device=True),
        [getattr(value, "requires_grad", None) for value in inputs],
        [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")],
        (
            torch.is_grad_enabled(),
            _torch.torch_memory_budget(),
            options.compiler,
            torch.__version__,
        ),
        torch.backends.cuda.matmul.fp32_precision,
        uses_triton(),
    )
    return Partitioner(
        parameters, policy.memory_budget, hashlib.sha256(repr(context).encode()).hexdigest()
    )


def compile_with(
    partitioner: Any, graph: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    _torch.accept_as_partitioner(type(partitioner))
    config = {**options.inductor, "custom_partitioner_fn": partitioner}
    if options.policy.memory_budget is not None:
        # Or Inductor holds one block's largest dead buffers all through the next, for reuse.
        config.setdefault("allow_buffer_reuse", False)
    return COMPILERS[options.compiler](graph, inputs, config)


class _Resolver:
    """Dynamo reuses one graph for every block of a model. This tells it when the rules differ."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._known: dict[int, tuple[weakref.ref[Tensor], list[Any]]] = {}

    def same_as(self, owners: tuple[Owner, ...]) -> Callable[[Tensor], bool]:
        expected = _unnamed(owners)
        return lambda weight: self._resolve(weight) == expected

    def _resolve(self, weight: Tensor) -> list[Any]:
        entry = self._known.get(id(weight))
        if entry is None or entry[0]() is not weight:
            self._learn(weight)
        return self._known[id(weight)][1]

    def _learn(self, weight: Tensor) -> None:
        names = live_names([weight])
        family = [p for model in names.models_of([weight]) for p in model.parameters()]
        unknown = [p for p in family if id(p) not in self._known]
        for parameter in (weight, *unknown):
            owners = _unnamed(names.owners(parameter, self._policy))
            self._known[id(parameter)] = weakref.ref(parameter), owners


def _unnamed(owners: tuple[Owner, ...]) -> list[Any]:
    return [(owner.settings, owner.by_rule) for owner in owners]


def partitioner(policy: PolicyLike = None) -> Callable[..., Graphs]:
    """The joint pass as a `partition_fn` for `functorch.compile.aot_module` and `aot_function`."""
    resolved = as_policy(policy)

    def partition(joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Graphs:
        real = _torch.real_tensors(joint_inputs[0])
        parameters = parameters_among(real, resolved)
        graphs, result = pipeline.run(
            joint, joint_inputs, parameters, resolved.memory_budget, options
        )
        watch.check_now(resolved, result, real, list(parameters.trainable))
        return graphs

    return partition
