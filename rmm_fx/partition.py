"""The joint pass as a partitioner, for Inductor and for `functorch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx, nn

from rmm_fx import _torch
from rmm_fx._torch import Graphs
from rmm_fx.names import names_for
from rmm_fx.passes import pipeline
from rmm_fx.passes.pipeline import GraphReport
from rmm_fx.passes.plan import Weight
from rmm_fx.policy import Policy
from rmm_fx.report import LayerReport, Reason, Recomputed, Report


def trainable_weights(inputs: Sequence[Any], policy: Policy) -> dict[int, Weight]:
    """The policy, resolved for each trainable parameter among a graph's real inputs."""
    names = names_for(policy)
    # Where some weights are split across ranks, the ranks share a batch and nothing averages the
    # gradients of the others.
    split = [
        any(place.is_shard() for place in getattr(value, "placements", ())) for value in inputs
    ]
    parallel = any(split)
    return {
        index: Weight(names.owners(value, policy), replicated=parallel and not split[index])
        for index, value in enumerate(inputs)
        if isinstance(value, nn.Parameter) and value.requires_grad
    }


@dataclass(frozen=True)
class Partitioner:
    """The pass for one graph. torch hashes its state and its `uuid()` into the compile cache's key."""

    weights: Mapping[int, Weight]
    memory_budget: float | None
    # Tells this graph from others, so that its report can be found again after a cache hit.
    graph_key: str

    def __call__(self, joint: fx.GraphModule, inputs: Any, **options: Any) -> Graphs:
        graphs, report = pipeline.run(joint, inputs, self.weights, self.memory_budget, options)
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
    package = Path(__file__).parent
    for folder in (package, package / "sketches", Path(pipeline.__file__).parent):
        for path in sorted(folder.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
