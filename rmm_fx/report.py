"""What the pass did to each layer, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rmm_fx.sketches.table import EXACT


class RMMWarning(UserWarning):
    """Something that was asked for did not happen: a rule, a budget, or any sketching at all."""


class Reason(enum.StrEnum):
    """Why a layer's gradient is exact, or its input is still saved; and what to do about it."""

    POLICY = "the policy says exact"
    RATIO_ONE = "ratio is 1"
    FEW_ROWS = "no more rows than min_rows; use a larger batch or lower min_rows"
    HEAD = "a vocabulary-sized output head; match it with a layers rule to sketch it"
    NO_GAIN = (
        "too small for a sketch to save time on this device; to force one, give "
        'sketch="importance" with a max_noise or a ratio'
    )
    NARROW = "its input is too narrow to gain from a sketch; name a sketch to force one"
    DATA_DEPENDENT = "its row count depends on the data"
    REPLICATED = "tensor-parallel ranks each hold a copy, and their gradients must agree"
    COMPLEX = "complex layers are not sketched"
    GROUPED = "grouped experts take only the importance sketch"
    EXPERTS = "batched and grouped experts are sampled only at a fixed ratio; give one"
    CUDA_GRAPHS = "a CUDA graph cannot wait for a number of rows; give a ratio to sample it"
    FROZEN = "frozen, so it has no weight gradient"
    NO_BATCH = "its input comes from parameters alone, as learned queries do, and not from a batch"
    MIXED_WEIGHT = "its weight is combined with an input before the matmul; make a mask a buffer"
    CONTROL_FLOW = "it is inside the body of a while_loop, cond, scan or map"
    NOT_FOUND = "no plain matmul gives its gradient (a custom op or autograd function, or not used)"
    NOT_REACHED = "not in a compiled graph: it is unused, or Dynamo skipped its code"
    INPUT_KEPT = "its input cannot be recomputed and is still saved; countsketch would free it"


class HeadReason(enum.StrEnum):
    """Why an output head's logits are held whole; and what to do about it."""

    OFF = "chunk_loss is off"
    RULE = "a layers rule asks to sketch it; leave the head out of that rule"
    NO_PARAMETER = "its weight is not an nn.Parameter"
    LOGITS_USED = "the compiled code reads its logits other than by one cross_entropy"
    NOT_UNDERSTOOD = (
        "its loss is not one cross_entropy with integer labels, or its logits or weight are changed "
        "in place, or its logits are returned transposed or in several forms"
    )
    CAP_ALONE = "its logits are soft-capped and the loss is outside the compiled code; pass labels"
    SMALL = "its logits are too small to gain, beside its weight"
    NOT_FOUND = (
        "it is no plain linear layer of a compiled graph: it is in a checkpoint or a custom "
        "function, or its weight is computed, quantised or split between ranks"
    )


@dataclass(frozen=True)
class HeadReport:
    """An output head. With no `reason`, its logits are computed whole only if they are read."""

    name: str
    shape: tuple[int, int]
    rows: int = 0
    chunk_rows: int = 0
    # Whether its cross-entropy is in the same graph.
    has_loss: bool = False
    reason: HeadReason | None = None

    def __str__(self) -> str:
        chunks = f"{self.chunk_rows} of {self.rows} rows at a time"
        if self.reason:
            return f"Head {self.name}: the logits are held, because {self.reason}"
        if self.has_loss:
            return f"Head {self.name}: the loss takes {chunks}"
        return (
            f"Head {self.name}: a later cross_entropy takes {chunks}; any other use holds them all"
        )


@dataclass(frozen=True)
class LayerReport:
    """One call of a linear layer. `shape` is (outputs, inputs); `flops` is the exact gradient's."""

    name: str
    shape: tuple[int, int]
    sketch: str = EXACT
    ratio: float = 1
    rows: int = 0
    rows_kept: int = 0
    bytes_freed: int = 0
    flops: int = 0
    reason: Reason | None = None
    # If this is set, each step chooses its rows: `ratio` is then 1, and `rows_kept` the most.
    max_noise: float | None = None

    @property
    def sketched(self) -> bool:
        return self.ratio > 1 or self.max_noise is not None


