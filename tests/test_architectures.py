import pytest

from benchmarks import architectures
from benchmarks.bias import LIMIT


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_trains_without_bias_in_fewer_bytes(name):
    result = architectures.sweep(name)
    assert result["bias_score"] < LIMIT
    assert result["saved_share"] < 1
    assert result["flops_share"] > 0.4
    assert set(result["reasons"]) <= {"HEAD", "FEW_ROWS", *["NOT_FOUND"] * (name == "qwen3_moe")}
