"""Whether a layer gains from counting its rows as it runs, and from how many rows on.

Padding and the rows' sizes are not known in advance. So what is bounded is the price of looking,
which is all that is lost if no row can be left out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from rmm_fx import _torch
from rmm_fx.passes import machine
from rmm_fx.passes.choose import Choice, Exact
from rmm_fx.report import Reason
from rmm_fx.sketches.limited import Limited
from rmm_fx.sketches.live_rows import Payoff

# The most that looking may take, as a share of the matmul. A draw nearly always finds rows to leave
# out, and a search for rows with no gradient often finds none.
_FOR_A_DRAW, _FOR_A_SEARCH = 0.12, 0.05
# The small operators that decide. On a GPU, their launches take about as long again.
_DRAW_SECONDS, _SEARCH_SECONDS = 3e-4, 1e-4
# A pass over a tensor costs about this share when it is fused with the kernel that writes it.
_FUSED = 0.5
# Storing a smaller tensor in fewer bits is not worth its kernels.
_LEAST_ROUNDED_BYTES = 2**20


def tuned(choice: Choice, rows: int, inputs: int, outputs: Sequence[int], like: Tensor) -> Choice:
    """A choice under a noise limit, for layers of these sizes and of `like`'s device and type."""
    sampled, stored = choice.with_input, choice.without_input
    if choice.named or not isinstance(sampled, Limited):
        return choice
    widths = inputs + sum(outputs)
    payoff = _payoff(like, rows, inputs * sum(outputs), widths, widths, _DRAW_SECONDS, _FOR_A_DRAW)
    if isinstance(stored, Limited) and rows * inputs * like.element_size() >= _LEAST_ROUNDED_BYTES:
        stored = dataclasses.replace(stored, payoff=payoff)
    else:
        stored = None
    with_input = dataclasses.replace(sampled, payoff=payoff) if payoff else Exact(Reason.NO_GAIN)
    return dataclasses.replace(choice, with_input=with_input, without_input=stored)


def is_worth_packing(mask: Tensor) -> bool:
    """A mask whose size varies may be large in the next batch."""
    size = _torch.upper_bound(mask.numel())
    return size is None or size >= _LEAST_ROUNDED_BYTES


def of_input_gradient(rows: int, inputs: int, outputs: int, like: Tensor) -> Payoff | None:
    """For leaving out the rows that have no gradient."""
    widths = inputs + outputs
    return _payoff(like, rows, inputs * outputs, outputs, widths, _SEARCH_SECONDS, _FOR_A_SEARCH)


def _payoff(
    like: Tensor, rows: int, weights: int, read: int, gathered: int, fixed: float, allowed: float
) -> Payoff | None:
    """Looking takes `fixed` seconds and reads `read` entries of each row."""
    if like.device.type == "mps":
        # The limit is solved in fp64, which that device lacks.
        return None
    device = machine.machine_for(like)
    fixed *= 2 if device.launch else 1
    matmul, entry = 2 * weights / device.flops, like.element_size() / device.bandwidth
    spare = allowed * matmul - _FUSED * read * entry
    if spare * rows <= fixed:
        return None
    return Payoff(math.floor(fixed / spare), matmul / (matmul + 2 * gathered * entry))
