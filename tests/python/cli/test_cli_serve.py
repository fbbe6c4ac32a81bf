"""`moesaic bench --serve`, as far as it goes without an engine. tests/vllm and tests/sglang run it whole."""

import json
import math
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moesaic as ms
from moesaic.bench.serving import measure, models, report
from moesaic.bench.serving.measure import Case

NARROW = {"vocab_size": 4096, "hidden_size": 256, "moe_intermediate_size": 128, "num_attention_heads": 4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--serve tgi qwen3-30b-a3b", "must be vllm or sglang"),
        ("--serve vllm", "needs a MODEL"),
        ("--serve vllm qwen3-31b", "There is no model 'qwen3-31b'"),
        ("--serve vllm gpt-oss-20b:nvfp4", "must have one of mxfp4"),
        ("--serve vllm qwen3-30b-a3b:bf16:49", "layers from 1 to 48"),
        ("--serve vllm qwen3-30b-a3b:bf16:1:2", "layers from 1 to 48"),
        ("--serve vllm qwen3-30b-a3b --prefill 0x8", "must be PROMPTSxTOKENS"),
        ("--serve vllm qwen3-30b-a3b --tokens 0", "1 or more"),
        ("--serve vllm qwen3-30b-a3b --serve-option eager", "must be KEY=VALUE"),
        ("--serve vllm qwen3-30b-a3b --serve-option tensor-parallel-size=2", "runs on one GPU"),
        ("--serve vllm qwen3-30b-a3b --format mxfp4", "--format is not for --serve"),
        ("--serve vllm qwen3-30b-a3b --plot out.txt", "must end in"),
        ("qwen3-30b-a3b", "only for --serve"),
        ("--prefill 1x8", "only for --serve"),
    ],
)
def test_bad_input_is_refused(moesaic, arguments, message):
    outcome = moesaic("bench", *arguments.split())
    assert outcome.status == 2
    assert message in outcome.err


def written(folder, name, **changes):
    seeded = models.find_seeded(name)
    seeded = seeded._replace(shape=seeded.shape._replace(config=seeded.shape.config | changes))
    seeded.write_config(folder)
    tensors = {key: tensor.clone() for key, tensor in seeded.tensors(torch.device("cpu"))}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "format", "changes"),
    [
        ("qwen3-30b-a3b:nvfp4:1", "nvfp4", {"num_experts": 8}),
        ("qwen3-30b-a3b:fp8_block:1", "fp8_block", {"num_experts": 8}),
        ("qwen3.5-35b-a3b:nvfp4:1", "nvfp4", {"num_experts": 8}),
        ("gpt-oss-20b:mxfp4:1", "mxfp4", {"num_local_experts": 4, "intermediate_size": 64, "head_dim": 64}),
    ],
)
def test_seeded_weights_are_a_checkpoint(tmp_path, name, format, changes):
    assert ms.load_moe(written(tmp_path, name, **NARROW | changes), layer=0).experts.format == format


def test_a_batch_spreads_over_the_experts_of_a_deep_seeded_model(tmp_path):
    """Uniform routing would reach 8 (1 - 0.75 ** n) experts with n tokens, and alike tokens only two."""
    folder = written(tmp_path, "qwen3-30b-a3b:bf16:24", **NARROW, num_experts=8, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(4096, (8, 32), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = model(tokens, output_router_logits=True).router_logits
    counts = [len(each.view(8, 32, -1)[:, -1].topk(2).indices.unique()) for each in logits]
    assert sum(counts) / len(counts) > 0.9 * 8 * (1 - 0.75**8)


def test_a_deep_seeded_model_does_not_magnify_rounding(tmp_path):
    """Qwen3.5's norms multiply by 1 + weight."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 64}
    changes = (
        NARROW
        | linear
        | {"num_experts": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    )
    folder = written(tmp_path, "qwen3.5-35b-a3b:bf16", **changes)
    tokens, answers = torch.randint(4096, (1, 100), generator=torch.Generator().manual_seed(0)), []
    for dtype in (torch.bfloat16, torch.float32):
        with torch.no_grad():
            logits = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(tokens).logits
        answers.append(logits[:, :-1].float().log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0].tolist())
    assert measure.difference(*answers) < measure.DIFFERENCE_LIMIT / 3


def test_unrelated_answers_disagree_in_either_group():
    draw = random.Random(0)
    stock, other = ([[draw.gauss(-12, 1) for _ in range(100)] for _ in range(2)] for _ in range(2))
    assert measure.difference(stock, stock) == 0
    assert measure.difference([stock[0], other[1]], stock) > 3 * measure.DIFFERENCE_LIMIT
    assert measure.difference([other[0], stock[1]], stock) > 3 * measure.DIFFERENCE_LIMIT
    assert math.isnan(measure.difference([stock[0], [math.nan] * 100], stock))


def test_a_saved_report_is_drawn_with_names_as_text(moesaic, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.36.0")
    document = report.new_report("vllm", {}) | {"device": {"name": "A GPU"}}
    stock, ours = (report.Side({Case(1, 8, 8): [rate]}, [[0.0, 1.0]], [], "") for rate in (100.0, 150.0))
    document["models"].append(report.model_entry("$x^$/<b>\0", False, stock, ours))
    saved, picture = tmp_path / "report.json", tmp_path / "report.svg"
    saved.write_text(json.dumps(document))
    assert moesaic("bench", "--from", saved, "--plot", picture).status == 0
    assert "1.50x" in picture.read_text()

    saved.write_text(json.dumps(document | {"models": []}))
    assert (
        "is not what `moesaic bench --json` writes"
        in moesaic("bench", "--from", saved, "--plot", picture).err
    )
