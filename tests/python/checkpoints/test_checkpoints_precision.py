"""What a checkpoint or a formula holds in FP32 stays so, however a model is loaded, moved or called."""

import copy
import pickle

import pytest
import torch

import moesaic as ms
from moesaic._reference import relative_l2
from support.tiny_models import HIDDEN, edit_tensors, expert_block, family, input_ids, save

NUM_TOKENS = 1000
WIDE = {"num_hidden_layers": 1, "intermediate_size": 32, "num_experts_per_tok": 6}
ROUTED = WIDE | {"n_routed_experts": 128, "moe_intermediate_size": 32}

# Each family's settings, the tensors that its file has in FP32, and its scores.
CASES = {
    "minimax_m2 with a bias": (
        WIDE | {"num_local_experts": 32, "num_experts_per_tok": 4},
        ["bias"],
        torch.sigmoid,
    ),
    "minimax_m2 with a router": (WIDE | {"num_local_experts": 128}, ["gate.weight"], torch.sigmoid),
    "qwen3_moe": (WIDE | {"num_experts": 128, "moe_intermediate_size": 32}, ["gate.weight"], torch.exp),
    "glm4_moe": (
        ROUTED | {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
        ["bias"],
        torch.sigmoid,
    ),
    "deepseek_v4": (
        ROUTED | {"mlp_layer_types": ["moe"], "layer_types": ["sliding_attention"]},
        ["bias"],
        lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    ),
}
MOVES = {
    "as loaded": lambda module: module,
    "to BF16": lambda module: module.to(torch.bfloat16),
    "each part to BF16": lambda module: module.apply(torch.nn.Module.bfloat16),
    "a copy to BF16": lambda module: copy.deepcopy(module).to("cpu", torch.bfloat16),
}


def tokens():
    return torch.randn(NUM_TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """A folder, and each token's experts as FP64 chooses them."""
    (settings, in_fp32, score), router = CASES[request.param], {"bias": torch.zeros(())}
    folder = save(family(request.param.split()[0], **settings), tmp_path_factory.mktemp("model"))

    def edit(tensors):
        for key, tensor in tensors.items():
            if key.endswith(("e_score_correction_bias", "gate.bias")):
                values = 7 + torch.rand(tensor.shape) / 4
                router["bias"] = tensors[key] = values if "bias" in in_fp32 else values.bfloat16()
            elif key.endswith(".gate.weight"):
                values = torch.randn(tensor.shape) / 8
                router["weight"] = tensors[key] = values if "gate.weight" in in_fp32 else values.bfloat16()

    edit_tensors(folder, edit)
    scores = score(tokens().double() @ router["weight"].double().T) + router["bias"].double()
    return folder, scores.topk(settings["num_experts_per_tok"]).indices.sort().values


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("is_whole", [False, True], ids=["load_moe", "from_pretrained"])
def test_tokens_get_the_experts_that_fp64_gives_them(case, is_whole, move, device):
    folder, expected = case
    loaded = (
        ms.from_pretrained(folder, device=device) if is_whole else ms.load_moe(folder, layer=0, device=device)
    )
    loaded = MOVES[move](loaded).to(device)
    block, chosen = expert_block(loaded, 0) if is_whole else loaded, []
    block.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].reshape(NUM_TOKENS, -1)))
    for narrows in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=narrows):
            block(tokens()[None].to(device))
        assert (chosen.pop().cpu().sort().values != expected).any(-1).sum() <= 1


def test_a_pickled_model_still_keeps_its_fp32_state(case):
    model = ms.from_pretrained(case[0])
    dtypes = {key: tensor.dtype for key, tensor in model.state_dict().items()}
    again = pickle.loads(pickle.dumps(model)).bfloat16()
    assert {key: tensor.dtype for key, tensor in again.state_dict().items()} == dtypes


def test_decay_rates_and_rotary_frequencies_stay_in_fp32(tmp_path):
    folder, key = save(family("qwen3_5_moe_text"), tmp_path), "layers.0.linear_attn.A_log"
    values = torch.tensor([1.001, 2.001])
    edit_tensors(
        folder, lambda tensors: tensors.update({each: values for each in tensors if each.endswith(key)})
    )
    model = ms.from_pretrained(folder).bfloat16()
    assert torch.equal(model.model.get_parameter(key), values)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert model(input_ids()).logits.dtype == torch.bfloat16


def test_a_quantised_linear_layer_keeps_its_fp32_bias(tmp_path):
    """The product cancels the part of the bias that BF16 holds."""
    folder, key = save(family("glm4_moe"), tmp_path), "model.layers.0.self_attn.v_proj"
    changes = {f"{key}.weight": -torch.eye(HIDDEN), f"{key}.bias": torch.full([HIDDEN], 1 + 2**-12)}
    edit_tensors(folder, lambda tensors: tensors.update(changes))
    linear = ms.from_pretrained(folder, dense_format="mxfp8").get_submodule(key)
    assert linear(torch.ones(1, HIDDEN).bfloat16()).unique().item() == 2**-12


def test_a_shared_experts_gate_stays_in_fp32(tmp_path):
    folder, x = save(family("qwen3_5_moe_text"), tmp_path), tokens()
    key = "model.layers.1.mlp.shared_expert_gate.weight"
    edit_tensors(folder, lambda tensors: tensors.update({key: tensors[key].float() * (1 + 2**-12)}))
    block = ms.load_moe(folder, layer=1)
    expected = block.shared(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(block.shared(x), expected)
    assert block.bfloat16().shared.weigher.dtype == torch.float32


@pytest.mark.parametrize("dense_format", [None, "mxfp8"])
@pytest.mark.parametrize("name", ["glm4_moe", "nemotron_h with Mamba and a latent"])
def test_fp16_tokens_do_not_narrow_what_lies_between_the_layers(name, dense_format, tmp_path):
    """The routed experts' intermediate is BF16, which holds values that FP16 does not."""

    def edit(tensors):
        for key, tensor in tensors.items():
            if key.endswith(("shared_experts.up_proj.weight", "fc1_latent_proj.weight")):
                tensor *= 2.0**17
            elif key.endswith(("shared_experts.down_proj.weight", "fc2_latent_proj.weight")):
                tensor *= 2.0 ** (-17 if name == "glm4_moe" else -34)

    edit_tensors(folder := save(family(name), tmp_path), edit)
    block, x = ms.load_moe(folder, layer=1, format="mxfp8", dense_format=dense_format), tokens()[:9]
    y = block(x.half())
    assert y.dtype == torch.float16
    assert relative_l2(y, block(x)) < 2**-8  # They differ by the output's rounding.
