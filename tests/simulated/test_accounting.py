"""The simulated device's own figures, on cases with known answers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks import simulated
from benchmarks.simulated import recorder
from rmm_fx.passes.machine import machine_for
from rmm_fx.sketches import basis, sampling, sizes, table

MIB = 2**20


def empty(*shape, dtype=torch.float32):
    simulated.install()
    return simulated.to_device(torch.empty(shape, dtype=dtype, device="meta"))


def recorded(function, *arguments):
    with simulated.Device():
        function(*arguments)
    with simulated.Recorder() as record:
        function(*arguments)
    return record


def flops(record):
    return sum(launch.flops for launch in record.launches)


def test_the_peak_follows_what_is_alive():
    with simulated.Recorder() as record:
        first = torch.ones(MIB, device="cuda")
        view = first[:5]
        del first
        second = torch.ones(2 * MIB, device="cuda").mul_(2)
        assert record.live_bytes == 12 * MIB
        del view, second
        small = torch.empty(1, device="cuda")
        torch.ones(100 * MIB)
    assert (record.peak_bytes, record.live_bytes) == (12 * MIB, 512)
    assert [launch.name for launch in record.launches] == ["ones", "ones", "mul_"]
    del small


@pytest.mark.parametrize("compiled", [False, True])
def test_a_matmul_takes_the_time_of_its_flops(compiled):
    a, b = empty(4096, 1024, dtype=torch.bfloat16), empty(1024, 2048, dtype=torch.bfloat16)
    record = recorded(torch.compile(torch.mm) if compiled else torch.mm, a, b)
    (launch,) = record.launches
    assert launch.flops == 2 * 4096 * 1024 * 2048
    assert launch.bytes_moved == (8 + 4 + 16) * MIB
    assert launch.seconds == recorder.LAUNCH_SECONDS + launch.flops / recorder.MATMUL_FLOPS
    assert record.peak_bytes == 16 * MIB


def test_a_fused_kernel_moves_its_inputs_and_outputs_once():
    def chain(x, y):
        return (x.sin() * y + x).relu()

    record = recorded(torch.compile(chain), empty(1024, 1024), empty(1024))
    (launch,) = record.launches
    assert launch.bytes_moved == 8 * MIB + 4096
    assert launch.seconds == recorder.LAUNCH_SECONDS + launch.bytes_moved / recorder.BANDWIDTH
    assert record.peak_bytes == 4 * MIB
    assert len(recorded(chain, empty(1024, 1024), empty(1024)).launches) == 4


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gather_reads_only_its_rows(compiled):
    def gather(x, rows):
        return x[rows]

    arguments = empty(4096, 1024), empty(256, dtype=torch.int64)
    (launch,) = recorded(torch.compile(gather) if compiled else gather, *arguments).launches
    assert launch.bytes_moved == 2 * MIB + 256 * 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_is_fused_and_a_causal_mask_halves_it(dtype):
    def attend(q, causal):
        output = functional.scaled_dot_product_attention(q, q, q, is_causal=causal)
        torch.autograd.grad(output, q, output)

    q = empty(2, 4, 4096, 64, dtype=dtype).requires_grad_()
    full, causal = recorded(attend, q, False), recorded(attend, q, True)
    assert flops(full) == 2 * flops(causal) == 7 * 2 * q.numel() * 4096
    assert full.peak_bytes < 8 * q.nbytes


def test_autocast_is_on():
    layer = simulated.to_device(nn.Linear(8, 8))
    with simulated.Device(), torch.autocast("cuda", torch.bfloat16):
        assert layer(empty(4, 8)).dtype == torch.bfloat16


def test_a_copy_keeps_tied_weights_tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    copy = simulated.to_device(model)
    assert copy[1].weight is copy[0].weight
    assert copy[1].weight.is_cuda
    assert not model[1].weight.is_cuda


@torch.library.custom_op("simulated_tests::gram_diagonal", mutates_args=())
def gram_diagonal(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.T).diagonal().clone()


@torch.library.custom_op("simulated_tests::positive_sum", mutates_args=())
def positive_sum(x: torch.Tensor) -> torch.Tensor:
    return x[x.sum(1) > 0].sum(1).new_zeros(len(x))


gram_diagonal.register_fake(lambda x: x.new_empty(len(x)))
positive_sum.register_fake(lambda x: x.new_empty(len(x)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_operator_is_charged_its_scratch_and_flops(compiled):
    def call(x):
        return gram_diagonal(x)

    record = recorded(torch.compile(call) if compiled else call, empty(1024, 64))
    assert record.peak_bytes == 4 * MIB + 4096
    assert [launch.name for launch in record.launches] == ["mm", "clone"]
    assert flops(record) == 2 * 1024 * 64 * 1024


def test_an_operator_that_needs_values_is_counted_whole_with_a_warning():
    x = empty(1024, 64)
    with pytest.warns(UserWarning, match="positive_sum"), simulated.Recorder() as record:
        positive_sum(x)
    assert [launch.name for launch in record.launches] == ["positive_sum"]


def test_the_sketches_operators_are_seen_into():
    x, key = empty(4096, 256), empty(dtype=torch.int64)
    # Eight blocks, each of which takes 512 rows to 128.
    projected = recorded(table.project, x, 1024, key, "gaussian")
    assert flops(projected) == 8 * 2 * 128 * 512 * 256
    # The blocks' entries are made from 64-bit counters.
    assert projected.peak_bytes > 8 * 128 * 512 * 8
    # Two power iterations on 512 rows.
    directions = recorded(basis.directions, x, None, 4)
    assert flops(directions) == 4 * 2 * 512 * 256 * 4
    assert directions.peak_bytes > 512 * 256 * 4


def test_hand_written_kernels_are_charged_what_they_touch(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    def steps(x, y, seed):
        x_sizes = sizes.row_sizes(x)
        sampling.sample(x_sizes, basis.centre(x, x_sizes), [y], 128, 1, seed, 0)

    touched, load, store = (
        {},
        *(getattr(InterpreterBuilder, f"create_masked_{kind}") for kind in ("load", "store")),
    )

    def note(pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        addresses = pointers.data[mask.data.astype(bool)].tolist()
        touched.setdefault(device.kernels_run[-1], {}).update(dict.fromkeys(addresses, size))

    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_load",
        lambda self, at, mask, *rest: note(at, mask) or load(self, at, mask, *rest),
    )
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_store",
        lambda self, at, value, mask, *rest: note(at, mask) or store(self, at, value, mask, *rest),
    )
    with simulated.Interpreter() as device:
        arguments = (
            torch.randn(512, 256).cuda(),
            torch.randn(512, 128).cuda(),
            torch.tensor(1).cuda(),
        )
        steps(*arguments)
    charged = {launch.name: launch.bytes_moved for launch in recorded(steps, *arguments).launches}
    assert len(touched) == 4
    for name, addresses in touched.items():
        assert charged[name] == pytest.approx(sum(addresses.values()), rel=0.05), name


def test_the_cost_model_reads_the_simulated_card():
    found = machine_for(empty(1, dtype=torch.bfloat16))
    assert (found.flops, found.bandwidth) == pytest.approx((640e12, 2.5e12), rel=0.01)