@dataclass(frozen=True)
class Recomputed:
    """A tensor that Inductor would save and that backward computes again."""

    name: str
    operation: str
    bytes_freed: int


@dataclass(frozen=True)
class Rounded:
    """A tensor that is saved in fewer bits. A mask has 1, and loses nothing."""

    name: str
    bits: int
    bytes_freed: int


@dataclass(frozen=True)
class Report:
    """The result of `explain`. Bytes are activations saved for backward, without parameters."""

    layers: tuple[LayerReport, ...] = ()
    recomputed: tuple[Recomputed, ...] = ()
    saved_bytes: int = 0
    inductor_saved_bytes: int = 0
    memory_budget: float | None = None
    # The predicted most that forward and backward take above the weights, gradients included.
    peak_bytes: int = 0
    heads: tuple[HeadReport, ...] = ()
    rounded: tuple[Rounded, ...] = ()

    @property
    def saved_share(self) -> float:
        return self.saved_bytes / self.inductor_saved_bytes if self.inductor_saved_bytes else 1.0

    @property
    def sketched_flops_share(self) -> float:
        """The share of the weight-gradient FLOPs that belongs to sketched layers."""
        total = sum(layer.flops for layer in self.layers)
        return sum(layer.flops for layer in self.layers if layer.sketched) / max(total, 1)

    @property
    def missed_budget(self) -> str | None:
        if self.memory_budget is None or self.saved_share <= self.memory_budget:
            return None
        lowest = -(-1000 * self.saved_bytes // max(self.inductor_saved_bytes, 1)) / 1000
        return (
            f"memory_budget={self.memory_budget} cannot be met: "
            f"the lowest that can is {lowest}, which is what was used. What is still saved cannot "
            "be recomputed, or only with a higher peak"
        )

    def __str__(self) -> str:
        rows = [
            (
                layer.name,
                f"{layer.shape[0]} x {layer.shape[1]}",
                layer.sketch,
                _rows_kept(layer),
                format_bytes(layer.bytes_freed) if layer.bytes_freed else "",
                layer.reason or "",
            )
            for layer in self.layers
        ]
        parts = [format_table(("layer", "shape", "sketch", "rows kept", "freed", "note"), rows)]
        if self.recomputed:
            again = [(t.name, t.operation, format_bytes(t.bytes_freed)) for t in self.recomputed]
            parts.append(format_table(("recomputed in", "operation", "freed"), again))
        parts.append("\n".join([*map(str, self.heads), *_roundings(self.rounded)]))
        parts.append(
            f"Sketched: {sum(layer.sketched for layer in self.layers)} of {len(self.layers)} "
            f"layers, {self.sketched_flops_share:.0%} of the weight-gradient FLOPs\n"
            f"Saved for backward: {format_bytes(self.saved_bytes)}, against Inductor's "
            f"{format_bytes(self.inductor_saved_bytes)} ({self.saved_share:.2f}x)\n"
            f"Predicted peak: {format_bytes(self.peak_bytes)} above the weights, gradients included"
        )
        return "\n\n".join(filter(None, [*parts, self.missed_budget]))


def _roundings(tensors: Sequence[Rounded]) -> Iterator[str]:
    for bits in sorted({tensor.bits for tensor in tensors}):
        freed = [tensor.bytes_freed for tensor in tensors if tensor.bits == bits]
        what = "Masks in 1 bit" if bits == 1 else f"Tensors in {bits} bits"
        yield f"{what}: {len(freed)}, which frees {format_bytes(sum(freed))}"


def _rows_kept(layer: LayerReport) -> str:
    if layer.max_noise is not None:
        return f"noise <= {layer.max_noise:g}"
    return f"{layer.rows_kept} / {layer.rows}" if layer.rows else ""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )
