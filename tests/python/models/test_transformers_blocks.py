"""A model's expert blocks, as one call of the library each."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import moesaic as ms
from moesaic._modules.block_call import BlockCall
from moesaic._reference import relative_l2
from support.cases import MAX_ERROR, assert_same_bits, seeded
from support.tiny_models import (
    FAMILIES,
    HIDDEN,
    INTERMEDIATE,
    assert_same_logits,
    expert_block,
    family,
    input_ids,
    save,
)

IN_PARTS = ("deepseek_v4 by hash", "nemotron_h with Mamba and a latent")
either_way = pytest.mark.parametrize("fuses", [False, True], ids=["shared apart", "shared fused"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its shared experts have a gate."""
    model = family("qwen3_next", shared_expert_intermediate_size=INTERMEDIATE)
    return save(model, tmp_path_factory.mktemp("model"))


@pytest.fixture
def calls(monkeypatch):
    """The library's calls of whole blocks."""
    found, run = [], BlockCall.run
    monkeypatch.setattr(BlockCall, "run", lambda call, *args: (found.append(call), run(call, *args))[1])
    return found


def tokens(count=7):
    return torch.randn(1, count, HIDDEN, generator=seeded(1)).bfloat16()


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def logits(model):
    return model(input_ids().to(model.device), use_cache=False).logits


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in IN_PARTS])
def test_each_familys_block_is_one_call_that_gives_what_its_own_code_does(name, device, calls, tmp_path):
    original = family(name, **{"mlp_layer_types": ["moe"] * 2} if name == "deepseek_v4" else {})
    has_shared = any("shared" in key for key in original.state_dict())
    model = ms.from_pretrained(save(original, tmp_path), device=device, fuse_shared_experts=has_shared)
    block, x = expert_block(model), tokens().to(device)
    calls.clear()
    ours, own = as_tuple(block(x)), as_tuple(type(block).forward(block, x))
    assert [call.shared is not None for call in calls] == [has_shared]
    assert [each.shape for each in ours] == [each.shape for each in own]
    assert all(relative_l2(*pair) < MAX_ERROR for pair in zip(ours, own, strict=True))
    assert_same_logits(model, original)


@pytest.mark.parametrize("name", IN_PARTS)
def test_other_blocks_keep_their_own_code(name, tmp_path):
    with pytest.warns(UserWarning, match=r"changes nothing in 1 blocks, such as model\.layers\.1"):
        model = ms.from_pretrained(save(family(name), tmp_path), fuse_shared_experts=True)
    assert "forward" not in vars(expert_block(model))


def _own(block, x, factor=1, weigh=torch.sigmoid, roll=0, feed=torch.clone):
    rows = x.view(-1, HIDDEN)
    _, weights, ids = block.gate(rows)
    routed = block.experts(feed(rows), ids.roll(roll, 1), weights * factor)
    return (routed + weigh(block.shared_expert_gate(rows)) * block.shared_expert(rows)).view(x.shape)


@pytest.mark.parametrize(
    "change", [{}, {"factor": 1.1}, {"weigh": torch.tanh}, {"roll": 1}, {"feed": torch.neg}], ids="-".join
)
def test_a_block_that_computes_anything_else_is_left_alone(saved, monkeypatch, change):
    monkeypatch.setattr(qwen.Qwen3NextSparseMoeBlock, "forward", lambda block, x: _own(block, x, **change))
    assert ("forward" in vars(expert_block(ms.from_pretrained(saved)))) == (not change)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss"])
def test_the_probe_is_not_misled_by_the_near_ties_of_many_experts(name, tmp_path):
    count = {"num_experts" if name == "qwen3_next" else "num_local_experts": 512}
    model = family(name, **count, num_experts_per_tok=10, intermediate_size=16, moe_intermediate_size=16)
    for key, tensor in model.state_dict().items():  # Trained routers' logits share a large part.
        if key.endswith(("gate.weight", "router.weight", "router.bias")):
            tensor += 3 * tensor[0].clone() if tensor.dim() == 2 else 4
    model = ms.from_pretrained(save(model, tmp_path))
    assert all("forward" in vars(expert_block(model, layer)) for layer in range(2))


def test_shared_experts_that_compute_anything_else_stay_linear_layers(saved, monkeypatch):
    def clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x).clamp(max=10))

    monkeypatch.setattr(qwen.Qwen3NextMLP, "forward", clamped)
    with pytest.warns(UserWarning, match="changes nothing in 2 blocks"):
        model = ms.from_pretrained(saved, fuse_shared_experts=True)
    assert isinstance(expert_block(model).shared_expert.up_proj, ms.Linear)


