"""Passes on the graph that Dynamo captured, before AOTAutograd differentiates it."""

from __future__ import annotations

from torch import fx

from rmm_fx.passes.captured.regions import inline_regions

PASSES = (inline_regions,)


def run(module: fx.GraphModule) -> None:
    """Each pass edits the graph in place, and keeps its inputs."""
    for step in PASSES:
        step(module)
