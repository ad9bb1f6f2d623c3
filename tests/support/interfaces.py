"""The ways to run a model through the pass, and what comes back."""

import warnings

import torch
from functorch.compile import aot_module, nop

import rmm_fx
from rmm_fx import RMMWarning
from tests.support.models import randn

NOISY_SKETCHES = ["importance", "countsketch", "gaussian", "rademacher", "dct", "dft"]


def _for_tiny_models(options):
    """Under a noise limit they are too small to sample, so they get a ratio unless a test says."""
    ratio = {} if options.keys() & {"max_noise", "policy"} else {"ratio": 4}
    return {"min_rows": 8, **ratio, **options}


def rmm(model, dynamic=None, **options):
    return torch.compile(
        model,
        backend="rmm",
        dynamic=dynamic,
        options={"compiler": "aot_eager", **_for_tiny_models(options)},
    )


def through_functorch(model, dynamic=False, **policy):
    partition = rmm_fx.partitioner(rmm_fx.Policy(**_for_tiny_models(policy)))
    return aot_module(model, fw_compiler=nop, partition_fn=partition, dynamic=dynamic)


def through_apply(model, **policy):
    return rmm_fx.apply(torch.fx.symbolic_trace(model), rmm_fx.Policy(**_for_tiny_models(policy)))


def gradients(model, run, x, seed=None):
    """The output, and the gradients of its sum of squares, by name."""
    if seed is not None:
        torch.manual_seed(seed)
    model.zero_grad()
    x = x.detach().requires_grad_()
    output = run(x)
    output.float().square().sum().backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), "input": x.grad, **found}


def warnings_over_steps(model, run, lengths=(128, 128, 96)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in lengths:
            gradients(model, run, randn(rows, 16))
    return [str(item.message) for item in caught if item.category is RMMWarning]
