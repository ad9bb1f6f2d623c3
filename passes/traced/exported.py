"""Make the copy of an exported module picklable, without letting it run in the wrong mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from torch import fx, nn

from rmm_fx import _torch
from rmm_fx._torch import operator_name


class ExportChecks(nn.Module):
    """Stands in for the input checks of `torch.export`, which are a local function.

    A pickled copy goes without those. Every copy refuses a mode that its graph cannot switch to.
    """

    # Tells FX not to drop the call, whose result nothing uses.
    _is_impure = True

    def __init__(self, check: Callable[..., None] | None, fixed_mode: bool | None) -> None:
        super().__init__()
        self.check, self.fixed_mode = check, fixed_mode

    def forward(self, *inputs: Any) -> None:
        if self.check is not None:
            self.check(*inputs)

    def train(self, mode: bool = True) -> Self:
        if self.fixed_mode not in (None, mode):
            raise NotImplementedError(
                "torch.export fixed this graph's dropout and batch norm in "
                f"{'training' if self.fixed_mode else 'evaluation'} mode. Switch and call the "
                "original model, which shares its parameters"
            )
        return super().train(mode)

    def __deepcopy__(self, memo: dict[int, Any]) -> ExportChecks:
        return ExportChecks(self.check, self.fixed_mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExportChecks, (None, self.fixed_mode)


def replace_export_checks(module: fx.GraphModule) -> None:
    _torch.forget_tracer(module)
    checks = getattr(module, _torch.EXPORT_CHECKS, None)
    if checks is None:
        return
    modes = set()
    for node in module.graph.nodes:
        if operator_name(node) == "dropout" and node.args[1]:
            modes.add(bool(node.args[2]))
        elif operator_name(node) == "batch_norm":
            modes.add(bool(node.args[5]))
    setattr(module, _torch.EXPORT_CHECKS, ExportChecks(checks.forward, max(modes, default=None)))
