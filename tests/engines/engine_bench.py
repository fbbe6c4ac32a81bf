"""Runs `moesaic bench --serve` on a built-in shape, made small."""

import json

from moesaic.bench.serving import measure, models
from moesaic.cli import app, serve

SMALL = {"vocab_size": 128, "hidden_size": 256, "num_experts": 16, "moe_intermediate_size": 128}


def bench(monkeypatch, folder, engine, options):
    """The report's entry for the model."""
    shape = models.SHAPES["qwen3-30b-a3b"]
    monkeypatch.setitem(models.SHAPES, "small", shape._replace(config=shape.config | SMALL))
    monkeypatch.setattr(serve, "_DECODE", measure.Case(1, prompt_length=8, num_steps=8))
    arguments = ["bench", "--serve", engine, "small:bf16:2", "--tokens", "2", "--prefill", "2x16"]
    arguments += [f"--serve-option={key}={json.dumps(value)}" for key, value in options.items()]
    app([*arguments, "--json", str(folder / "report.json")], standalone_mode=False)
    (model,) = json.loads((folder / "report.json").read_text())["models"]
    assert [case["label"] for case in model["cases"]] == ["Decode, batch 2", "Prefill, 2 x 16"]
    assert 0 < model["difference"] < 0.1
    return model
