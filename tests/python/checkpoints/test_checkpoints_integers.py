"""Integer checkpoints beyond those that their producers wrote for test_checkpoints_quantized.py."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moesaic as ms
from moesaic._files.json import Fields
from moesaic._reference import relative_l2
from moesaic.checkpoints.config import read_config
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.integers import Integers, as_packed
from moesaic.checkpoints.layer import LayerReader
from moesaic.checkpoints.schemes import ct_formats
from moesaic.checkpoints.share import Split
from support import local_hub
from support.cases import MAX_ERROR, seeded
from support.paths import DATA
from support.tiny_models import edit_json, edit_tensors, family, input_ids, save, typical_error

FOLDER = DATA / "checkpoints"
EXPERTS = "model.layers.0.mlp.experts"
CT = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


@pytest.fixture
def copy_of(tmp_path):
    def copy(name, **changes):
        folder = shutil.copytree(FOLDER / name, tmp_path / name)
        edit_json(folder / "config.json", quantization_config=settings_of(name) | changes)
        return folder

    return copy


def settings_of(name):
    return json.loads((FOLDER / name / "config.json").read_text())["quantization_config"]


def assert_gives_the_output_of(name, folder, size=1, **options):
    values = load_file(FOLDER / name / "expected.safetensors")
    blocks = (
        ms.load_moe(folder, layer=0, input_format=None, tp=(rank, size), **options) for rank in range(size)
    )
    y = sum(block(values["x"].to(block.experts.packed.device)).cpu().double() for block in blocks)
    assert relative_l2(y, values["y"]) < MAX_ERROR


def words(codes, bits=4, order=None):
    """Along the last axis, the lowest first."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    return ((codes if order is None else codes[..., order]) << torch.arange(0, 32, bits)).sum(-1).int()


