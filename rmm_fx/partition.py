"""The joint pass as a partitioner, for Inductor and for `functorch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, distributed, fx, nn

from rmm_fx import _torch
from rmm_fx._torch import Graphs
from rmm_fx.names import Names, live_names
from rmm_fx.passes import pipeline
from rmm_fx.passes.pipeline import GraphReport
from rmm_fx.passes.plan import Parameters, Weight
from rmm_fx.policy import Policy
from rmm_fx.report import LayerReport, Reason, Recomputed, Report


def parameters_among(inputs: Sequence[Any], policy: Policy) -> Parameters:
    """The parameters among a graph's real inputs, with the policy resolved for each."""
    trainable = {
        index: value
        for index, value in enumerate(inputs)
        if isinstance(value, nn.Parameter) and value.requires_grad
    }
    several_ranks = distributed.is_available() and distributed.is_initialized()
    names = live_names() if policy.layers or several_ranks else Names(())
    # Tensor-parallel ranks share a batch, and nothing averages the gradients of an unsplit layer.
    parallel = several_ranks and (
        any(map(_splits, inputs))
        or any(map(_is_tensor_parallel, names.models_of(trainable.values())))
    )
    weights = {
        index: Weight(names.owners(value, policy), replicated=parallel and not _splits(value))
        for index, value in trainable.items()
    }
    frozen = [
        at
        for at, value in enumerate(inputs)
        if isinstance(value, nn.Parameter) and at not in weights
    ]
    return Parameters(weights, tuple(frozen))


def _splits(weight: Tensor) -> int:
    placements = getattr(weight, "placements", ())
    return sum(not (place.is_replicate() or place.is_partial()) for place in placements)


def _is_tensor_parallel(module: nn.Module, under_fsdp: bool = False) -> bool:
    """Whether any weight is split across ranks by something other than FSDP."""
    from torch.distributed.fsdp import FSDPModule

    under_fsdp |= isinstance(module, FSDPModule)
    return any(_splits(weight) > under_fsdp for weight in module.parameters(recurse=False)) or any(
        _is_tensor_parallel(child, under_fsdp) for child in module.children()
    )


@dataclass(frozen=True)
class Partitioner:
    """The pass for one graph. torch hashes its state and `uuid()` into the cache key."""

    parameters: Parameters
    memory_budget: float | None
    # Tells this graph from others, so that its report can be found again after a cache hit.
    graph_key: str

    def __call__(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
        graphs, report = pipeline.run(joint, inputs, self.parameters, self.memory_budget, options)
        path = self._report_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that share a cache write the same file at the same time.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(dataclasses.asdict(report), file)
        Path(file.name).replace(path)
        return graphs

    def uuid(self) -> str:
        return hashlib.sha256(f"{_source_hash()} {self!r}".encode()).hexdigest()

    def report(self) -> GraphReport | None:
        """None for a graph with no backward pass."""
        if not self._report_path().exists():
            return None
        data = json.loads(self._report_path().read_text())
        fields = data["report"]
        fields["layers"] = tuple(
            LayerReport(
                **{
                    **row,
                    "shape": tuple(row["shape"]),
                    "reason": row["reason"] and Reason(row["reason"]),
                }
            )
            for row in fields["layers"]
        )
        fields["recomputed"] = tuple(Recomputed(**row) for row in fields["recomputed"])
        return GraphReport(Report(**fields), tuple(data["weights"]))

    def _report_path(self) -> Path:
        return _torch.cache_directory() / "rmm_fx" / f"{self.uuid()}.json"


@functools.cache
def _source_hash() -> str:
    digest = hashlib.sha256()
    # `passes` may be a link, which a search of the package does not follow.
    for folder in (Path(__file__).parent, Path(pipeline.__file__).parent):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
