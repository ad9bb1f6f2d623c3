"""The tests' models are far too small for sampling to save time, so the tests pretend it does."""

import torch

from rmm_fx.backend import inputs, partitioner
from rmm_fx.passes import machine, payoff
from rmm_fx.passes.captured import choose_heads
from rmm_fx.sketches.live_rows import Payoff


def pretend_that_sampling_pays(monkeypatch):
    monkeypatch.setattr(payoff, "_payoff", lambda *_: Payoff())
    monkeypatch.setattr(payoff, "_LEAST_ROUNDED_BYTES", 0)
    # What is compiled under this pretence must not be found in the cache without it.
    monkeypatch.setattr(
        partitioner, "source_hash", lambda real=partitioner.source_hash: real() + "'"
    )
    if torch.cuda.is_available():
        monkeypatch.setattr(machine, "machine_for", lambda _: machine.Machine(1e9, 1e12, 0))


def pretend_that_chunks_pay(monkeypatch, rows=16):
    monkeypatch.setattr(inputs, "LARGE_VOCABULARY", 50)
    monkeypatch.setattr(choose_heads, "LEAST_BYTES", 0)
    monkeypatch.setattr(machine, "least_chunk_rows", lambda _: rows)
