"""Weights are changed in a running engine."""

import copy
from dataclasses import replace

from safetensors.torch import load_file

from sglang_engines import assert_generates_like, running

EXPERTS = "model.layers.0.mlp.experts."


def test_weights_are_updated_from_disk_or_rolled_back(checkpoint, tmp_path):
    first, second = (checkpoint("qwen3_moe", "modelopt:nvfp4", seed=seed) for seed in range(2))
    lacking = first.copy(tmp_path, lambda tensors, _: tensors.pop(f"{EXPERTS}1.up_proj.weight"))
    with running(first) as engine:
        assert engine.update_weights_from_disk(str(second.folder))[0]
        assert_generates_like(engine, second)

        is_updated, message, *_ = engine.update_weights_from_disk(str(lacking.folder))
        assert not is_updated
        assert "Send all of its tensors, or none" in message
        assert_generates_like(engine, second)


def test_a_session_changes_only_the_layers_that_it_sends(checkpoint):
    first, second = (checkpoint("qwen3_moe", "bf16", seed=seed) for seed in range(2))
    sent = [each for each in load_file(second.folder / "model.safetensors").items() if EXPERTS in each[0]]
    mixed = copy.deepcopy(first.reference)
    mixed.model.layers[0].mlp.experts = second.reference.model.layers[0].mlp.experts
    with running(first) as engine:
        engine.begin_weight_update()
        assert engine.update_weights_from_tensor(sent)[0]
        assert engine.end_weight_update()[0]
        assert_generates_like(engine, replace(first, reference=mixed))


def test_dummy_weights_are_replaced_by_real_ones(checkpoint):
    model = checkpoint("gpt_oss", "gpt_oss")
    with running(model, load_format="dummy") as engine:
        is_updated, message, *_ = engine.update_weights_from_disk(str(model.folder), load_format="auto")
        assert is_updated, message
        assert_generates_like(engine, model)


def test_a_write_outside_an_update_is_refused(checkpoint):
    model = checkpoint("qwen3_moe", "bf16")
    sent = [each for each in load_file(model.folder / "model.safetensors").items() if EXPERTS in each[0]]
    with running(model) as engine:
        is_updated, message = engine.update_weights_from_tensor(sent)
        assert not is_updated
        assert "begin_weight_update" in message
        assert_generates_like(engine, model)
