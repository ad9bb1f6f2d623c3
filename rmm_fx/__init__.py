"""Train in less memory and less time: `torch.compile(model, backend="rmm")`."""

from rmm_fx.backend import partitioner
from rmm_fx.diagnostics.explanation import explain
from rmm_fx.policy import Policy
from rmm_fx.report import Reason, Report, RMMWarning
from rmm_fx.sketches.table import register_sketch
from rmm_fx.tracing import apply

__all__ = ["Policy", "RMMWarning", "Reason", "Report", "apply", "explain", "partitioner", "register_sketch"]
