"""from_pretrained and experts_implementation="moesaic", beyond each family's logits."""

import copy
import re
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import transformers

import moesaic as ms
from moesaic._reference import relative_l2
from moesaic._weights.experts import activate
from moesaic.checkpoints import experts as experts_module
from support.cases import MAX_ERROR
from support.tiny_models import (
    HIDDEN,
    NUM_EXPERTS,
    assert_same_logits,
    edit_json,
    edit_tensors,
    expert_block,
    family,
    input_ids,
    save,
)

QUERY_KEY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(family("qwen3_moe"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(tmp_path):
    return save(family("qwen3_moe"), tmp_path)


def dense_model(**settings):
    return family("llama", intermediate_size=96, **settings)


def formats(model):
    """Of each kind of layer of ours, by the last part of its name."""
    ours = ((name, m) for name, m in model.named_modules() if isinstance(m, ms.Linear | ms.MoE))
    return {name.rpartition(".")[2]: (m.format, m.input_format) for name, m in ours}


class TestFromPretrained:
    @pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_block"])
    def test_quantising_gives_the_model_with_those_rounded_weights(self, saved, format, device):
        original = family("qwen3_moe").requires_grad_(False)
        for name, weight in original.named_parameters():
            if name.endswith(("_proj", "_proj.weight", "lm_head.weight")):
                for part in weight.chunk(2, dim=1) if "gate_up" in name else [weight]:
                    part.copy_(ms.quantize(part, format).dequantize())
        model = ms.from_pretrained(saved, format, dense_format=format, device=device)
        assert set(formats(model).values()) == {(format, None)}
        assert_same_logits(model, original, limit=2e-2)  # Its BF16 cannot hold those weights exactly.

    def test_each_format_covers_its_own_layers(self, saved):
        found = formats(ms.from_pretrained(saved, "mxfp4", input_format="mxfp8"))
        assert (found.pop("experts"), set(found.values())) == (("mxfp4", "mxfp8"), {("bf16", None)})
        found = formats(ms.from_pretrained(saved, dense_format="nvfp4"))
        assert (found.pop("experts"), set(found.values())) == (("bf16", None), {("nvfp4", None)})

    def test_without_experts_format_covers_the_linear_layers_but_the_head(self, tmp_path):
        folder = save(dense_model(), tmp_path)
        found = formats(ms.from_pretrained(folder, "mxfp4", input_format="mxfp8"))
        assert (found.pop("lm_head"), set(found.values())) == (("bf16", None), {("mxfp4", "mxfp8")})
        found = formats(ms.from_pretrained(folder, "mxfp4", dense_format="mxfp8"))
        assert (found.pop("lm_head"), set(found.values())) == (("mxfp8", None), {("mxfp4", None)})

    def test_a_tied_head_shares_the_embeddings(self, tmp_path, device):
        original = dense_model(tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
        model = ms.from_pretrained(save(original, tmp_path), device=device)
        assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
        assert_same_logits(model, original)
        quantised = ms.from_pretrained(tmp_path, dense_format="mxfp8", device=device)
        assert quantised.lm_head.format == "mxfp8"
        assert torch.equal(quantised.model.embed_tokens.weight, model.model.embed_tokens.weight)

    @pytest.mark.parametrize(("stored", "dtype"), [(torch.float16,) * 2, (torch.float32, torch.bfloat16)])
    def test_the_model_is_of_a_16_bit_type(self, stored, dtype, tmp_path):
        model = ms.from_pretrained(save(family("qwen3_moe"), tmp_path, dtype=stored))
        assert model.dtype == dtype
        assert_same_logits(model, family("qwen3_moe"))

    def test_routers_are_one_launch_and_their_logits_are_still_recorded(self, saved):
        model, original = ms.from_pretrained(saved), family("qwen3_moe")
        assert expert_block(model).gate(torch.zeros(1, HIDDEN).bfloat16())[2].dtype == torch.int32
        ours, theirs = (m(input_ids(), output_router_logits=True).router_logits for m in (model, original))
        assert relative_l2(ours[0], theirs[0].detach()) < 1e-2

    def test_it_decodes_as_it_prefills_and_keeps_its_generation_settings(self, folder, device):
        edit_json(folder / "generation_config.json", max_new_tokens=5, _from_model_config=None)
        model, prompt = ms.from_pretrained(folder, "nvfp4", device=device), input_ids().to(device)
        result = model.generate(prompt, output_logits=True, return_dict_in_generate=True)
        decoded, at_once = torch.stack(result.logits, 1), model(result.sequences).logits[:, -6:-1]
        assert ((decoded - at_once).norm(dim=-1) / decoded.norm(dim=-1)).median() < 2e-2

    def test_it_outlives_its_files_and_can_be_copied_and_moved(self, folder, device):
        model = ms.from_pretrained(folder)
        path = folder / "model.safetensors"
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        moved = copy.deepcopy(model).to(device)
        del model
        assert_same_logits(moved, family("qwen3_moe"))

    def test_it_traces_as_one_graph(self, saved):
        model = ms.from_pretrained(saved, "nvfp4", dense_format="nvfp4")
        traced = torch.compile(model, fullgraph=True, backend="eager")
        assert torch.equal(*(m(input_ids(), use_cache=False).logits for m in (traced, model)))

    @pytest.mark.gpu
    def test_it_can_be_captured(self, saved):
        model, ids = ms.from_pretrained(saved, "nvfp4", device="cuda"), input_ids().cuda()
        inputs = {"attention_mask": torch.ones(1, 1, 12, 12, dtype=torch.bool, device="cuda").tril()}
        expected = model(ids.flip(1), **inputs, use_cache=False).logits
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = model(ids, **inputs, use_cache=False).logits
        ids.copy_(ids.flip(1))
        graph.replay()
        assert torch.equal(logits, expected)

    def test_one_layers_weights_are_unpacked_at_a_time(self, saved, monkeypatch):
        alive, counts, stack = weakref.WeakSet(), [], experts_module.stack

        def watched_stack(*arguments):
            alive.add(stacked := stack(*arguments))
            counts.append(len(alive))
            return stacked

        monkeypatch.setattr(experts_module, "stack", watched_stack)
        ms.from_pretrained(saved, "nvfp4")
        assert (counts, len(alive)) == ([1, 2, 3, 1, 2, 3], 0)

    @pytest.mark.parametrize("key", [QUERY_KEY, "model.norm.weight", "model.layers.1.mlp.gate.weight"])
    def test_a_tensor_is_never_made_up(self, folder, key):
        edit_tensors(folder, lambda tensors: tensors.update({key: tensors[key][1:].clone()}))
        with pytest.raises(ValueError, match=rf"{key} in model\.safetensors .* has shape"):
            ms.from_pretrained(folder)
        edit_tensors(folder, lambda tensors: tensors.pop(key))
        with pytest.raises(ValueError, match=rf"model\.safetensors .* lists no tensor {key}"):
            ms.from_pretrained(folder)

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"format": "int3"}, "int3"),
            ({"dense_format": "bf16"}, "dense_format is 'bf16'"),
            ({"input_format": "mxfp8"}, "mxfp8"),
            ({"format": "nvfp4", "input_format": "nvfp4"}, "needs calibrated scales"),
            ({"device": "meta"}, "device is 'meta'"),
        ],
    )
    def test_bad_arguments_are_refused(self, saved, arguments, message, tmp_path):
        for folder in (saved, save(dense_model(), tmp_path)):
            with pytest.raises(ValueError, match=message):
                ms.from_pretrained(folder, **arguments)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"model_type": "ours", "auto_map": {"AutoConfig": "code.Config"}}, "no code is run"),
            ({"model_type": "vit"}, "causal language model"),
            ({"model_type": "gpt2"}, "torch.nn.Linear"),
            ({"model_type": "qwen2_moe"}, r"lists no tensor model\.layers\.0\.mlp\.experts"),
            ({"num_hidden_layers": 10**9}, "at most 10000"),
            ({"hidden_size": "64"}, r"transformers refuses config\.json"),
        ],
    )
    def test_a_model_that_it_cannot_build_is_refused(self, changes, message, tmp_path):
        edit_json(save(dense_model(), tmp_path) / "config.json", **changes)
        with pytest.raises(ValueError, match=message):
            ms.from_pretrained(tmp_path)

    def test_linear_layers_whose_weights_the_model_reads_stay_its_own(self, tmp_path, device):
        model = ms.from_pretrained(save(original := family("mamba"), tmp_path), "fp8_channel", device=device)
        assert type(model.backbone.layers[0].mixer.dt_proj) is torch.nn.Linear
        assert ("fp8_channel", None) in formats(model).values()
        assert_same_logits(model, original, limit=0.2)  # E4M3 keeps four bits.

    def test_a_terminal_is_shown_a_bar(self, saved, monkeypatch, capsys):
        ms.from_pretrained(saved)
        assert "Loading" not in capsys.readouterr().err
        monkeypatch.setenv("TTY_COMPATIBLE", "1")
        monkeypatch.setenv("TERM", "xterm")
        ms.from_pretrained(saved)
        assert re.search(r"Loading .*100%", capsys.readouterr().err)