def test_by_default_every_name_is_kept_and_fused_shared_experts_are_held_once(saved, tmp_path):
    apart, fused = (ms.from_pretrained(saved, fuse_shared_experts=each) for each in (False, True))
    own = {key for key in family("qwen3_next").state_dict() if ".mlp." in key and ".experts." not in key}
    assert own < apart.state_dict().keys()
    assert [name for name, _ in expert_block(fused).shared_expert.named_parameters()] == ["packed"]
    with pytest.raises(ValueError, match="Load the model without fuse_shared_experts"):
        fused.save_pretrained(tmp_path / "saved")
    apart.save_pretrained(tmp_path / "saved")
    assert_same_bits(logits(ms.from_pretrained(tmp_path / "saved", fuse_shared_experts=True)), logits(fused))


@either_way
@pytest.mark.parametrize("part", ["gate", "experts", "shared_expert", "shared_expert_gate"])
def test_a_parts_hooks_run_and_so_does_what_takes_its_place(saved, part, fuses):
    block, seen = expert_block(ms.from_pretrained(saved, fuse_shared_experts=fuses)), []
    expected, module = block(tokens()), getattr(block, part)
    with module.register_forward_hook(lambda *_: seen.append("hook")):
        assert relative_l2(block(tokens()), expected) < MAX_ERROR
    with torch.nn.modules.module.register_module_forward_hook(
        lambda each, *_: seen.extend(["any"] * (each is module))
    ):
        block(tokens())

    own_forward = module.forward
    module.forward = lambda *arguments: (seen.append("patch"), own_forward(*arguments))[1]
    block(tokens())
    module.forward = own_forward

    class Adapter(torch.nn.Module):
        def forward(self, *arguments):
            seen.append("adapter")
            return module(*arguments)

    setattr(block, part, Adapter())
    assert relative_l2(block(tokens()), expected) < MAX_ERROR
    assert seen == ["hook", "any", "patch", "adapter"]


def test_recording_the_routers_logits_changes_no_bit(saved, device):
    model = ms.from_pretrained(saved, "nvfp4", device=device, batch_invariant=True)
    expected = logits(model)
    result = model(input_ids().to(device), use_cache=False, output_router_logits=True)
    assert [each.dtype for each in result.router_logits] == [torch.float32] * 2
    assert_same_bits(result.logits, expected)


@either_way
def test_a_copy_and_a_loaded_state_have_their_own_weights(saved, fuses, device, calls):
    model = ms.from_pretrained(saved, "nvfp4", fuse_shared_experts=fuses)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        block, x = expert_block(other.to(device)), tokens().to(device)
        expected = block(x)
        assert calls[-1].state.packed is block.experts.packed
        for parameter in block.parameters():
            parameter.data = torch.zeros_like(parameter)
        assert not block(x).any()
        other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        assert_same_bits(expert_block(other.to(device))(x), expected)


def test_the_experts_are_freed_with_the_model(saved):
    model = ms.from_pretrained(saved, fuse_shared_experts=True)
    gc.collect()
    gc.disable()
    try:
        packed = weakref.ref(expert_block(model).experts.packed)
        del model
        assert packed() is None
    finally:
        gc.enable()


@either_way
def test_a_block_traces_as_one_graph(saved, fuses, device):
    block = expert_block(ms.from_pretrained(saved, "nvfp4", device=device, fuse_shared_experts=fuses))
    torch.compiler.reset()
    graphs, x = [], tokens().to(device)
    traced = torch.compile(block, fullgraph=True, backend=lambda graph, _: (graphs.append(graph), graph)[1])
    assert_same_bits(traced(x), block(x))
    assert "moesaic.block" in graphs[0].code


@pytest.mark.parametrize("dense_format", [None, "nvfp4"])
def test_an_fp16_model_fuses_too(saved, dense_format, device):
    options = {"dense_format": dense_format, "dtype": "float16", "device": device}
    models = (
        ms.from_pretrained(saved, "nvfp4", fuse_shared_experts=each, **options) for each in (True, False)
    )
    assert relative_l2(*(expert_block(model)(tokens().half().to(device)) for model in models)) < MAX_ERROR


@pytest.mark.gpu
def test_a_decode_steps_block_is_one_launch_and_can_be_captured(saved, calls):
    model = ms.from_pretrained(saved, "nvfp4", dense_format="nvfp4", device="cuda", fuse_shared_experts=True)
    block, x = expert_block(model), tokens(1).cuda()
    expected = block(-x)
    assert calls[-1].plan(1).num_launches == 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(x)
    x.neg_()
    graph.replay()
    assert_same_bits(y, expected)


@either_way
def test_batch_invariant_binds_every_layer_and_block(saved, fuses, device):
    config = ms.Config("nvfp4", batch_invariant=True, fuse_shared_experts=fuses)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        saved, quantization_config=config, device_map=device
    )
    assert {module.batch_invariant for module in model.modules() if hasattr(module, "packed")} == {True}
    block, x = expert_block(model), tokens(150).to(device)
    whole = block(x)
    for count in (1, 9, 40):
        assert_same_bits(block(x[:, -count:]), whole[:, -count:])
    with pytest.raises(TypeError, match="batch_invariant"):
        ms.from_pretrained(saved, batch_invariant="yes")
