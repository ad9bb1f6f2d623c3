"""The GPU's code, run under Triton's interpreter, against the CPU path with the same seed."""

import pytest
import torch
import transformers
from torch import nn

from benchmarks import simulated
from rmm_fx.sketches import kernels, sampling
from tests.support import heads
from tests.support.costs import pretend_that_chunks_pay
from tests.support.interfaces import rmm, through_apply

pytestmark = pytest.mark.usefixtures("sketches_pay")
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=8,
            hidden_size=64,
            intermediate_size=160,
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=2,
            use_cache=False,
            attn_implementation="eager",
        )
        self.llama = transformers.LlamaModel(config)
        self.llama.embed_tokens.requires_grad_(False)

    def forward(self, x):
        return self.llama(inputs_embeds=x).last_hidden_state


def mlp():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 64))


def gradients(model, run, x, y):
    torch.manual_seed(1)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [gradient.cpu().float() for gradient in torch.autograd.grad(run(x), trained, y)]


def worst_error(found, wanted):
    # Unlike Python's `max`, this passes NaN on.
    return torch.stack(
        [(a - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)]
    ).max()


def tolerance(dtype):
    """Inductor keeps fp32 between fused steps, where eager code rounds to the tensors' type."""
    return 1e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps


@pytest.fixture
def same_rows(monkeypatch):
    """Have the CPU take the rows that the GPU drew, and check that its own odds are the same.

    In 16 bits the two round their activations differently. That moves each row's probability by a
    fraction of a percent, and so now and then a mark into the next row: an equally valid draw, but
    one whose estimate differs by as much as the sketch's noise.
    """
    draws, launch, draw = [], kernels.sample, sampling._draw

    def on_the_gpu(*arguments):
        results = launch(*arguments)
        draws.append([part.cpu() for part in results[:2]])
        return results

    def on_the_cpu(scores, k, spare, offset):
        def weights_by_row(drawn, weights):
            return torch.zeros_like(scores).index_add(0, drawn, weights)

        own = weights_by_row(*draw(scores, k, spare, offset))
        # The two may take the layers in another order. The draw of the same layer shares most rows.
        shared = [(own > 0) & (weights_by_row(*theirs) > 0) for theirs in draws]
        index = max(range(len(draws)), key=lambda index: shared[index].sum())
        both, theirs = shared[index], draws.pop(index)
        assert both.sum() >= 0.9 * k
        torch.testing.assert_close(weights_by_row(*theirs)[both], own[both], rtol=0.03, atol=0)
        return theirs

    monkeypatch.setattr(kernels, "sample", on_the_gpu)
    monkeypatch.setattr(sampling, "_draw", on_the_cpu)
    yield
    assert not draws


def compare(model, on_gpu, on_cpu, dtype, shapes=((3, 48),)):
    """Returns the names of the kernels that ran."""
    model, device = model.to(dtype), simulated.Interpreter()
    twin = simulated.to_device(model, device)
    run_twin, run = on_gpu(twin), on_cpu(model)
    for shape in shapes:
        x, y = torch.randn(2, *shape, 64, dtype=dtype)
        with device:
            found = gradients(twin, run_twin, x.cuda(), y.cuda())
        assert worst_error(found, gradients(model, run, x, y)) < tolerance(dtype)
        # So the agreement is not that of two exact gradients.
        assert worst_error(found, gradients(model, model, x, y)) > 0.3
    return set(device.kernels_run)


def compiled(dynamic=None, **options):
    return (
        lambda model: rmm(model, dynamic, compiler="inductor", **options),
        lambda model: rmm(model, dynamic, **options),
    )


def test_fp32_draws_the_same_rows_as_the_cpu():
    assert "draw" in compare(Decoder(), *compiled(ratio=4), torch.float32)


@every_type
@pytest.mark.usefixtures("same_rows")
def test_a_llama_gets_the_cpus_gradients(dtype):
    assert "draw" in compare(Decoder(), *compiled(ratio=4), dtype)


@pytest.mark.usefixtures("same_rows")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_varying_shapes_get_the_cpus_gradients(dtype):
    shapes = (3, 48), (5, 37), (2, 131)
    assert "draw" in compare(mlp(), *compiled(dynamic=True, ratio=4), dtype, shapes)


@every_type
@pytest.mark.usefixtures("same_rows")
def test_apply_runs_the_same_kernels(dtype):
    def applied(model):
        return through_apply(model, ratio=4)

    names = compare(mlp()[1:], applied, applied, dtype)
    assert names == {"check_sizes", "weighted_mean", "moments", "draw"}


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"sketch": "countsketch"}, torch.float32),
        ({"sketch": "countsketch"}, torch.bfloat16),
        ({"sketch": "countsketch"}, torch.float16),
        ({"sketch": "dct"}, torch.float32),
        ({"ratio": 4, "rank": 2}, torch.float32),
        ({"ratio": 4, "center": False}, torch.float32),
    ],
    ids=str,
)
def test_other_estimators_get_the_cpus_gradients(options, dtype):
    assert compare(mlp(), *compiled(**options), dtype)


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU])
def test_a_noise_limit_gets_the_cpus_gradients(activation):
    model = mlp()
    model[2] = activation()
    compare(model, *compiled(max_noise=1), torch.float32)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.02), (4, 0.2)])
def test_rounded_activations(interpreter, bits, most):
    model, x, y = mlp(), torch.randn(128, 64), torch.randn(128, 64)
    placed, *inputs = simulated.to_device([model, x, y], interpreter)
    run = rmm(placed, compiler="inductor", bits=bits, sketch="exact", max_noise=0)
    assert 1e-4 < worst_error(gradients(placed, run, *inputs), gradients(model, model, x, y)) < most


@every_type
def test_a_chunked_head_and_its_late_logits(interpreter, dtype, monkeypatch):
    pretend_that_chunks_pay(monkeypatch)
    model, inputs = heads.Language(bias=True).to(dtype), heads.batch()
    model.embedding.requires_grad_(False)
    placed, *placed_inputs = simulated.to_device([model, *inputs], interpreter)
    loss, logits = heads.exactly(placed, compiler="inductor")(*placed_inputs)
    wanted_loss, wanted_logits = model(*inputs)
    found, wanted = (
        torch.autograd.grad(100 * value, [owner.head.weight, owner.head.bias, owner.body.weight])
        for value, owner in ((loss, placed), (wanted_loss, model))
    )
    assert "cross_entropy_rows" in interpreter.kernels_run
    heads.assert_equal_to_rounding(
        [tensor.detach().cpu() for tensor in (loss, logits, *found)],
        [wanted_loss, wanted_logits, *wanted],
        dtype,
    )
