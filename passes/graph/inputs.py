"""What the caller knows of a compiled function's inputs, and the joint graph does not show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from rmm_fx.names import Owner


@dataclass(frozen=True)
class Weight:
    """A trainable input. It has no owners if there are rules and no module holds it."""

    owners: tuple[Owner, ...]
    # Whether tensor-parallel ranks each hold a copy of it.
    replicated: bool = False
    # Its label in `sketches.meters`, if that is not its position among the inputs.
    label: int | None = None


@dataclass(frozen=True)
class Inputs:
    """By position among the compiled function's inputs. Any other tensor is part of the batch."""

    trainable: Mapping[int, Weight]
    frozen: tuple[int, ...] = ()
    # Other tensors that a module holds.
    buffers: tuple[int, ...] = ()
    # The sizes of the model's embeddings, which may be in other graphs.
    vocabularies: tuple[int, ...] = ()
    # With a budget: the parameters of the rest of the model, as a multiple of this graph's.
    other_graphs: float = 0
    # Whether FSDP may free the parameters once the graph has run.
    sharded: bool = False
    # The policy's own `bits`, and those of each matrix where rules give any.
    bits: int | None = None
    bits_by_weight: Mapping[int, int | None] = field(default_factory=dict)

    @property
    def governed(self) -> list[int]:
        """The parameters that the policy has a say on."""
        return sorted({*self.trainable, *self.bits_by_weight})
