"""Look at what the pass plans for a model, and at the two graphs that it then cuts."""

from dataclasses import dataclass

import pytest
from torch import fx

from rmm_fx._torch import operator_name
from rmm_fx.passes import pipeline
from rmm_fx.passes.plan.decisions import Plan
from tests.support.interfaces import rmm


@dataclass(frozen=True)
class Captured:
    plan: Plan
    forward: fx.GraphModule
    backward: fx.GraphModule

    def treatments(self):
        """The class of each activation's treatment, by the name of its node."""
        return {node.name: type(how) for node, how in self.plan.treatments.items()}


def operators(graph):
    return [operator_name(node) for node in graph.graph.nodes if node.op == "call_function"]


@pytest.fixture
def capture(monkeypatch):
    """`capture(model, x, **options)` compiles a model of one graph, and runs its forward pass."""
    found = []

    def noting(function, part):
        def call(*arguments):
            result = function(*arguments)
            found.append(part(result))
            return result

        return call

    monkeypatch.setattr(pipeline, "survey", noting(pipeline.survey, lambda survey: survey.plan))
    monkeypatch.setattr(pipeline, "run", noting(pipeline.run, lambda result: result[0]))

    def run(model, x, **options):
        found.clear()
        rmm(model, **options)(x)
        plan, graphs = found
        return Captured(plan, *graphs)

    return run
