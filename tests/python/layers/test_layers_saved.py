"""Pickles and state dicts of every release keep loading."""

import copy
import pickle
import re
import zlib

import pytest
import torch

import moesaic as ms
from moesaic._reference import relative_l2
from support.cases import MAX_ERROR, Backend, assert_same_bits
from support.pairings import BLOCK_SCALED, PAIRINGS, Pairing, for_pairings, in_format, moe_case
from support.paths import DATA
from support.tiny_models import family, save

CPU = Backend(torch.device("cpu"), None)
RELEASED = sorted(DATA.glob("released/*/*.pt"))

# What a fixed layer packs to, in each layout that was ever released. Add to these, and change none.
CHECKSUMS = {
    "nvfp4_x_16bit": [0x9372D121],
    "nvfp4_x_nvfp4": [0x6E401D6D],
    "mxfp4_x_16bit": [0x47E7782F],
    "mxfp4_x_mxfp4": [0x24F7233D],
    "mxfp4_x_mxfp8": [0x24F7233D],
    "mxfp4_x_fp8_block": [0x47E7782F, 0xB7541E00],
    "mxfp4_x_fp8_block_ue8m0": [0x47E7782F, 0xB7541E00],
    "mxfp4_x_fp8_channel": [None, 0xB7541E00],
    "mxfp8_x_16bit": [0x7C2E8474],
    "mxfp8_x_mxfp8": [0xB8E2E562],
    "fp8_block_x_16bit": [0x33B02113],
    "fp8_block_x_fp8_block": [0xB368703E, 0x6BFBFF5E],
    "fp8_block_x_fp8_block_ue8m0": [0xB368703E, 0x6BFBFF5E],
    "fp8_block_x_fp8_channel": [0xB368703E, 0x6BFBFF5E],
    "fp8_block_x_fp8_tensor": [0xB43B5DCD, 0x6CA8D2AD],
    "fp8_channel_x_16bit": [0xF82D5299],
    "fp8_channel_x_fp8_block": [0xF560F37B, 0x0CE3220D],
    "fp8_channel_x_fp8_block_ue8m0": [0xF560F37B, 0x0CE3220D],
    "fp8_channel_x_fp8_channel": [0xF560F37B, 0x0CE3220D],
    "fp8_channel_x_fp8_tensor": [0xCABA4F64, 0x33399E12],
    "fp8_tensor_x_16bit": [0x140408F5],
    "fp8_tensor_x_fp8_block": [0x2BBC9ABF, 0x00031D97],
    "fp8_tensor_x_fp8_block_ue8m0": [0x2BBC9ABF, 0x00031D97],
    "fp8_tensor_x_fp8_channel": [0x2BBC9ABF, 0x00031D97],
    "fp8_tensor_x_fp8_tensor": [0x2CEFB74C, 0x07503064],
    "int4_x_16bit": [0xC5AEB156],
    "int4_x_fp8_block": [0xBF8B3484],
    "int4_x_fp8_block_ue8m0": [0xBF8B3484],
    "int4_x_fp8_channel": [0xBF8B3484],
    "int4_x_fp8_tensor": [0xCB42FF08],
    "int8_x_16bit": [0xBA6A35C6],
    "bf16_x_16bit": [0xEFD0A922],
    "fp16_x_16bit": [0xC6C0B8D7],
}


def stamp_of(layer):
    return bytes(layer.state_dict()["_extra_state"].tolist()).decode()


def state_with(layer, pattern, replacement):
    stamp = re.sub(pattern, replacement, stamp_of(layer))
    return layer.state_dict() | {"_extra_state": torch.tensor(list(stamp.encode()), dtype=torch.uint8)}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_what_a_release_saved_gives_its_output(device, path):
    pickled, state, inputs, expected = torch.load(path, weights_only=False)
    emptied = copy.deepcopy(pickled).to(device)
    for parameter in emptied.parameters():
        parameter.data.zero_()
    emptied.load_state_dict(state)
    limit = 2e-2 if "-x-" in path.stem and device.type == "cuda" else MAX_ERROR
    for layer in (pickled.to(device), emptied):
        assert relative_l2(layer(*(tensor.to(device) for tensor in inputs)).cpu(), expected.double()) < limit


