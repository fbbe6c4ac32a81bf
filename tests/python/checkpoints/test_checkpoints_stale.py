"""The weights that run are those that transformers would run, or there is a refusal."""

import copy
import shutil

import peft
import pytest
import torch
import transformers

import moesaic as ms
from moesaic._reference import relative_l2
from support.tiny_models import assert_same_logits, edit_json, expert_block, family, input_ids, save

STACKED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LOADERS = [ms.from_pretrained, lambda folder: ms.load_moe(folder, layer=1)]


def lora(**targets):
    return peft.LoraConfig(r=4, init_lora_weights=False, **targets)


def other_weights():
    model = family("qwen3_moe")
    expert_block(model).experts.down_proj.data.neg_()
    return model


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_one_file_comes_before_an_older_index(keeps_shards, tmp_path):
    folder, new = save(family("qwen3_moe"), tmp_path / "model", sharded=True), other_weights()
    shutil.copy(save(new, tmp_path / "new") / "model.safetensors", folder)
    for path in [] if keeps_shards else list(folder.glob("model-*")):
        path.unlink()
    assert_same_logits(ms.from_pretrained(folder), new)
    assert torch.equal(*(ms.load_moe(each, layer=1).experts.packed for each in (folder, tmp_path / "new")))


def test_a_config_may_name_the_file_of_its_weights(tmp_path):
    folder, new = save(family("qwen3_moe"), tmp_path / "model"), other_weights()
    shutil.copy(save(new, tmp_path / "new") / "model.safetensors", folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_same_logits(ms.from_pretrained(folder), new)
    edit_json(folder / "config.json", transformers_weights="../new/model.safetensors")
    with pytest.raises(ValueError, match=r"transformers_weights is .* inside"):
        ms.from_pretrained(folder)


def test_an_adapter_in_the_models_folder_is_refused_with_a_remedy_that_works(tmp_path):
    base = save(family("qwen3_moe"), tmp_path / "base")
    tuned = peft.get_peft_model(family("qwen3_moe"), lora(target_modules=["v_proj"]))
    for folder in (shutil.copytree(base, tmp_path / "both"), tmp_path / "alone"):
        tuned.save_pretrained(folder)
        for load in LOADERS:
            with pytest.raises(ValueError, match=r"PEFT adapter.*merge_and_unload"):
                load(folder)
    merged = tuned.merge_and_unload()
    assert_same_logits(ms.from_pretrained(save(merged, tmp_path / "merged")), merged.eval())


@pytest.mark.filterwarnings("ignore:.*runs its own code", "ignore:Unsupported layer type")
class TestAdaptersUnderTheSwitch:
    @pytest.fixture
    def model(self, tmp_path, device):
        """On the CPU, transformers leaves stacked experts in the mapped file."""
        family("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
        factory = transformers.AutoModelForCausalLM
        return factory.from_pretrained(tmp_path, experts_implementation="moesaic").to(device)

    @staticmethod
    @torch.no_grad()
    def output(model, base):
        """Of the first expert block, after holding it to the model's own code."""
        outputs = []
        expert_block(base, 0).register_forward_hook(lambda _, __, y: outputs.append(y.float().cpu()))
        for implementation in ("moesaic", "eager"):
            base.set_experts_implementation(implementation)
            model(input_ids=input_ids().to(base.device))
        assert relative_l2(*outputs) < 2e-2  # Its own code rounds to BF16 five times.
        return outputs[0]

    def test_each_adapter_gives_its_own_output(self, model):
        plain = self.output(model, model)
        tuned = peft.get_peft_model(model, lora(**STACKED), "first").eval()
        tuned.add_adapter("second", lora(**STACKED))
        first = self.output(tuned.eval(), model)
        tuned.set_adapter("second")
        second = self.output(tuned.eval(), model)
        assert min(relative_l2(first, plain), relative_l2(second, first)) > 0.1
        with tuned.disable_adapter():
            assert torch.equal(self.output(tuned, model), plain)

    def test_a_merged_adapter_is_seen(self, model):
        plain = self.output(model, model)
        merged = peft.get_peft_model(model, lora(**STACKED)).merge_and_unload().eval()
        assert relative_l2(self.output(merged, merged), plain) > 0.1

    def test_weights_that_are_swapped_out_and_back_are_seen(self, model):
        plain, weight = self.output(model, model), expert_block(model, 0).experts.down_proj
        kept, weight.data = weight.data, -weight.data
        assert torch.equal(self.output(model, model), -plain)
        weight.data = kept
        assert torch.equal(self.output(model, model), plain)

    def test_a_write_in_inference_mode_is_seen(self, model):
        with torch.inference_mode():
            model = copy.deepcopy(model)
            plain = self.output(model, model)
            expert_block(model, 0).experts.down_proj.neg_()
            assert torch.equal(self.output(model, model), -plain)