class TestSwitch:
    @pytest.fixture
    def experts(self, device):
        model = family("qwen3_moe").to(device)
        model.set_experts_implementation("moesaic")
        return expert_block(model).experts

    @staticmethod
    def call(experts):
        generator = torch.Generator().manual_seed(0)
        x, weights = 3 * torch.randn(9, HIDDEN, generator=generator), torch.rand(9, 2, generator=generator)
        ids = torch.randint(NUM_EXPERTS, (9, 2), generator=generator).to(experts.down_proj.device)
        return experts(x.bfloat16().to(experts.down_proj), ids, weights.bfloat16().to(experts.down_proj))

    @torch.no_grad()
    def error(self, experts):
        y, own = self.call(experts), copy.deepcopy(experts).float()
        own.config._experts_implementation = "eager"
        return relative_l2(y, self.call(own))

    def test_changed_weights_are_packed_again_in_place(self, experts):
        assert self.error(experts) < MAX_ERROR
        address = experts._moesaic_copy.moe.packed.data_ptr()
        experts.load_state_dict({key: value.flip(0) for key, value in experts.state_dict().items()})
        assert self.error(experts) < MAX_ERROR
        experts.down_proj = torch.nn.Parameter(-experts.down_proj)
        assert self.error(experts) < MAX_ERROR
        assert experts._moesaic_copy.moe.packed.data_ptr() == address
        assert self.error(experts.half().cpu()) < MAX_ERROR
        assert list(experts.state_dict()) == ["gate_up_proj", "down_proj"]

    @pytest.mark.parametrize("kind", ["swiglu", "swiglu_step", "swiglu_oai", "geglu", "geglu_tanh"])
    def test_an_activation_is_known_by_what_it_computes(self, experts, kind):
        activation, experts.limit = ms.Activation(kind, limit=2.0), 2.0
        experts._apply_gate = lambda gate_up: activate(activation, *gate_up.chunk(2, dim=-1))
        self.call(experts)
        assert experts._moesaic_copy.moe.activation == activation

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            (lambda experts: setattr(experts, "act_fn", torch.nn.Hardswish()), "activation"),
            (lambda experts: experts.float(), "float32"),
        ],
    )
    def test_what_we_cannot_run_goes_to_the_models_own_code_with_a_warning(self, experts, change, reason):
        change(experts)
        with pytest.warns(UserWarning, match=f"Qwen3MoeExperts runs its own code.*{reason}"):
            y = self.call(experts)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            self.call(experts)
        experts.config._experts_implementation = "eager"
        assert torch.equal(y, self.call(experts))

    def test_training_is_refused(self, experts):
        with pytest.raises(RuntimeError, match="computes no gradients"):
            self.call(experts.train())

    def test_it_traces_as_one_graph_after_one_call(self, experts):
        arguments = torch.ones(3, HIDDEN).bfloat16(), torch.ones(3, 2).long(), torch.ones(3, 2)
        arguments = [argument.to(experts.down_proj.device) for argument in arguments]
        y = torch.compile(experts, backend="eager")(*arguments)
        torch.compiler.reset()
        assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*arguments), y)

    def test_importing_moesaic_first_registers_it_and_leaves_no_finder(self):
        code = """if True:
            import importlib, sys, torch
            finders = list(sys.meta_path)
            import moesaic
            assert "transformers" not in sys.modules
            assert sys.meta_path == finders
            importlib.invalidate_caches()
            from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
            assert "moesaic" in ALL_EXPERTS_FUNCTIONS
            loader = importlib.util.find_spec("transformers.integrations.awq").loader
            assert "moesaic" not in type(loader).__module__
        """
        subprocess.run([sys.executable, "-c", code], check=True, timeout=300)

    def test_importing_moesaic_last_registers_it_too(self, monkeypatch):
        table = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
        monkeypatch.delitem(table._global_mapping, "moesaic")
        ms.integrations.transformers.register_when_imported()
        assert "moesaic" in table
