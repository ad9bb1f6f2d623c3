"""Checks that a gradient is exact, or unbiased."""

import itertools

import torch
from torch import nn

from benchmarks.bias import LIMIT, bias_score, gather_evidence
from tests.support.interfaces import (
    gradients,
)
from tests.support.models import (
    weights_of,
)


def assert_all_unbiased(pairs, draws):
    """`pairs` yields drawn and exact gradients by name: `draws` of them, and more as needed.

    This also fails if the draws are too noisy to show a scale that is 3% off (5% in bf16).
    """
    evidence = gather_evidence(pairs, draws)
    faults = [f"{name} is {found.fault}" for name, found in evidence.items() if found.fault]
    assert not faults, "\n".join(faults)


def assert_unbiased(samples, exact, draws=60):
    """`samples` is all the draws, or a function that makes one and is called as often as needed."""
    if callable(samples):
        stream = (samples() for _ in itertools.count())
    else:
        stream = list(samples)
        draws = len(stream)
    assert_all_unbiased((({"it": sample}, {"it": exact}) for sample in stream), draws)


def close(a, b):
    """Equal but for the rounding of `b`'s type."""
    return bias_score(a[None], b) < LIMIT


def varies(samples):
    """Two draws from a few hundred rows are the same about once in a hundred, so look at four."""
    return not all(close(sample, samples[0]) for sample in samples[1:4])


def noisy_names(model, run, x, reference=None):
    """Which of the results differ from eager's."""
    exact, found = gradients(model, reference or model, x), gradients(model, run, x)
    return {name for name in exact if not close(found[name], exact[name])}


def assert_sketches(model, run, x, expected, draws=100, reference=None, autocast=None, read=None):
    """The `expected` gradients are unbiased and drawn anew each step; all the others are exact.

    `autocast` is a type to run both sides in, and `read` turns each result into a plain tensor.
    A `reference` that is a module may be a copy of `model`.
    """
    reference = reference or model
    owner = reference if _is_a_copy(reference, model) else model
    if autocast:
        run, reference = (torch.autocast(x.device.type, autocast)(f) for f in (run, reference))
    exact = gradients(owner, reference, x)
    exact = {name: value.to(autocast or value.dtype) for name, value in exact.items()}
    assert set(expected) <= set(exact)

    def draw():
        found = gradients(model, run, x)
        return {name: read(found[name]) for name in exact} if read else found

    first = [draw() for _ in range(4)]
    for name, wanted in exact.items():
        column = [sample[name] for sample in first]
        if name in expected:
            assert varies(column), f"{name} does not vary"
        else:
            assert close(column[0], wanted), f"{name} is not exact"
            assert not varies(column), f"{name} varies"
    samples = itertools.chain(first, (draw() for _ in itertools.count()))
    noisy = {name: wanted for name, wanted in exact.items() if name in expected}
    if noisy:
        assert_all_unbiased(((sample, noisy) for sample in samples), draws)


def _is_a_copy(reference, model):
    return isinstance(reference, nn.Module) and not {*reference.parameters()} & {
        *model.parameters()
    }


def assert_right_under_dropout(model, run, reference, x):
    """With equal seeds the masks are equal, so all but the weights' gradients must be."""
    weights = weights_of(model)

    def pair(seed):
        exact, found = gradients(model, reference, x, seed), gradients(model, run, x, seed)
        for name in exact.keys() - weights if seed < 40 else ():
            assert close(found[name], exact[name]), f"{name} is not exact"
        return found, {name: exact[name] for name in weights}

    first = [pair(seed) for seed in range(4)]
    for name in weights:
        assert not all(close(found[name], exact[name]) for found, exact in first), (
            f"{name} is not sketched"
        )
        assert varies([found[name] - exact[name] for found, exact in first]), name
    assert_all_unbiased(itertools.chain(first, map(pair, itertools.count(4))), 40)
