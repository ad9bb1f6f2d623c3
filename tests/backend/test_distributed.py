"""DDP, FSDP2 and tensor parallel, as two gloo processes. Each runs this file as a script."""

import concurrent.futures
import copy
import datetime
import faulthandler
import json
import sys
import traceback
import warnings
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rmm_fx
from tests.support.costs import pretend_that_chunks_pay, pretend_that_sampling_pays
from tests.support.heads import (
    Language,
    assert_equal_to_rounding,
    batch,
    exactly,
    flat_loss,
    is_unread,
    parameter_gradients,
)
from tests.support.interfaces import gradients, rmm
from tests.support.models import Stack, checkpointed, weights_of
from tests.support.processes import python
from tests.support.statistics import assert_sketches, assert_unbiased, close, noisy_names

RULE = {"layers.1": {"sketch": "exact"}}
SKETCHED = {f"layers.{index}.{name}.weight" for index in (0, 2) for name in ("up", "down")}


def equal_on_both_ranks(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    distributed.all_gather(both, tensor.contiguous())
    return close(*both)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_right(model, run, reference, x, sketched, draws=40, autocast=None):
    # Both ranks judge the same whole tensors, so they stop drawing together.
    found = gradients(model, torch.autocast("cpu", autocast)(run) if autocast else run, x)
    for name, value in found.items():
        assert equal_on_both_ranks(whole(value)), name
    assert_sketches(model, run, x, sketched, draws, reference, autocast, read=whole)


def ddp(model, x):
    reference = copy.deepcopy(model)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = rmm(wrapped, layers=RULE)
    counters.clear()
    assert_right(model, compiled, reference, x, SKETCHED)
    assert counters["aot_autograd"]["total"] > 2
    with wrapped.no_sync():
        torch.manual_seed(0)
        local = gradients(model, compiled, x)
    assert {name for name, value in local.items() if not equal_on_both_ranks(value)} == SKETCHED


def ddp_around_a_compiled_model(model, x):
    reference = copy.deepcopy(model)
    model.compile(backend="rmm", options={"layers": RULE})
    assert_right(
        model,
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=3),
        reference,
        x,
        SKETCHED,
    )


def fsdp_block_by_block(model, x):
    reference = copy.deepcopy(model)
    assert_right(model, sharded(model), reference, x, SKETCHED)
    shares = rmm_fx.rows_kept(model)
    assert {f"{name}.weight" for name, share in shares.items() if share < 1} == SKETCHED


def fsdp_compiled_whole(model, x):
    reference = copy.deepcopy(model)
    for module in (*model.layers, model):
        fully_shard(module)
    assert_right(model, rmm(model, layers=RULE), reference, x, SKETCHED)


