"""`moesaic bench --serve sglang`, which starts the engine as a user does."""

from engine_bench import bench
from sglang_engines import CPU_OPTIONS


def test_it_compares_the_engine_with_us_and_without(monkeypatch, tmp_path):
    model = bench(monkeypatch, tmp_path, "sglang", CPU_OPTIONS | {"max_total_tokens": 512})
    assert model["summary"][1] == "moesaic: 2 experts: bf16 weights, 16-bit inputs"
