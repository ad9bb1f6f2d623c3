import pytest

from benchmarks import simulated
from rmm_fx.passes import machine


@pytest.fixture(scope="session", autouse=True)
def _stand_ins():
    try:
        simulated.install()
    except simulated.UnavailableError as error:
        pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)


@pytest.fixture
def interpreter():
    with simulated.Interpreter() as device:
        yield device


@pytest.fixture
def sketches_pay(monkeypatch):
    """Models that the interpreter can run are far too small for a sketch to save time on a GPU."""
    monkeypatch.setattr(machine, "machine_for", lambda _: machine.Machine(1e9, 1e12, 0))
