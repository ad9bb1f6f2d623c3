"""Whole training steps, at a GPU's size: what they launch, and that it compiles for sm_90."""

import pytest
import torch
import transformers
from torch import nn

from benchmarks import simulated, speed, timing, variants
from benchmarks.workloads import Workload
from rmm_fx.passes import machine

pytestmark = pytest.mark.real_costs

HAND_WRITTEN = {"check_sizes", "weighted_mean", "moments", "draw"}


def causal_lm(tokens, dtype=torch.bfloat16, **config):
    config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **config)
    with torch.device("meta"):
        ids = torch.empty(tokens, dtype=torch.int64)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return Workload(model.train(), {"input_ids": ids, "labels": ids})


def llama(layers=2, dtype=torch.bfloat16):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    return causal_lm((8, 2048), dtype, vocab_size=8000, num_hidden_layers=layers, **sizes)


def smollm2(layers):
    """The configuration of HuggingFaceTB/SmolLM2-135M, which has 30 layers."""
    return causal_lm(
        (32, 1024),
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=100000,
    )


def assert_compile_for_sm_90(kernels):
    assert kernels
    for kernel in kernels:
        binaries = kernel.compile()
        assert binaries, kernel.name
        for binary in binaries:
            assert binary.metadata.target.arch == 90
            assert binary.asm["cubin"].startswith(b"\x7fELF")


def test_ratio_4_saves_memory_and_time_in_at_most_twice_inductors_launches():
    inductor, sketched = (simulated.simulate(llama(), name) for name in ("inductor", "rmm:ratio=4"))
    assert sum(launch.name == "draw" for launch in sketched.launches) >= 2 * 4
    assert len(sketched.launches) <= 2 * len(inductor.launches)
    assert sketched.peak_bytes < inductor.peak_bytes
    assert sketched.saved_bytes < inductor.saved_bytes
    assert sketched.seconds < inductor.seconds


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_kernel_compiles(dtype):
    kernels = simulated.simulate(llama(1, dtype), "rmm:ratio=4").kernels
    assert {kernel.name for kernel in kernels} > HAND_WRITTEN
    assert_compile_for_sm_90(kernels)


# Left to itself, the backend finds this model's layers too narrow to sample on an H100.
@pytest.mark.parametrize("variant", ["rmm", "rmm:sketch=importance"])
@pytest.mark.parametrize("layers", [2])
def test_smollm2_compiles_for_varying_lengths(layers, variant):
    workload = simulated.placed(smollm2(layers))
    model = variants.prepare(workload.model, variant)

    def kernels_for(length):
        with simulated.Recorder() as record:
            ids = torch.empty(32, length, dtype=torch.int64, device="cuda")
            model(input_ids=ids, labels=ids).loss.backward()
        assert all(weight.grad is not None for weight in workload.model.parameters())
        workload.model.zero_grad()
        return record.kernels

    kernels = kernels_for(1024) | kernels_for(777)
    with torch.compiler.set_stance("fail_on_recompile"):
        kernels |= kernels_for(1203)
    assert variant == "rmm" or {kernel.name for kernel in kernels} > HAND_WRITTEN
    assert_compile_for_sm_90(kernels)


def test_on_an_h100_the_default_costs_next_to_nothing_and_still_saves_memory():
    inductor, default = (simulated.simulate(llama(), name) for name in ("inductor", "rmm"))
    assert default.seconds < inductor.seconds / 0.98
    assert default.saved_bytes < 0.8 * inductor.saved_bytes


def test_the_cost_rule_charges_the_launches_that_a_draw_adds():
    def launches(blocks, **options):
        with torch.device("meta"):
            widths = [(4096, 8192), (8192, 4096)] * blocks
            pairs = [(nn.GELU(), nn.Linear(*width, bias=False)) for width in widths]
            model = nn.Sequential(*(module for pair in pairs for module in pair))
            model, x = simulated.to_device([model.bfloat16(), torch.empty(16384, 4096).bfloat16()])
        torch.compiler.reset()
        run = (
            torch.compile(model, backend="rmm", options=options)
            if options
            else torch.compile(model)
        )
        with simulated.Recorder() as record:
            run(x.requires_grad_()).backward(x.detach())
        return len(record.launches)

    added = [launches(blocks, ratio=4) - launches(blocks) for blocks in (1, 2)]
    assert added[1] - added[0] == 2 * machine.sampling_launches()


def test_records_and_tables_say_that_they_are_simulated():
    run = {"run": "now", "workload": "llama"}
    records = [
        {**run, "variant": name, **timing.simulated_record(llama(1), name)}
        for name in ("inductor", "rmm:ratio=4")
    ]
    assert all(record["simulated"] and "simulated" in record["hardware"] for record in records)
    assert records[1]["predicted_peak_bytes"] > 0
    header, _, row = speed.table(records)
    cells = dict(zip(header, row, strict=True))
    assert float(cells["simulated speed"].removesuffix("x")) > 1
    assert int(cells["launches"]) == records[1]["launches"]
