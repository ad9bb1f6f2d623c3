"""The cost model's figures for a device, against the cards' data sheets."""

from types import SimpleNamespace

import pytest
import torch

from rmm_fx.passes import machine
from rmm_fx.passes.machine import machine_for


def card(name, capability, multiprocessors, megahertz, memory_megahertz, bus):
    return SimpleNamespace(
        name=name,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=multiprocessors,
        clock_rate=1000 * megahertz,
        memory_clock_rate=1000 * memory_megahertz,
        memory_bus_width=bus,
    )


T4 = card("Tesla T4", (7, 5), 40, 1590, 5001, 256)
RTX_4090 = card("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 10501, 384)
A100 = card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1410, 1593, 5120)
H100 = card("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 2619, 5120)


def on(device, dtype=torch.bfloat16):
    return SimpleNamespace(
        device=torch.device(device), dtype=dtype, element_size=lambda: dtype.itemsize
    )


@pytest.fixture
def plug_in(monkeypatch):
    """Make these the machine's GPUs, and return the list of the devices that get asked about."""

    def plug(*cards):
        asked = []

        def properties(device):
            asked.append(device)
            if isinstance(cards[device.index], Exception):
                raise cards[device.index]
            return cards[device.index]

        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        return asked

    machine._card.cache_clear()
    yield plug
    machine._card.cache_clear()


@pytest.mark.parametrize(
    ("gpu", "teraflops", "gigabytes"),
    [
        (T4, {"fp16": 65, "bf16": 8.1, "tf32": 8.1, "fp32": 8.1}, 320),
        (RTX_4090, {"fp16": 165, "bf16": 165, "tf32": 83, "fp32": 83}, 1008),
        (A100, {"fp16": 312, "bf16": 312, "tf32": 156, "fp32": 19.5}, 2039),
        (H100, {"fp16": 989, "bf16": 989, "tf32": 495, "fp32": 67}, 3350),
    ],
    ids=["T4", "RTX 4090", "A100", "H100"],
)
def test_a_card_gets_most_of_its_peak(gpu, teraflops, gigabytes, plug_in, monkeypatch):
    plug_in(gpu)
    for name, peak in teraflops.items():
        precision = "tf32" if name == "tf32" else "ieee"
        monkeypatch.setattr(
            torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision)
        )
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(name, torch.float32)
        found = machine_for(on("cuda:0", dtype))
        assert 0.55 < found.flops / (peak * 1e12) < 0.8, name
        assert found.bandwidth == pytest.approx(0.75e9 * gigabytes, rel=0.01)


def test_each_device_is_read_once_and_priced_as_itself(plug_in):
    asked = plug_in(T4, H100)
    slow, fast, slow_again = (machine_for(on(f"cuda:{index}")) for index in (0, 1, 0))
    assert slow == slow_again
    assert fast.flops > 10 * slow.flops
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("device", "gpu"),
    [
        ("meta", T4),
        ("xpu:0", T4),
        ("mps", T4),
        ("cuda:0", RuntimeError("Found no NVIDIA driver")),
        ("cuda:0", AssertionError("Torch not compiled with CUDA enabled")),
        ("cuda:0", SimpleNamespace(name="without clocks", major=8, minor=0)),
        ("cuda:0", card("with shared memory", (12, 1), 48, 2400, 0, 0)),
    ],
)
def test_what_cannot_be_read_is_priced_as_an_h100(device, gpu, plug_in):
    plug_in(gpu, H100)
    found, h100 = machine_for(on(device)), machine_for(on("cuda:1"))
    assert vars(found) == pytest.approx(vars(h100), rel=0.01)


def test_an_amd_card_is_not_taken_for_the_nvidia_card_of_its_number(plug_in, monkeypatch):
    plug_in(card("AMD Radeon RX 7900 XTX", (11, 0), 48, 2500, 1250, 384))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert machine_for(on("cuda:0")) == machine_for(on("meta"))


def test_a_future_card_gets_the_newest_rates(plug_in):
    plug_in(
        *(card("NVIDIA", capability, 100, 2000, 10000, 512) for capability in [(12, 0), (15, 0)])
    )
    assert machine_for(on("cuda:0")) == machine_for(on("cuda:1"))
