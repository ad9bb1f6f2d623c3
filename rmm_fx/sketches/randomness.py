"""Seeds, and random numbers that are a pure function of a seed.

Forward and backward must agree on `S`. Inductor's `rand` may give different numbers for one seed
in two kernels, so every draw here is integer arithmetic on a counter.
"""

from __future__ import annotations

import torch
from torch import Tensor, distributed

from rmm_fx import _torch
from rmm_fx.sketches.opaque import opaque_on_cpu

WORD = 2**32
_MASK = WORD - 1
# Both are below 2**31, so no product overflows int64, which C++ leaves undefined.
MIX_FACTORS = 0x21F0AAAD, 0x735A2D97


# About how many entries of each tensor of a batch go into the seed.
_CHECKED = 2**16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.library.custom_op("rmm_fx::seed", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def new_seed(batch: list[Tensor], advance: bool) -> Tensor:
    """A seed from the generator of the batch's device, different on each rank.

    A checksum of the batch goes in too: a program that seeds the generator at each step, or
    restores it, would otherwise make the same draw for ever.

    A graph with dropout moves the generator by itself, and passes `advance=False`: its masks are
    then the ones Inductor would draw. A reentrant checkpoint first runs forward without gradients
    and so without this draw; its replay must not shift later masks, and advances after backward.
    """
    device = batch[0].device

    def draw() -> Tensor:
        return torch.randint(2**62, (), device=device)

    if advance and _torch.in_reentrant_recompute():
        _torch.after_backward(draw)
        advance = False
    on_cpu = device.type == "cpu"
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    with torch.random.fork_rng(
        devices=[] if on_cpu else [device],
        device_type="cuda" if on_cpu else device.type,
        enabled=not advance and not capturing,
    ):
        seed = draw()
    if distributed.is_available() and distributed.is_initialized():
        seed += distributed.get_rank() * WORD
    for tensor in batch:
        bits = torch.atleast_1d(tensor).view(_INTEGERS[tensor.element_size()])
        seed += bits[..., :: max(bits.numel() // _CHECKED, 1)].sum()
    return seed


@torch.library.custom_op("rmm_fx::pinned_seed", mutates_args=())
def pinned_seed(batch: list[Tensor], advance: bool) -> Tensor:
    """`new_seed` for code that others may compile.

    No forward output needs a seed, so a partitioner would be free to draw it again in backward.
    """
    return new_seed(batch, advance)


@new_seed.register_fake
@pinned_seed.register_fake
def _(batch: list[Tensor], advance: bool) -> Tensor:
    return batch[0].new_empty((), dtype=torch.int64)


_torch.run_exactly_once(pinned_seed)


def seed_to_bytes(seed: Tensor) -> Tensor:
    """The form in which a seed is saved. A hook that casts it to any float type loses nothing."""
    return ((seed >> torch.arange(0, 64, 8, device=seed.device)) & 255).to(torch.uint8)


def seed_from_bytes(saved: Tensor) -> Tensor:
    return (saved.long() << torch.arange(0, 64, 8, device=saved.device)).sum()


def _mix(word: Tensor) -> Tensor:
    word = ((word ^ (word >> 16)) * MIX_FACTORS[0]) & _MASK
    word = ((word ^ (word >> 15)) * MIX_FACTORS[1]) & _MASK
    return word ^ (word >> 15)


def random_words(key: Tensor, counters: Tensor | int) -> Tensor:
    """A uniform integer in [0, 2**32) for each counter, fixed by the int64 scalar `key`."""
    low = _mix(key & _MASK)
    high = _mix(((key >> 32) + low) & _MASK)
    return _mix((_mix((counters + low) & _MASK) + high) & _MASK)


@opaque_on_cpu
def first_words(key: Tensor, count: int) -> Tensor:
    """`random_words` for the counters from 0 to `count` - 1."""
    return random_words(key, torch.arange(count, device=key.device))


@opaque_on_cpu
def key_of(seed: Tensor, stream: int) -> Tensor:
    """Inside a fused kernel, this constant would make each layer's kernel one more to compile."""
    return seed + stream


def signs_of(words: Tensor) -> Tensor:
    """-1.0 or 1.0 for each random word."""
    return (words >> 31).float() * 2 - 1
