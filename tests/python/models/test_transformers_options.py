"""transformers' own options in `from_pretrained`, `Config` in theirs, and models that also see."""

import filecmp
import pickle
import re
import shutil
from functools import partial

import accelerate
import huggingface_hub
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import moesaic as ms
from support.architectures import enliven, small_settings
from support.local_hub import NAME, serve
from support.paths import DATA
from support.tiny_models import (
    HIDDEN,
    IS_OLDER,
    assert_same_logits,
    edit_json,
    edit_tensors,
    expert_block,
    family,
    input_ids,
    save,
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its router is in FP32, and its head is tied."""
    folder = save(family("qwen3_moe", tie_word_embeddings=True), tmp_path_factory.mktemp("model"))
    key = "model.layers.1.mlp.gate.weight"
    edit_tensors(folder, lambda tensors: tensors.update({key: tensors[key].float() * 1.001}))
    return folder


def logits(model):
    return model(input_ids().to(model.device)).logits


class TestConfig:
    @pytest.mark.parametrize(
        "formats", [{}, {"format": "mxfp4", "dense_format": "nvfp4", "input_format": "mxfp8"}]
    )
    def test_it_gives_the_model_that_from_pretrained_does(self, saved, formats, device):
        model, report = AutoModelForCausalLM.from_pretrained(
            saved, quantization_config=ms.Config(**formats), device_map=device, output_loading_info=True
        )
        assert not any(report.values())
        assert expert_block(model).experts.format == formats.get("format", "bf16")
        assert expert_block(model).gate.weight.dtype == torch.float32
        assert torch.equal(logits(model), logits(ms.from_pretrained(saved, **formats, device=device)))
        assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
        assert '"quant_method": "moesaic"' in repr(model.config)

    def test_transformers_is_left_no_weights_of_our_layers_to_read(self, saved, monkeypatch):
        loading, names = transformers.core_model_loading, []
        original = loading.set_param_for_module
        monkeypatch.setattr(
            loading, "set_param_for_module", lambda *args: (names.append(args[1]), original(*args))
        )
        AutoModelForCausalLM.from_pretrained(saved, quantization_config=ms.Config("nvfp4"))
        assert "model.norm.weight" in names
        assert not [name for name in names if "_proj" in name]

    def test_an_fp32_model_becomes_bf16_with_a_warning(self, saved):
        with pytest.warns(UserWarning, match="not in torch.float32"):
            model = AutoModelForCausalLM.from_pretrained(
                saved, dtype="float32", quantization_config=ms.Config()
            )
        assert logits(model).dtype == torch.bfloat16

    def test_what_it_cannot_serve_is_refused(self, tmp_path):
        folder = shutil.copytree(DATA / "checkpoints/modelopt_nvfp4", tmp_path / "model")
        edit_json(folder / "config.json", quantization_config=None)
        with pytest.raises(ValueError, match=r"is quantised.*moesaic\.from_pretrained"):
            AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16", quantization_config=ms.Config())
        model = family("qwen3_moe")
        with pytest.raises(ValueError, match="reads safetensors"):
            type(model).from_pretrained(
                None, config=model.config, state_dict=model.state_dict(), quantization_config=ms.Config()
            )
        with pytest.raises(ValueError, match="int3"):
            ms.Config("int3")


class TestOptions:
    def test_each_takes_effect(self, saved):
        model = ms.from_pretrained(
            saved, "nvfp4", dtype="float16", attn_implementation="eager", max_position_embeddings=77
        )
        assert (logits(model).dtype, model.config._attn_implementation) == (torch.float16, "eager")
        assert model.config.max_position_embeddings == 77

    def test_a_device_map_may_name_each_part(self, saved, device, monkeypatch):
        """Two spellings of one device make transformers treat them as two, and hook each part."""

        def dispatch(model, device_map, **options):
            accelerate.dispatch_model(model, dict.fromkeys(device_map, device), force_hooks=True, **options)

        monkeypatch.setattr("transformers.integrations.accelerate.dispatch_model", dispatch)
        device_map = {"model": device, "lm_head": f"{device.type}:0"}
        model = ms.from_pretrained(saved, "nvfp4", dense_format="mxfp8", device_map=device_map)
        assert hasattr(model.lm_head, "_hf_hook")
        expected = logits(ms.from_pretrained(saved, "nvfp4", dense_format="mxfp8", device=device))
        assert torch.equal(logits(model), expected)

    def test_an_automatic_device_map_counts_the_layers_as_they_will_be(self, saved, device):
        room = {
            "device_map": "auto",
            "max_memory": {device.index if device.type == "cuda" else "cpu": 400_000},
        }
        assert expert_block(ms.from_pretrained(saved, "nvfp4", **room)).experts.packed.device == device
        with pytest.raises(ValueError, match="offloads weights"):
            ms.from_pretrained(saved, **room)

    def test_the_hubs_options_reach_it(self, saved, monkeypatch, tmp_path):
        with serve(monkeypatch, tmp_path / "usual") as hub:
            hub.commit(saved)
            with pytest.raises(FileNotFoundError):
                ms.from_pretrained(NAME, local_files_only=True)
            ms.from_pretrained(NAME, cache_dir=tmp_path / "other", token=False)
            ms.from_pretrained(NAME, cache_dir=tmp_path / "other", local_files_only=True)
            assert hub.downloads.count("model.safetensors") == 1
            assert huggingface_hub.try_to_load_from_cache(NAME, "config.json") is None

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({"subfolder": "a"}, TypeError, "no use for subfolder"),
            ({"experts_implementation": "eager"}, TypeError, "no use for experts_implementation"),
            ({"dtype": torch.float32}, ValueError, "must be torch.bfloat16 or torch.float16"),
            ({"format": "fp16", "dtype": "bfloat16"}, ValueError, "must be torch.float16"),
            ({"device": "cpu", "device_map": "cpu"}, ValueError, "Give one"),
            ({"device_map": {"model": "cpu", "lm_head": "disk"}}, ValueError, "offloads weights"),
        ],
    )
    def test_one_that_would_not_is_refused(self, saved, options, error, message):
        with pytest.raises(error, match=message):
            ms.from_pretrained(saved, **options)


def store_in_fp8(tensors, transposes):
    """Qwen3-VL's release has its stacks transposed."""
    for key in [
        key for key in tensors if re.search(r"(_proj|\.w[123])(\.weight)?$", key) and "vis" not in key
    ]:
        weights = tensors[key].mT if transposes and tensors[key].dim() == 3 else tensors[key]
        quantized = ms.quantize(weights.contiguous(), "fp8_tensor")
        tensors |= {key: quantized.data, f"{key}_scale_inv": quantized.scales.contiguous()}


ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}}
VISION = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": HIDDEN,
}
VISION |= {"num_heads": 2, "num_attention_heads": 2, "deepstack_visual_indexes": []}


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("kimi_k25", {}),
        ("qwen3_vl_moe", ROPE | {"moe_intermediate_size": 48}),
        ("minimax_m3_vl", {}),
        ("step3p7", {"sliding_window": 8, "mlp_layer_types": ["dense", "sparse"]}),
        ("gemma4", {}),
        ("llama4", {}),
    ],
)
def test_the_language_model_is_found_inside_one_that_sees(model_type, text, tmp_path):
    if model_type == "step3p7" and IS_OLDER:
        pytest.skip("In older transformers, its experts lack the common interface.")
    config_type = transformers.CONFIG_MAPPING[model_type]
    text_type = type(config_type().text_config)
    config = config_type(
        text_config=small_settings(text_type) | text, vision_config=VISION, **small_settings(config_type)
    )
    torch.manual_seed(0)
    whole = enliven(transformers.AutoModelForImageTextToText.from_config(config))
    whole.bfloat16().save_pretrained(tmp_path)
    model = ms.from_pretrained(tmp_path)
    assert not [name for name, _ in model.named_parameters() if "vis" in name]
    assert any(isinstance(module, ms.MoE) for module in model.modules())
    assert_same_logits(model, whole)
    assert model.generate(input_ids(), max_new_tokens=2).shape[1] == input_ids().shape[1] + 2

    quantized = ms.from_pretrained(tmp_path, "nvfp4")
    quantized.save_pretrained(tmp_path / "saved")
    logits = (each(input_ids()).logits for each in (quantized, ms.from_pretrained(tmp_path / "saved")))
    assert torch.equal(*logits)
    type(whole).from_pretrained(tmp_path, quantization_config=ms.Config("nvfp4")).save_pretrained(
        tmp_path / "whole"
    )
    assert filecmp.cmp(*(tmp_path / name / "model.safetensors" for name in ("saved", "whole")), shallow=False)

    edit_tensors(tmp_path, partial(store_in_fp8, transposes=model_type == "qwen3_vl_moe"))
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    model = ms.from_pretrained(tmp_path)
    assert {module.format for module in model.modules() if isinstance(module, ms.MoE)} == {"fp8_tensor"}
    assert_same_logits(model, whole, limit=0.2)  # E4M3 keeps four bits.


def test_a_model_that_the_first_release_pickled_still_runs():
    """Its routers' `forward` and its `save_pretrained` name functions of ours."""
    gate = expert_block(ms.from_pretrained(DATA / "checkpoints/ct_nvfp4"), 0).gate
    routing = b"cmoesaic.checkpoints.config\nRouting\n."
    forward = b"cmoesaic.integrations.transformers._routing\n_forward\n."
    x = torch.randn(3, HIDDEN).bfloat16()
    result = pickle.loads(forward)(gate, pickle.loads(routing)(2, True), torch.bfloat16, x)
    assert torch.equal(result[0], gate(x)[0].bfloat16())
    assert torch.equal(result[2], gate(x)[2])
    torch.testing.assert_close(result[1], gate(x)[1], rtol=2**-6, atol=0)  # Its logits are BF16.
    with pytest.raises(ValueError, match="Keep the checkpoint"):
        pickle.loads(b"cmoesaic.integrations.transformers._loading\n_refuse_to_save\n.")()
