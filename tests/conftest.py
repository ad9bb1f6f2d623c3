import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.costs import pretend_that_sampling_pays
from tests.support.graphs import capture  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# These change torch for the whole process, and run only when asked for: see `.ci/simulated-gpu`.
collect_ignore = ["simulated"]

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_start(request, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    if not request.node.get_closest_marker("real_costs"):
        pretend_that_sampling_pays(monkeypatch)
