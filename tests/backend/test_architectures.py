import pytest

from benchmarks import architectures

# One of each family runs by default.
QUICK = {"roberta", "gpt2", "llama", "t5", "mixtral"}
NAMES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name in architectures.ARCHITECTURES
]


@pytest.mark.parametrize("name", NAMES)
def test_trains_without_bias_in_fewer_bytes(name):
    result = architectures.sweep(name)
    assert not result["faults"]
    # A classifier's last block has a gradient in so few rows that sampling draws them all.
    assert result["noisy_gradients"] >= result["sketched"] / 2
    assert result["saved_share"] < 1
    assert result["flops_share"] > 0.4
    assert set(result["reasons"]) <= {"HEAD", "FEW_ROWS", *["NOT_FOUND"] * (name == "qwen3_moe")}


# One of each kind of head runs by default.
QUICK_HEADS = {"gpt2", "gemma2"}


@pytest.mark.real_costs
@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK_HEADS else pytest.param(name, marks=pytest.mark.slow)
        for name in filter(architectures.has_head, architectures.ARCHITECTURES)
    ],
)
def test_the_head_is_chunked_and_equal_to_eagers(name):
    result = architectures.check_head(name)
    assert result["head"] == "chunked"
    assert result["head_error"] < (2 if name == "mixtral" else 32)