@pytest.mark.parametrize("dense_format", ["nvfp4", "bf16"])
def test_a_block_with_shared_experts_takes_the_state_that_the_first_release_saved(
    device, dense_format, tmp_path
):
    """It held them as linear layers."""
    _, state, (x,), expected = torch.load(
        DATA / f"released/cf33de9/block-gated-{dense_format}.pt", weights_only=False
    )
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "num_experts": 4}
    folder = save(family("qwen3_5_moe_text", **sizes, initializer_range=0.01), tmp_path)
    options = {"format": "nvfp4", "dense_format": None if dense_format == "bf16" else dense_format}
    block = ms.load_moe(folder, layer=1, **options, device=device)
    assert isinstance(block.shared, ms.SharedExperts)
    with pytest.warns(UserWarning, match="separate linear layers"):
        block.load_state_dict(state)
    assert relative_l2(block(x.to(device)).cpu(), expected.double()) < MAX_ERROR


def test_there_are_saved_layers_to_load():
    assert len(RELEASED) >= 31


def packed_checksum(pairing):
    idx = torch.arange(2 * 160 * 160).view(2, 160, 160)
    values = ((idx**2 % 251 - 125) * 2 ** (idx // 16 % 7)).float()
    gate, up, down = (in_format(w, pairing.format) for w in (values, -values, values.mT))
    scales = (1.0, 2.0) if pairing.input_format in ("nvfp4", "fp8_tensor") else None
    biases = {"up_bias": values[:, 0], "down_bias": values[:, 1]}
    moe = ms.MoE(
        gate=gate, up=up, down=down, **biases, input_format=pairing.input_format, input_scales=scales
    )
    return int(re.search(r"layout (\d+)", stamp_of(moe))[1]), zlib.crc32(moe.packed.numpy().tobytes())


@for_pairings(PAIRINGS)
def test_packed_bytes_change_only_with_their_layouts_version(pairing):
    version, checksum = packed_checksum(pairing)
    assert CHECKSUMS[str(pairing)][version - 1 :] == [checksum]


def test_the_release_in_a_stamp_is_no_obstacle():
    layer, source = (moe_case(Pairing("nvfp4"), 5, seed=seed).build(CPU) for seed in (0, 1))
    layer.load_state_dict(state_with(source, r"moesaic \S+,", "moesaic 0.0.1,"))
    assert_same_bits(layer.packed, source.packed)


@pytest.mark.parametrize(
    ("pairing", "layout"),
    [(Pairing("nvfp4"), "99"), *((pairing, "7cad0b7b") for pairing in BLOCK_SCALED)],
    ids=str,
)
def test_an_unknown_layout_is_refused_and_changes_nothing(pairing, layout):
    layer, source = (moe_case(pairing, 5, seed=seed).build(CPU) for seed in (0, 1))
    before, message = layer.packed.clone(), f"packed for .*layout {layout}.*Update moesaic.*checkpoint"
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state_with(source, r"layout \d+", f"layout {layout}"))
    assert_same_bits(layer.packed, before)
    state = source.__getstate__() | {"_layer": re.sub(r"layout \d+", f"layout {layout}", stamp_of(source))}
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(source)).__setstate__(state)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_quantized", "QuantizedTensor"), ("_plan", "Plan"), ("_block", "MoEBlock"), ("_router", "Router")],
)
def test_a_pickle_finds_a_class_in_the_module_where_it_once_was(module, name):
    assert pickle.loads(f"cmoesaic.{module}\n{name}\n.".encode()) is getattr(ms, name)
