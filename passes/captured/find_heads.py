"""Find the linear layers of Dynamo's graph whose logits need never be held. Read-only.

From each linear layer, this follows the calls that `Logits` can take over: views, casts, scales, a
cap, a bias, and the sum with another such layer. They must end in one cross-entropy, in one output
of the graph, or in both.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional

from rmm_fx import _torch
from rmm_fx._torch import example_value
from rmm_fx.operators import views
from rmm_fx.operators.lazy import LazyTensor
from rmm_fx.operators.logits import CrossEntropy
from rmm_fx.operators.views import Call

_QUERIES = {"size", "dim", "numel"}
_FLIPS = {
    ("t",),
    ("getattr", "T"),
    ("getattr", "mT"),
    ("transpose", 0, 1),
    ("transpose", 1, 0),
}


class Kind(enum.Enum):
    LINEAR = enum.auto()
    # An input of the graph that is the late logits of an earlier graph.
    LATE = enum.auto()
    VIEW = enum.auto()
    DETACH = enum.auto()
    TIMES = enum.auto()
    OVER = enum.auto()
    TANH = enum.auto()
    BIAS = enum.auto()
    SUM = enum.auto()


@dataclass(frozen=True)
class Term:
    """`hidden @ weight.T + bias`. The weight is an input of the graph, or that transposed."""

    node: Node
    hidden: Node
    weight: Node
    transposed: bool
    bias: Node | None

    @property
    def shape(self) -> tuple[int, int]:
        """(classes, width)"""
        rows, columns = map(_torch.hint, example_value(self.weight).shape)
        return (columns, rows) if self.transposed else (rows, columns)


@dataclass(frozen=True)
class Step:
    """How a node's logits come from those of its `parents`."""

    kind: Kind
    parents: tuple[Node, ...] = ()
    operand: Any = None
    # Widest first.
    terms: tuple[Term, ...] = ()
    class_dim: int = -1
    capped: bool = False
    detached: bool = False


@dataclass
class Head:
    """Nodes that hold logits, in the graph's order, and all the other nodes that read them."""

    steps: dict[Node, Step] = field(default_factory=dict)
    losses: list[Node] = field(default_factory=list)
    # Nodes that ask only for a size.
    queries: list[Node] = field(default_factory=list)
    others: list[Node] = field(default_factory=list)
    # The steps that the graph returns.
    returned: list[Node] = field(default_factory=list)

    @property
    def terms(self) -> tuple[Term, ...]:
        return max((step.terms for step in self.steps.values()), key=len)

    @property
    def is_understood(self) -> bool:
        """Whether nothing needs the logits in memory."""
        if self.others or len(self.losses) > 1 or len(self.returned) > 1:
            return False
        # A change in place also changes every other view of the same memory.
        for node, step in self.steps.items():
            if _is_in_place(node) and not self._is_the_only_reader(step):
                return False
        late = any(step.kind is Kind.LATE for step in self.steps.values())
        if late and any(step.kind not in (Kind.LATE, Kind.VIEW) for step in self.steps.values()):
            return False
        if any(_torch.version(example_value(term.weight)) for term in self.terms):
            return False
        return all(map(self._is_plain, self.losses)) and all(map(self._is_in_order, self.returned))

    def _is_in_order(self, node: Node) -> bool:
        """Late logits are contiguous, and must allow every view that these do."""
        value = example_value(node)
        layout = zip(value.shape, value.stride(), strict=True)
        strides = [_torch.hint(stride) for size, stride in layout if _torch.hint(size) > 1]
        return self.steps[node].class_dim == -1 and strides == sorted(strides, reverse=True)

    def _is_the_only_reader(self, step: Step) -> bool:
        return all(
            len(parent.users.keys() - self.queries) == 1
            and self._is_the_only_reader(self.steps[parent])
            for parent in step.parents
        )

    def _is_plain(self, loss: Node) -> bool:
        call = loss_call(loss)
        step = self.steps.get(call.input)
        return (
            step is not None
            and not step.detached
            and example_value(loss).requires_grad
            and views.is_plain_loss(CrossEntropy(*example_value(tuple(call))), step.class_dim)
        )


def loss_call(node: Node) -> CrossEntropy:
    return CrossEntropy(*node.args, **node.kwargs)  # type: ignore[arg-type]


def find_heads(graph: fx.Graph) -> list[Head]:
    """What becomes of the result of every linear layer, whether or not it is understood."""
    steps: dict[Node, Step] = {}
    heads: dict[Node, Head] = {}
    for node in graph.nodes:
        step = _source(node) or _step(node, steps)
        if step is not None:
            steps[node] = step
            heads[node] = head = heads[step.parents[0]] if step.parents else Head()
            for parent in step.parents[1:]:
                head.steps |= heads[parent].steps
                heads |= dict.fromkeys(heads[parent].steps, head)
            head.steps[node] = step
    found = list({id(head): head for head in heads.values()}.values())
    for head in found:
        head.steps = dict(sorted(head.steps.items(), key=lambda item: item[0]))
        for node, user in _readers(head):
            if user.op == "output":
                head.returned.append(node)
            elif user.target is functional.cross_entropy:
                head.losses.append(user)
            else:
                (head.queries if _name(user) in _QUERIES else head.others).append(user)
    return found


def _readers(head: Head) -> Iterator[tuple[Node, Node]]:
    return ((node, user) for node in head.steps for user in node.users if user not in head.steps)


def call_of(node: Node) -> Call:
    return Call(_name(node), node.args[1:], node.kwargs)


