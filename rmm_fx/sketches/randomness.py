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


@torch.library.custom_op("rmm_fx::seed", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def new_seed(device: torch.device, advance: bool) -> Tensor:
    """A seed from the device's generator, different on each rank.

    A graph with dropout moves the generator by itself, and passes `advance=False`: its masks are
    then the ones Inductor would draw. A reentrant checkpoint first runs forward without gradients
    and so without this draw; its replay must not shift later masks, and advances after backward.
    """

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
    return seed


@torch.library.custom_op("rmm_fx::pinned_seed", mutates_args=())
def pinned_seed(device: torch.device, advance: bool) -> Tensor:
    """`new_seed` for code that others may compile.

    No forward output needs a seed, so a partitioner would be free to draw it again in backward.
    """
    return new_seed(device, advance)


@new_seed.register_fake
@pinned_seed.register_fake
def _(device: torch.device, advance: bool) -> Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


_torch.run_exactly_once(pinned_seed)


def _mix(word: Tensor) -> Tensor:
    # Both factors are below 2**31, so no product overflows int64, which C++ leaves undefined.
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _MASK
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _MASK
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


def signs_of(words: Tensor) -> Tensor:
    """-1.0 or 1.0 for each random word."""
    return (words >> 31).float() * 2 - 1
