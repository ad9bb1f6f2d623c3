"""FX graphs and their operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from rmm_fx._torch.lookup import need

# The submodule through which an exported module checks its inputs.
EXPORT_CHECKS = "_guards_fn"


def flatten(tree: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves of nested containers, and a function that puts other leaves in their places."""
    leaves, spec = need("utils._pytree", "tree_flatten")(tree)
    return leaves, spec.unflatten


def operator_name(node: fx.Node) -> str:
    """`mm` for any overload of `aten.mm`, `ns::op` outside ATen and prims, else ""."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return "getitem" if node.target is operator.getitem else ""
    return node.target._schema.name.removeprefix("aten::").removeprefix("prims::")


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def eliminate_common_subexpressions(graph: fx.Graph) -> fx.Graph:
    return need("_functorch.compile_utils", "fx_graph_cse")(graph)


def sort_topologically(graph: fx.Graph) -> None:
    need("_inductor.pattern_matcher", "stable_topological_sort")(graph)


def trace(function: Callable[..., Any], arguments: Sequence[Any], fake: torch.Tensor) -> fx.Graph:
    """Trace tensor code on a joint graph's fake values, into the operators that Inductor takes."""
    functional = need("_subclasses.functional_tensor", "dispatch_functionalize")(
        function, need("_subclasses.functional_tensor", "FunctionalTensorMode")()
    )
    table = need("_inductor.decomposition", "select_decomp_table")()
    with (
        need("_guards", "detect_fake_mode")([fake]),
        need("_dispatch.python", "enable_python_dispatcher")(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        make_fx = need("fx.experimental.proxy_tensor", "make_fx")
        graph: fx.Graph = make_fx(lambda *values: functional(*values), table)(*arguments).graph
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return graph


def forget_tracer(module: fx.GraphModule) -> None:
    """Unpickling builds a module's tracer with no arguments, and that of export needs some."""
    module.graph._tracer_cls = module._tracer_cls = None
