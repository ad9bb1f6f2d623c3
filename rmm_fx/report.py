"""What the pass did to each layer, and why."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rmm_fx.sketches.table import EXACT
from rmm_fx.tables import format_bytes, format_table, merge_blocks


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
        "its loss is not one cross_entropy with integer labels, or its logits or weight are "
        "changed in place, or its logits are returned transposed or in several forms"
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


@dataclass(frozen=True, order=True)
class Memory:
    """The bytes alive at one moment, above the weights. The rest of the total is working memory."""

    total: int = 0
    activations: int = 0
    gradients: int = 0

    def beside(self, activations: int, gradients: int) -> Memory:
        total = self.total + activations + gradients
        return Memory(total, self.activations + activations, self.gradients + gradients)


@dataclass(frozen=True)
class Report:
    """The result of `explain`. Bytes are activations saved for backward, without parameters."""

    layers: tuple[LayerReport, ...] = ()
    recomputed: tuple[Recomputed, ...] = ()
    saved_bytes: int = 0
    inductor_saved_bytes: int = 0
    memory_budget: float | None = None
    # The predicted most that forward and backward take.
    peak: Memory = Memory()
    inductor_peak_bytes: int = 0
    heads: tuple[HeadReport, ...] = ()
    rounded: tuple[Rounded, ...] = ()
    in_eval_mode: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.peak.total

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
        layers = merge_blocks(
            (
                (
                    layer.name,
                    f"{layer.shape[0]} x {layer.shape[1]}",
                    layer.sketch,
                    _rows_kept(layer),
                ),
                layer.bytes_freed,
                (layer.reason or "",),
            )
            for layer in self.layers
        )
        again = merge_blocks(((t.name, t.operation), t.bytes_freed, ()) for t in self.recomputed)
        parts = [
            self._summary(),
            _EVAL_MODE if self.in_eval_mode else None,
            self.missed_budget,
            "\n".join([*map(str, self.heads), *_roundings(self.rounded)]),
            format_table(("layer", "shape", "sketch", "rows kept", "freed", "note"), layers),
            format_table(("recomputed in", "operation", "freed"), again) if again else None,
        ]
        return "\n\n".join(filter(None, parts))

    def _summary(self) -> str:
        peak, theirs = self.peak, self.inductor_peak_bytes
        working = peak.total - peak.activations - peak.gradients
        return (
            f"Predicted peak: {format_bytes(peak.total)} above the weights, against Inductor's "
            f"{format_bytes(theirs)} ({peak.total / theirs if theirs else 1:.2f}x)\n"
            f"At that moment: {format_bytes(peak.activations)} of saved activations, "
            f"{format_bytes(peak.gradients)} of gradients, "
            f"{format_bytes(working)} of working memory\n"
            f"Saved for backward: {format_bytes(self.saved_bytes)}, against Inductor's "
            f"{format_bytes(self.inductor_saved_bytes)} ({self.saved_share:.2f}x)\n"
            f"Sketched: {sum(layer.sketched for layer in self.layers)} of {len(self.layers)} "
            f"layers, {self.sketched_flops_share:.0%} of the weight-gradient FLOPs"
        )


_EVAL_MODE = (
    "The model is in eval mode, where it has no dropout and no checkpointing. For the figures of "
    "training, call model.train() first"
)


def _roundings(tensors: Sequence[Rounded]) -> Iterator[str]:
    for bits in sorted({tensor.bits for tensor in tensors}):
        freed = [tensor.bytes_freed for tensor in tensors if tensor.bits == bits]
        what = "Masks in 1 bit" if bits == 1 else f"Tensors in {bits} bits"
        yield f"{what}: {len(freed)}, which frees {format_bytes(sum(freed))}"


def _rows_kept(layer: LayerReport) -> str:
    if layer.max_noise is not None:
        return f"noise <= {layer.max_noise:g}"
    return f"{layer.rows_kept} / {layer.rows}" if layer.rows else ""