def tensor_parallel(model, x):
    """The middle block is not split: its copies must go on agreeing, so it stays exact."""
    reference, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for index in (0, 2):
        parallelize_module(
            model.layers[index], mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    assert_right(model, rmm(model), reference, x, SKETCHED)


def tensor_parallel_block_by_block(model, x):
    reference, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for index, block in enumerate(model.layers):
        if index != 1:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        block.compile(backend="rmm", options={"compiler": "aot_eager"})
    assert_right(model, model, reference, x, SKETCHED)


def combined(wrap):
    """A scenario with a rule, checkpointing, autocast and varying shapes at once."""

    def scenario(model, x):
        model.call = checkpointed
        reference, run = copy.deepcopy(model), wrap(model)
        for rows in (128, 90):
            assert_right(model, run, reference, x[:rows], SKETCHED, 24, torch.bfloat16)

    scenario.__name__ = f"combined_{wrap.__name__}"
    return scenario


def replicated(model):
    return rmm(nn.parallel.DistributedDataParallel(model), layers=RULE)


def sharded(model):
    for block in model.layers:
        block.compile(backend="rmm", options={"layers": RULE, "compiler": "aot_eager"})
        fully_shard(block)
    return fully_shard(model)


def split(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.layers:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return rmm(model, layers=RULE)


def gathered_weight(model, x):
    class Gathering(nn.Module):
        def __init__(self):
            super().__init__()
            shard = DTensor.from_local(
                torch.randn(32, 16), init_device_mesh("cpu", (2,)), [Shard(0)]
            )
            self.weight = nn.Parameter(shard)

        def forward(self, x):
            return nn.functional.linear(x, self.weight.full_tensor())

    model = Gathering()
    exact, found = (gradients(model, run, x) for run in (model, rmm(model)))
    assert close(found["input"], exact["input"])
    compiled = rmm(model)

    def draw():
        return whole(gradients(model, compiled, x)["weight"])

    assert not close(draw(), draw())
    assert_unbiased(draw, whole(exact["weight"]), draws=40)


def fsdp_over_tensor_parallel(model, x):
    """The unsplit block is gathered, and looks like any other, when the next one is compiled."""
    reference = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    for index, block in enumerate(model.layers):
        if index != 1:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tensor"], plan)
        block.compile(backend="rmm", options={"compiler": "aot_eager"})
        fully_shard(block, mesh=mesh["data"], reshard_after_forward=False)
    fully_shard(model, mesh=mesh["data"], reshard_after_forward=False)
    assert_right(model, model, reference, x, SKETCHED)


def expert_parallel(model, x):
    """Each rank has its own batch and its own experts, so the dense layers are sketched."""
    experts = DTensor.from_local(torch.randn(2, 16, 16), init_device_mesh("cpu", (2,)), [Shard(0)])
    model.experts = nn.Parameter(experts, requires_grad=False)
    assert noisy_names(model, rmm(model), x) == weights_of(model)


def ranks_that_cut_different_numbers_of_graphs(model, x):
    """Only one rank's plan differs from Inductor's, and each must wait for the other just once.

    The waits are counted and not made: with gloo, torch's own exchange now and then deadlocks.
    """
    sketch, waits = "auto" if distributed.get_rank() else "exact", []

    def wait(graph, saved):
        waits.append(graph)
        return saved

    with (
        torch._functorch.config.patch(_sync_decision_cross_ranks=True),
        mock.patch("torch._functorch.partitioners._sync_decision_cross_ranks", wait),
    ):
        noisy = noisy_names(model, rmm(model, sketch=sketch), x)
    assert noisy == (weights_of(model) if distributed.get_rank() else set())
    assert len(waits) == 1


def late_logits_under(wrap):
    """With the loss inside and outside. The logits are first read once FSDP has freed the head."""

    def scenario(*_):
        for frozen, inside in ((False, True), (False, False), (True, False)):
            model, (ids, labels) = Language(bias=True), batch()
            model.down, model.up, model.temperature = None, None, None
            model.head.requires_grad_(not frozen)
            reference = copy.deepcopy(model)
            wanted_loss, wanted_logits = reference(ids, labels)
            wanted = parameter_gradients(reference, wanted_loss)
            with pytest.MonkeyPatch.context() as patch:
                pretend_that_chunks_pay(patch)
                run = wrap(model)
                loss, logits = run(ids, labels if inside else None)
            (3 * (loss if inside else flat_loss(logits, labels))).backward()
            assert is_unread(logits) or (wrap is seeking_unused and not inside)
            found = [whole(p.grad) for p in model.parameters() if p.requires_grad]
            assert_equal_to_rounding([logits, *found], [wanted_logits, *wanted])

    scenario.__name__ = f"late_logits_under_{wrap.__name__}"
    return scenario


def buckets(model):
    """A bucket for each layer, at which Dynamo splits the graph."""
    wrapped = exactly(nn.parallel.DistributedDataParallel(model))

    def run(*inputs):
        with mock.patch.object(DDPOptimizer, "__init__", one_byte_buckets):
            return wrapped(*inputs)

    return run


def one_byte_buckets(self, *, backend_compile_fn, init=DDPOptimizer.__init__, **_):
    init(self, 1, backend_compile_fn, 1)


def seeking_unused(model):
    model.compile(backend="rmm", options={"compiler": "aot_eager", "sketch": "exact"})
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model):
    model.compile(backend="rmm", options={"compiler": "aot_eager", "sketch": "exact"})
    return fully_shard(model)


SCENARIOS = [
    *map(late_logits_under, (buckets, seeking_unused, fsdp)),
    ddp,
    ddp_around_a_compiled_model,
    fsdp_block_by_block,
    fsdp_compiled_whole,
    tensor_parallel,
    tensor_parallel_block_by_block,
    gathered_weight,
    fsdp_over_tensor_parallel,
    expert_parallel,
    ranks_that_cut_different_numbers_of_graphs,
    *map(combined, (replicated, sharded, split)),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        printed = pool.map(
            lambda rank: python(
                "-m", "tests.backend.test_distributed", rank, store, GLOO_SOCKET_IFNAME=LOOPBACK
            ),
            range(2),
        )
        return [json.loads(text.splitlines()[-1]) for text in printed]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.xdist_group("distributed")
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_two_ranks_seeded_alike(outcomes, name):
    for outcome in outcomes:
        assert not outcome[name], outcome[name]


if __name__ == "__main__":
    warnings.simplefilter("error", rmm_fx.RMMWarning)
    distributed.init_process_group(
        "gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=120), 2, int(sys.argv[1])
    )
    pretend_that_sampling_pays(pytest.MonkeyPatch())
    found = {}
    for scenario in SCENARIOS:
        # A rank that hangs says where, and lets the other one go.
        faulthandler.dump_traceback_later(200, exit=True)
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            # DDP splits a graph only between buckets of at least 1 MiB.
            width = 256 if "ddp" in scenario.__name__ else 16
            scenario(Stack(3, width=width), torch.randn(128, width))
            found[scenario.__name__] = ""
        except Exception:
            found[scenario.__name__] = traceback.format_exc()
    distributed.destroy_process_group()
    print(json.dumps(found))