def codes_of(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def stored_as(convention, bits, codes, scales, zeros):
    if convention == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": words(codes.mT, 4, order),
            "scales": scales.mT,
            "qzeros": words(zeros.mT, 4, order),
        }
    if convention == "packed":
        members = words(codes, bits), scales, words(zeros.mT, bits).mT
        return dict(zip(("weight_packed", "weight_scale", "weight_zero_point"), members, strict=True))
    if convention == "signed":
        members = (codes - 2**bits // 2).char(), scales, (zeros - 2**bits // 2).char()
        return dict(zip(("weight", "weight_scale", "weight_zero_point"), members, strict=True))
    ones = words(torch.ones(32 // bits), bits) if convention == "gptq" else 0
    return {"qweight": words(codes, bits).mT, "scales": scales.mT, "qzeros": words(zeros.mT, bits) - ones}


@pytest.mark.parametrize("group_size", [32, 96, 128, 256, None])
@pytest.mark.parametrize(
    ("convention", "bits"),
    [("awq", 4), *((name, bits) for name in ("gptq", "gptq_v2", "packed", "signed") for bits in (4, 8))],
)
def test_each_convention_is_read_by_its_formula(convention, bits, group_size, device):
    """Zero points of 0 borrow from their neighbours in GPTQ's first version."""
    generator, groups = seeded(0), torch.arange(416) // (group_size or 416)
    codes = torch.randint(2**bits, (2, 24, 416), generator=generator)
    zeros = torch.randint(2**bits, (2, 24, groups[-1] + 1), generator=generator)
    scales, zeros[:, ::3] = torch.randn(zeros.shape, generator=generator).half(), 0
    tensors = {
        name: each.to(device) for name, each in stored_as(convention, bits, codes, scales, zeros).items()
    }
    q = Integers(convention, bits, group_size, is_symmetric=False).unpack(tensors)
    assert torch.equal(q.dequantize().cpu(), (codes - zeros[..., groups]) * scales[..., groups].float())


@pytest.mark.parametrize(("k", "group_size"), [(128, 128), (192, 128), (96, 32), (50, -1)])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_what_is_written_reads_back(format, k, group_size):
    q = ms.quantize(torch.randn(13, k, generator=seeded(0)), format, group_size=group_size)
    zeros = torch.randint(16, q.scales.shape, generator=seeded(1), dtype=torch.uint8)
    for matrix in (q, ms.QuantizedTensor(format, q.data, q.scales, zeros=zeros)):
        integers, tensors = as_packed(matrix)
        assert k % (integers.group_size or k) == 0
        assert torch.equal(integers.unpack(tensors, k).dequantize(), matrix.dequantize())


@pytest.mark.parametrize("size", [2, 4, 5, 8, 11])
@pytest.mark.parametrize("name", ["gptq", "ct_w8a16"])
def test_ranks_may_split_a_group(name, size):
    assert_gives_the_output_of(name, FOLDER / name, size)


def test_auto_takes_fp8_inputs_only_for_whole_groups_of_128():
    checkpoint = Checkpoint(FOLDER / "ct_w4afp8")
    readers = (
        LayerReader(checkpoint, read_config(checkpoint), 0, torch.device("cpu"), tp=Split(0, size))
        for size in (1, 2, 4)
    )
    assert [each.input_format("auto", "int4", "h100") for each in readers] == [
        "fp8_channel",
        "fp8_channel",
        None,
    ]
    group = settings_of("ct_w4afp8")["config_groups"]["group_0"]
    group["weights"]["group_size"] = 64
    assert ct_formats(Fields(group, "a config")).inputs is None


def test_ranks_that_quantise_get_the_whole_layers_scales(tmp_path):
    folder, x = save(family("qwen3_moe", moe_intermediate_size=256), tmp_path), torch.randn(9, 64).bfloat16()
    whole = ms.load_moe(folder, layer=1, format="int4")(x)
    parts = sum(ms.load_moe(folder, layer=1, format="int4", tp=(rank, 3))(x).double() for rank in range(3))
    assert relative_l2(whole, parts) < MAX_ERROR


def shuffle_inputs(tensors, module, order):
    tensors[f"{module}.qweight"] = words(codes_of(tensors[f"{module}.qweight"].T)[:, order]).T.contiguous()
    tensors[f"{module}.g_idx"] = tensors[f"{module}.g_idx"][order]


def reorder_channels(tensors):
    """The same experts, but down's groups are scattered."""
    for idx in range(2):
        order = torch.randperm(256, generator=seeded(idx))
        shuffle_inputs(tensors, f"{EXPERTS}.{idx}.down_proj", order)
        for module in (f"{EXPERTS}.{idx}.{role}_proj" for role in ("gate", "up")):
            tensors[f"{module}.qzeros"] = words(codes_of(tensors[f"{module}.qzeros"])[:, order])
            for key in (f"{module}.qweight", f"{module}.scales"):
                tensors[key] = tensors[key][:, order]


@pytest.mark.parametrize(("size", "format"), [(1, None), (4, None), (1, "bf16")])
def test_the_order_of_downs_inputs_is_folded_into_gate_and_up(copy_of, size, format, device):
    edit_tensors(folder := copy_of("gptq", desc_act=True), reorder_channels)
    assert_gives_the_output_of("gptq", folder, size, format=format, device=device)


def test_a_model_with_a_folded_order_is_saved_without_one(copy_of, tmp_path):
    edit_tensors(folder := copy_of("gptq", desc_act=True), reorder_channels)
    ms.from_pretrained(folder, dense_format="int8").save_pretrained(tmp_path / "saved")
    assert_gives_the_output_of("gptq", tmp_path / "saved")


def test_saved_experts_have_one_size_of_group_where_down_ends_in_half_of_one(tmp_path):
    source = save(
        family("qwen3_moe", hidden_size=128, moe_intermediate_size=192, num_hidden_layers=1),
        tmp_path / "source",
    )
    ms.from_pretrained(source, "int4").save_pretrained(tmp_path / "saved")
    groups = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["config_groups"]
    assert [group["weights"]["group_size"] for group in groups.values()] == [64]


def with_groups_of_64(tensors):
    for key in [key for key in tensors if key.endswith("g_idx")]:
        tensors[key] = torch.arange(len(tensors[key]), dtype=torch.int32) // 64
        for other in (key.replace("g_idx", name) for name in ("scales", "qzeros")):
            tensors[other] = tensors[other].repeat_interleave(2, dim=0)


@pytest.mark.parametrize("module", [f"{EXPERTS}.1.gate_proj", "model.layers.0.self_attn.o_proj"])
def test_any_other_order_is_refused_by_name(copy_of, module):
    edit_tensors(folder := copy_of("gptq", group_size=64), with_groups_of_64)
    assert_gives_the_output_of("gptq", folder)
    edit_tensors(folder, lambda tensors: shuffle_inputs(tensors, module, torch.arange(128).roll(1)))
    with pytest.raises(ValueError, match=rf"{module}\.g_idx in .* reorders the inputs \(desc_act"):
        ms.from_pretrained(folder)


def test_a_g_idx_with_uneven_groups_is_refused(copy_of):
    edit_tensors(
        folder := copy_of("gptq"), lambda tensors: tensors[f"{EXPERTS}.1.down_proj.g_idx"][:3].fill_(1)
    )
    with pytest.raises(ValueError, match=r"down_proj\.g_idx in .* does not give each group 128 inputs"):
        ms.load_moe(folder, layer=0)


@pytest.mark.parametrize("name", ["awq", "gptq", "ct_w4a16_asym", "ct_w8a8"])
def test_inspect_needs_only_the_headers(name, moesaic, monkeypatch, tmp_path):
    with local_hub.serve(monkeypatch, tmp_path) as hub:
        hub.commit(FOLDER / name)
        remote = json.loads(moesaic("inspect", local_hub.NAME, "--json", "-").out)
    assert hub.downloads == ["config.json"]
    assert remote["layers"] == json.loads(moesaic("inspect", FOLDER / name, "--json", "-").out)["layers"]


def test_inspect_believes_desc_act_where_it_cannot_see_g_idx(copy_of, moesaic, monkeypatch, tmp_path):
    with local_hub.serve(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(copy_of("gptq", desc_act=True))
        assert "desc_act" in moesaic("inspect", local_hub.NAME).err


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq", {"quant_method": "auto-round", "sym": False}),
        (
            "gptq",
            {
                "quant_method": "gptq",
                "bits": 8,
                "sym": False,
                "dynamic": {r"+:.*experts\.": {"bits": 4}, "-:x": {}},
            },
        ),
        ("gptq_v2", {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False, "format": "gptq_v2"}),
        (
            "gptq_v2",
            {"quant_method": "auto-round", "bits": 8, "group_size": -1, "packing_format": "auto_round"},
        ),
        ("awq", {"quant_method": "auto-round", "group_size": 64, "packing_format": "auto_round:auto_awq"}),
        ("auto_round", {"quant_method": "gptq", "sym": True, "checkpoint_format": "gptq_v2"}),
    ],
    ids=[
        "AutoRound's v1",
        "dynamic",
        "format",
        "AutoRound's v2",
        "AutoRound's AWQ",
        "symmetric, in the wrong version",
    ],
)
def test_other_configs_describe_the_same_tensors(name, settings, copy_of):
    edit_json((folder := copy_of(name)) / "config.json", quantization_config=settings)
    assert_gives_the_output_of(name, folder)


def test_gptqs_settings_may_have_a_file_of_their_own(copy_of, tmp_path):
    edit_json((folder := copy_of("gptq")) / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps(settings_of("gptq")))
    ms.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert_gives_the_output_of("gptq", tmp_path / "saved")


def test_w4afp8_has_twos_complement_in_nibbles(copy_of):
    def edit(tensors):
        for key in [key for key in tensors if key.endswith(".weight_scale")]:
            codes = tensors[key.removesuffix("_scale")]
            tensors[key.removesuffix("_scale")] = codes[:, ::2] & 15 | codes[:, 1::2] << 4
            tensors[f"{key}_inv"] = tensors.pop(key)

    edit_tensors(folder := copy_of("ct_w4afp8"), edit)
    edit_json(folder / "config.json", quantization_config={"quant_method": "w4afp8"})
    assert_gives_the_output_of("ct_w4afp8", folder)


def test_experts_may_be_stacked(copy_of, device):
    def edit(tensors):
        for name in ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape"):
            for stack, roles in (("gate_up", ("gate", "up")), ("down", ("down",))):
                rows = (
                    [tensors.pop(f"{EXPERTS}.{idx}.{role}_proj.{name}") for role in roles] for idx in range(2)
                )
                tensors[f"{EXPERTS}.{stack}_proj.{name}"] = torch.stack(list(map(torch.cat, rows)))

    edit_tensors(folder := copy_of("ct_w4a16_asym"), edit)
    assert_gives_the_output_of("ct_w4a16_asym", folder, 3, device=device)
    assert ms.from_pretrained(folder).model.layers[0].mlp.experts.format == "int4"


def test_a_stand_in_for_kimi_k2_matches_transformers(tmp_path):
    """Only the routed experts are integers, in groups of 32."""
    folder = save(family("deepseek_v3"), tmp_path / "int4")
    decoded = shutil.copytree(folder, tmp_path / "decoded")

    def edit(tensors, keeps_codes):
        for key in [key for key in tensors if ".experts." in key]:
            q = ms.quantize(tensors.pop(key), "int4", group_size=32)
            own = as_packed(q)[1] if keeps_codes else {"weight": q.dequantize().bfloat16()}
            tensors |= {key.removesuffix("weight") + name: each for name, each in own.items()}

    edit_tensors(folder, lambda tensors: edit(tensors, True))
    edit_tensors(decoded, lambda tensors: edit(tensors, False))
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "actorder": None}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    edit_json(
        folder / "config.json", model_type="kimi_k2", quantization_config=CT | {"config_groups": groups}
    )
    model, original = ms.from_pretrained(folder), family("deepseek_v3").from_pretrained(decoded).float()
    assert model.model.layers[1].mlp.experts.format == "int4"
    assert typical_error(model(input_ids()).logits, original(input_ids()).logits.detach()) < 2e-2
    assert model.generate(input_ids(), max_new_tokens=3, do_sample=False).shape == (2, 15)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"bits": 8}, "bits is 8 .* must be 4"),
        ("awq", {"group_size": 128}, "fits no format .* qweight torch.int32"),
        ("awq", {"quant_method": "gptq"}, "fits no format"),
        ("gptq", {"bits": 3}, "bits is 3 .* 4 or 8"),
        ("gptq", {"bits": 8}, "fits no format"),
        ("gptq", {"group_size": 16}, "group_size is 16 .* a multiple of 32"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"format": "gptq_v2"}, "the same as checkpoint_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq", {"dynamic": {".*down_proj": {"bits": 2}}}, r"down_proj: .*bits is 2"),
        ("gptq", {"dynamic": {"(": {}}}, "valid regular expressions"),
        ("auto_round", {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        ("auto_round", {"packing_format": "auto_round:mlx"}, "packing_format is 'auto_round:mlx'"),
    ],
)
def test_settings_that_would_be_misread_are_refused(name, changes, message, copy_of):
    with pytest.raises(ValueError, match=message):
        ms.load_moe(copy_of(name, **changes), layer=0)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("awq", "qzeros", None, "fits no format"),
        ("ct_w4a16_asym", "weight_zero_point", None, "fits no format"),
        ("ct_w4a16", "weight_scale", None, "fits no format"),
        ("gptq", "scales", lambda t: t * torch.nan, "has scale -?nan at expert 1"),
        ("gptq", "scales", lambda t: t.float(), "differs from the first expert"),
        ("ct_w4afp8", "weight", lambda t: t * 2, "must be from -8 to 7"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(name, key, change, message, copy_of):
    def edit(tensors):
        tensor = tensors.pop(f"{EXPERTS}.1.up_proj.{key}")
        tensors |= {f"{EXPERTS}.1.up_proj.{key}": change(tensor)} if change else {}

    edit_tensors(folder := copy_of(name), edit)
    with pytest.raises(ValueError, match=message):
        ms.load_moe(folder, layer=0)
