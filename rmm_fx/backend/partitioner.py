"""The joint pass as a partitioner, for Inductor and for `functorch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import fx

from rmm_fx import _torch
from rmm_fx._torch import Graphs
from rmm_fx.backend import watch
from rmm_fx.backend.inputs import describe_inputs
from rmm_fx.backend.state import ModelState
from rmm_fx.passes import pipeline
from rmm_fx.passes.describe import GraphReport
from rmm_fx.passes.pipeline import Request
from rmm_fx.policy import PolicyLike, as_policy
from rmm_fx.sketches import meters


class Partitioner:
    """The pass for one graph. torch hashes its pickled state and `uuid()` into the cache key."""

    def __init__(self, request: Request, context: str) -> None:
        """`context` tells this graph and device from others that get the same request."""
        self._request = request
        self._key = hashlib.sha256(f"{source_hash()} {request!r} {context}".encode()).hexdigest()
        # Stays None for a graph with no backward pass, and on a cache hit.
        self.report: GraphReport | None = None

    def __call__(self, joint: fx.GraphModule, arguments: Any, **options: Any) -> Graphs:
        if not arguments:
            # The body of a higher-order operator, whose inputs are not the graph's.
            return _torch.min_cut(joint, arguments, **options)
        graphs, self.report = pipeline.run(joint, arguments, options, self._request)
        return graphs

    def uuid(self) -> str:
        return self._key

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "report": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # torch copies its config, and the report must come back to the original.
        return self


def partitioner(policy: PolicyLike = None) -> Callable[..., Graphs]:
    """The joint pass as a `partition_fn` for `functorch.compile.aot_module` and `aot_function`."""
    resolved, state = as_policy(policy), ModelState()

    def partition(joint: fx.GraphModule, arguments: Any, **options: Any) -> Graphs:
        values = _torch.real_tensors(arguments[0])
        inputs = describe_inputs(values, resolved)
        labelled = {
            at: dataclasses.replace(weight, label=meters.watch(values[at]))
            for at, weight in inputs.trainable.items()
        }
        request = Request.of(dataclasses.replace(inputs, trainable=labelled), resolved)
        graphs, report = pipeline.run(joint, arguments, options, request)
        watch.note_planned_shares([id(values[at]) for at in report.weights], report.report.layers)
        # This graph is the whole of a model, so there is no other to wait for.
        used = watch.record(resolved, report, values, request.inputs.governed, state)
        watch.judge(resolved, [used])
        return graphs

    return partition


@functools.cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def source_files() -> list[Path]:
    # `passes` may be a link, which a search of the package does not follow.
    folders = Path(__file__).parent.parent, Path(pipeline.__file__).parent
    return list(dict.fromkeys(path for folder in folders for path in sorted(folder.rglob("*.py"))))
