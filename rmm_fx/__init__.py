"""Train in less memory and less time: `torch.compile(model, backend="rmm")`."""

from rmm_fx.apply import apply
from rmm_fx.backend.partitioner import partitioner
from rmm_fx.diagnostics.calibration import calibrate
from rmm_fx.diagnostics.explanation import explain
from rmm_fx.diagnostics.noise import gradient_noise
from rmm_fx.diagnostics.shares import rows_kept
from rmm_fx.policy import Policy
from rmm_fx.report import HeadReason, Reason, Report, RMMWarning
from rmm_fx.sketches.table import register_sketch

__all__ = [
    "HeadReason",
    "Policy",
    "RMMWarning",
    "Reason",
    "Report",
    "apply",
    "calibrate",
    "explain",
    "gradient_noise",
    "partitioner",
    "register_sketch",
    "rows_kept",
]
