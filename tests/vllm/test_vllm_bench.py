"""`moesaic bench --serve vllm`."""

from unittest import mock

import pytest

from engine_bench import SMALL, bench
from moesaic.bench.serving import engines, models
from vllm_engines import engine_options, generate, running


def test_it_compares_the_engine_with_us_and_without(monkeypatch, tmp_path, capsys):
    options = {key: value for key, value in engine_options().items() if not key.startswith("max_")}
    model = bench(monkeypatch, tmp_path, "vllm", options)
    assert "moesaic: 2 gate, 2 experts: bf16 weights, 16-bit inputs, in our expert block" in model["summary"]
    assert "The answers agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    ["qwen3-30b-a3b:nvfp4:1", "qwen3-30b-a3b:fp8_block:1", "qwen3.5-35b-a3b:nvfp4:4", "gpt-oss-20b:mxfp4:2"],
)
def test_each_shapes_seeded_weights_load(monkeypatch, tmp_path, summaries, name):
    seeded = models.find_seeded(name)
    small = SMALL | {"num_local_experts": 16, "intermediate_size": 128, "num_attention_heads": 8}
    seeded = seeded._replace(shape=seeded.shape._replace(config=seeded.shape.config | small))
    seeded.write_config(tmp_path)
    loader = "vllm.model_executor.model_loader.DefaultModelLoader.get_all_weights"
    monkeypatch.setattr(loader, engines._giving(seeded))
    with running(mock.Mock(folder=tmp_path), kv_cache_memory_bytes=1 << 27) as llm:
        _, log_probabilities = generate(llm)
    assert 0.5 < log_probabilities.std() < 4
    assert f"experts: {seeded.format} weights, 16-bit inputs, in our expert block" in summaries[0]
