"""Compile one graph that Dynamo captured."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rmm_fx import _torch, notices
from rmm_fx.backend import calls, late_outputs, reports, watch
from rmm_fx.backend.inputs import describe_inputs, guard_rules
from rmm_fx.backend.options import COMPILERS, Options, parse_options
from rmm_fx.backend.partitioner import Partitioner
from rmm_fx.passes import captured, machine
from rmm_fx.passes.captured import Captured
from rmm_fx.passes.describe import GraphReport
from rmm_fx.passes.describe_heads import with_heads
from rmm_fx.passes.pipeline import Request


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
    request, passes = prepare(graph, example_inputs, parsed)
    compiled, report = compile_and_report(graph, example_inputs, parsed, request, passes)
    weights = request.inputs.governed
    if weights and calls.current() is None:
        notices.warn(notices.HOOK_DID_NOT_RUN)
    # A frozen teacher or a loss function has nothing to sketch, and that is no news. Weights that
    # are plain tensors are another matter.
    plain_weights = not request.inputs.frozen and any(
        isinstance(value, Tensor) and value.is_leaf and value.requires_grad and value.dim() == 2
        for value in example_inputs
    )
    asked = request.memory_budget is not None or parsed.policy.rounds
    of_interest = weights or plain_weights or asked
    watched = watch.WatchedGraph(compiled, parsed.policy, report if of_interest else None, weights)
    cuda_graphs = parsed.inductor.get("triton.cudagraphs", _torch.captures_cuda_graphs())
    return late_outputs.wrapped(watched, example_inputs, request.inputs, passes, cuda_graphs)


def prepare(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options
) -> tuple[Request, Captured]:
    """Resolve the policy for a graph, guard it, and run the passes that precede AOTAutograd."""
    policy, passes = options.policy, Captured()
    values = _torch.real_tensors(example_inputs) if torch.is_grad_enabled() else []
    inputs = describe_inputs(values, policy)
    guard_rules(graph, values, inputs, policy)
    if _is_differentiated(values):
        passes = captured.run(graph, values, inputs, policy.chunk_loss)
    return Request.of(inputs, policy), passes


def compile_and_report(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    request: Request,
    passes: Captured,
) -> tuple[Callable[..., Any], GraphReport | None]:
    """The report is None for a graph with no backward pass and no head."""
    if captured.is_best_run_eagerly(graph.graph, example_inputs, request.inputs):
        return graph.forward, None
    compiled, report = _compile_and_plan(graph, example_inputs, options, request)
    return compiled, with_heads(report, passes.heads)


def _compile_and_plan(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options, request: Request
) -> tuple[Callable[..., Any], GraphReport | None]:
    partitioner = Partitioner(request, _context(graph, example_inputs, options))
    hits = _torch.cache_hits()
    compiled = compile_with(partitioner, graph, example_inputs, options)
    if _torch.cache_hits() > hits and _is_differentiated(example_inputs):
        if stored := reports.load(partitioner.uuid()):
            return compiled, stored
        with _torch.partitioning_again():
            compile_with(partitioner, graph, example_inputs, options)
    if partitioner.report and options.compiler == "inductor":
        reports.store(partitioner.uuid(), partitioner.report)
    return compiled, partitioner.report


def compile_with(
    partitioner: Any, graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    _torch.accept_as_partitioner(type(partitioner))
    config = {**options.inductor, "custom_partitioner_fn": partitioner}
    if options.policy.memory_budget is not None:
        # Or Inductor holds one block's largest dead buffers all through the next, for reuse.
        config.setdefault("allow_buffer_reuse", False)
    return COMPILERS[options.compiler](graph, example_inputs, config)


def _is_differentiated(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def _context(graph: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> str:
    """All else that a plan depends on. torch's own key lacks the device's speed."""
    devices = sorted({v.device for v in example_inputs if isinstance(v, Tensor)}, key=str)
    speeds = [
        machine.machine_for(torch.empty(0, dtype=dtype, device=device))
        for device in devices
        for dtype in (torch.float32, torch.bfloat16)
    ]
    return repr(
        (
            graph.print_readable(print_output=False, include_stride=True, include_device=True),
            [getattr(value, "requires_grad", None) for value in example_inputs],
            [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")],
            (torch.is_grad_enabled(), _torch.torch_memory_budget(), torch.__version__),
            (options.compiler, options.inductor.get("triton.cudagraphs"), speeds),
        )
    )
