"""An H100 for a machine that has none. It needs a CUDA build of torch, and no driver.

Inductor generates its real GPU code, which then runs on fake tensors: these have a shape and a
device but no memory. A `Recorder` notes what that code allocates and launches. An `Interpreter`
works out its values on the CPU.

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.empty(8, 2048, dtype=torch.long, device="meta")
    step = simulated.simulate(Workload(model, {"input_ids": ids, "labels": ids}), "rmm:ratio=4")
    print(step.peak_bytes, len(step.launches), step.seconds)

The stand-ins for the driver stay for the life of the process, so give the simulation its own.
"""

from benchmarks.simulated.device import NAME, Device, to_device
from benchmarks.simulated.driver import UnavailableError, check, install
from benchmarks.simulated.interpreter import Interpreter
from benchmarks.simulated.recorder import Launch, Recorder
from benchmarks.simulated.step import Step, placed, simulate

__all__ = [
    "NAME",
    "Device",
    "Interpreter",
    "Launch",
    "Recorder",
    "Step",
    "UnavailableError",
    "check",
    "install",
    "placed",
    "simulate",
    "to_device",
]