def _name(node: Node) -> str:
    """A user's own function could have any name, so only torch's and Python's count."""
    module = getattr(node.target, "__module__", None) or "torch"
    known = module.partition(".")[0] in ("torch", "_operator", "builtins")
    return views.bare_name(node.target) if node.op.startswith("call_") and known else ""


def _is_in_place(node: Node) -> bool:
    return _name(node) in ("iadd", "imul", "itruediv") or _name(node).endswith("_")


def _source(node: Node) -> Step | None:
    value, name = example_value(node), _name(node)
    if node.op == "placeholder":
        return Step(Kind.LATE) if isinstance(value, LazyTensor) and value.stays_lazy() else None
    if name not in ("linear", "matmul", "mm") or not _is_float(value) or not value.requires_grad:
        return None
    given = dict(zip(("input", "weight", "bias"), node.args, strict=False)) | node.kwargs
    hidden, weight, bias = (given.pop(key, None) for key in ("input", "weight", "bias"))
    if given or not isinstance(hidden, Node) or not isinstance(weight, Node):
        return None
    transposed = name != "linear"
    while weight.op != "placeholder":
        flips = (_name(weight), *weight.args[1:]) in _FLIPS if _is_simple(weight) else False
        same = example_value(weight).requires_grad == _requires_grad(weight.args[:1])
        if not same or not (flips or _is_harmless_cast(weight, value.dtype)):
            return None
        weight, transposed = weight.args[0], transposed != flips
        assert isinstance(weight, Node)
    x, w, b = example_value((hidden, weight, bias))
    fits = _is_float(x) and _is_float(w) and w.dim() == 2 <= x.dim() and w.device == value.device
    if not fits or not (b is None or (_is_float(b) and b.shape == (value.shape[-1],))):
        return None
    assert bias is None or isinstance(bias, Node)
    return Step(Kind.LINEAR, terms=(Term(node, hidden, weight, transposed, bias),))


def _is_harmless_cast(node: Node, product_type: torch.dtype) -> bool:
    """It loses nothing that the matmul would not."""
    if _name(node) not in views.CASTS:
        return False
    before, after = example_value(node.args[0]), example_value(node)
    widens = _is_float(before) and after.dtype.itemsize > before.dtype.itemsize
    return _is_float(before) and (widens or after.dtype in (before.dtype, product_type))


def _is_simple(node: Node) -> bool:
    return not node.kwargs and all(isinstance(item, int | str) for item in node.args[1:])


def _requires_grad(nodes: Any) -> bool:
    return any(getattr(value, "requires_grad", False) for value in example_value(nodes))


def _is_float(value: Any) -> bool:
    return _torch.is_plain(value) and value.is_floating_point() and value.element_size() > 1


def _step(node: Node, steps: dict[Node, Step]) -> Step | None:
    parents = [argument for argument in node.all_input_nodes if argument in steps]
    if not parents or not isinstance(after := example_value(node), Tensor) or not node.args:
        return None
    name, args = _name(node).removesuffix("_"), list(node.args)
    name = {"iadd": "add", "imul": "mul", "itruediv": "div", "truediv": "div"}.get(name, name)
    if name in ("add", "mul") and len(args) == 2 and args[0] not in parents:
        args.reverse()
    first, *rest = args
    if not isinstance(first, Node) or first not in steps or (len(parents) > 1 and name != "add"):
        return None
    last, before = steps[first], example_value(first)

    def then(kind: Kind, operand: Any = None, **changes: Any) -> Step:
        return replace(last, kind=kind, parents=tuple(parents), operand=operand, **changes)

    if name == "detach" and not _is_in_place(node):
        return then(Kind.DETACH, detached=True)
    # This finds a call under `no_grad`.
    if after.requires_grad == last.detached:
        return None
    if name in views.NAMES and not _is_in_place(node):
        call = Call(name, *example_value((rest, node.kwargs)))
        dim = views.class_dim_after(call, before, after, last.class_dim)
        return None if dim is None else then(Kind.VIEW, class_dim=dim)
    if node.kwargs or last.class_dim != -1 or last.detached or not _same_shape(before, after):
        return None
    if name == "tanh" and not rest and not last.capped:
        return then(Kind.TANH, capped=True)
    if len(rest) != 1:
        return None
    (other,), (value,) = rest, example_value(rest)
    if name in ("mul", "div") and _is_scale(value, last.capped):
        return then(Kind.TIMES if name == "mul" else Kind.OVER, other)
    if name != "add" or last.capped or not _is_float(value):
        return None
    if len(parents) == 2:
        second = steps[parents[1]] if parents[0] is first else steps[parents[0]]
        if second.capped or second.detached or second.class_dim != -1 or not second.terms:
            return None
        terms = sorted((*last.terms, *second.terms), key=lambda term: -term.shape[1])
        return then(Kind.SUM, terms=tuple(terms)) if _same_shape(value, after) else None
    sizes = [_torch.known(size == 1) for size in value.shape[:-1]]
    is_bias = value.dim() and all(sizes) and _torch.known(value.shape[-1] == after.shape[-1])
    return then(Kind.BIAS, other) if is_bias and other is not first else None


def _same_shape(a: Tensor, b: Tensor) -> bool:
    same = [_torch.known(x == y) for x, y in zip(a.shape, b.shape, strict=False)]
    return a.dim() == b.dim() and all(same)


def _is_scale(value: Any, capped: bool) -> bool:
    """A cap gets no gradient."""
    if isinstance(value, Tensor):
        return _is_float(value) and not value.dim() and not (capped and value.requires_grad)
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)
