"""Files as people save them load as clean ones do, and damaged ones are refused by name."""

import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import moesaic as ms
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import add_up, list_items
from moesaic.integrations.transformers._outline import expert_readers
from moesaic.integrations.vllm._forecast import forecast
from support.paths import DATA
from support.tiny_models import edit_json, edit_tensors, skip_if_it_cannot_run

FOLDER = DATA / "checkpoints"
INDEX = "model.safetensors.index.json"
CONVENTIONS = ["modelopt_mixed", "ct_mixed", "ct_fp8_block", "fp8", "deepseek_v4", "gpt_oss"]
NAMES = ("model_type", "hidden_act", "quant_method", "quant_algo", "fmt", "scale_fmt", "activation_scheme")
NAMES += ("expert_dtype", "type", "strategy", "format", "dtype")
OPTIONAL = ("producer", "kv_cache_quant_algo", "exclude_modules", "ignore", "modules_to_not_convert", "fmt")
OPTIONAL += ("activation_scheme", "symmetric", "dynamic", "format", "metadata", "architectures", "hidden_act")
ODD_VALUES = (
    None,
    True,
    0,
    -1,
    1,
    3,
    2**63,
    10**400,
    0.5,
    1e999,
    "",
    "x",
    "re:(",
    "..",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
)


@pytest.fixture(params=CONVENTIONS)
def folder(request, tmp_path):
    """In two shards. ModelOpt's settings are left only in its own file."""
    folder = shutil.copytree(FOLDER / request.param, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    shards = {key: f"model-{idx % 2}.safetensors" for idx, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=2))
    if (folder / "hf_quant_config.json").exists():
        edit_json(folder / "config.json", quantization_config=None)
    return folder


def survey(checkpoint, gpu):
    items = list(list_items(checkpoint, gpu, Conversion(), expert_readers))
    return add_up(items), forecast(checkpoint, items, gpu)


def outcome(folder):
    """All that the files decide, through each of the three ways in."""
    values = load_file(folder / "expected.safetensors")
    block, model = ms.load_moe(folder, layer=0), ms.from_pretrained(folder)
    skip_if_it_cannot_run(model.config.model_type)
    logits = model(values["input_ids"]).logits
    return block(values["x"]).tolist(), logits.tolist(), survey(Outline(folder), "rtx-pro-6000")


def rewrite(folder, change):
    """`change` is given each key and value of every JSON object, and returns the entries to keep for it."""

    def changed(pairs):
        return {key: value for pair in pairs for key, value in change(*pair).items()}

    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), object_pairs_hook=changed), indent=2))


def test_untidy_files_load_as_clean_ones(folder):
    expected = outcome(folder)
    rewrite(folder, lambda key, value: {key: value.swapcase() if key in NAMES and value else value})
    assert outcome(folder) == expected, "letter case"
    rewrite(folder, lambda key, value: {} if key in OPTIONAL or value is None else {key: value})
    assert outcome(folder) == expected, "optional keys"

    texts = {path: path.read_text().replace("\n", "\r\n") for path in folder.glob("*.json")}
    for encoding in ("utf-8-sig", "utf-16"):
        for path, text in texts.items():
            path.write_bytes(text.encode(encoding))
        assert outcome(folder) == expected, encoding


def test_links_as_in_the_hubs_cache_are_followed(folder, tmp_path):
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for idx, path in enumerate(sorted(folder.iterdir())):
        shutil.copy(path, tmp_path / f"blobs/{idx}")
        (snapshot / path.name).symlink_to(f"../../blobs/{idx}")
    assert outcome(snapshot) == outcome(folder)

    (snapshot / "model-1.safetensors").resolve().unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors links to .*blobs.*missing"):
        ms.from_pretrained(snapshot)


@pytest.mark.parametrize("folder", ["modelopt_mixed"], indirect=True)
@pytest.mark.parametrize("load", [ms.from_pretrained, lambda folder: ms.load_moe(folder, layer=0)])
class TestDamage:
    @pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", INDEX])
    @pytest.mark.parametrize("depth", [33, 100_000])
    def test_nesting_has_a_limit(self, folder, load, name, depth):
        (folder / name).write_text('{"a": ' + "[" * depth + "]" * depth + "}")
        with pytest.raises(ValueError, match=f"{name} has JSON more than 32 levels deep"):
            load(folder)

    @pytest.mark.parametrize("num_bytes", [0, 7, 100, -1])
    def test_a_truncated_shard_is_named_with_a_key(self, folder, load, num_bytes):
        path = folder / "model-1.safetensors"
        path.write_bytes(path.read_bytes()[:num_bytes])
        with pytest.raises(ValueError, match=r"the tensor model\.\S+ from model-1\.safetensors"):
            load(folder)

    def test_a_tensor_that_is_not_in_its_shard_is_named(self, folder, load):
        shards, key = json.loads((folder / INDEX).read_text())["weight_map"], "model.layers.0.mlp.gate.weight"
        (other,) = set(shards.values()) - {shards[key]}
        edit_json(folder / INDEX, weight_map=shards | {key: other})
        with pytest.raises(ValueError, match=f"the tensor {key} from {other}"):
            load(folder)

    def test_an_index_cannot_lead_to_a_good_file_outside(self, folder, load):
        shards = json.loads((folder / INDEX).read_text())["weight_map"]
        edit_json(folder / INDEX, weight_map={key: f"../model/{name}" for key, name in shards.items()})
        with pytest.raises(ValueError, match="must be inside its folder"):
            load(folder)

    def test_nothing_is_unpickled(self, folder, load):
        class Marker:
            def __reduce__(self):
                return Path.touch, (folder / "unpickled",)

        (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Marker()))
        shards = json.loads((folder / INDEX).read_text())["weight_map"]
        edit_json(folder / INDEX, weight_map=dict.fromkeys(shards, "pytorch_model.bin"))
        with pytest.raises(ValueError, match=r"from pytorch_model\.bin"):
            load(folder)
        (folder / INDEX).unlink()
        with pytest.raises(FileNotFoundError, match="Pickled weights are never read"):
            load(folder)
        assert not (folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("ct_nvfp4", "type", "int", r"config_groups\.\S+\.strategy is 'tensor_group'"),
        ("ct_nvfp4", "group_size", 128, "which 4 bits by 'tensor_group' of 128 are not"),
        ("ct_fp8_tensor", "symmetric", False, "symmetric is False"),
        ("ct_fp8_block", "block_structure", [64, 64], r"block_structure is \[64, 64\]"),
        ("ct_mixed", "targets", ["re:("], "targets is .* valid regular expressions"),
        (
            "ct_nvfp4",
            "transform_config",
            {"config_groups": {"u": {"apply": [{"location": "input"}]}}},
            "online",
        ),
        ("fp8", "weight_block_size", [1, 32], r"weight_block_size is \[1, 32\]"),
        ("fp8", "fmt", "e5m2", "fmt is 'e5m2'"),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_AWQ", "quant_algo is 'NVFP4_AWQ'"),
        ("gpt_oss", "quant_method", "hqq", "quant_method is 'hqq'"),
    ],
)
def test_a_scheme_that_we_do_not_compute_is_named(name, key, value, message, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / "model")
    rewrite(folder, lambda found, old: {found: value if found == key else old})
    with pytest.raises(ValueError, match=message) as refusal:
        ms.from_pretrained(folder)
    assert "config.json" in str(refusal.value)


def slots(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def refusals(folder, x):
    """Loading and inspecting each work, or raise what they document."""
    count = 0
    for run in (
        lambda: ms.load_moe(folder, layer=0)(x).isfinite().all(),
        lambda: survey(Outline(folder), "h100"),
    ):
        try:
            assert run()
        except (ValueError, FileNotFoundError):
            count += 1
    return count


def test_fuzzed_settings_load_or_are_refused(folder):
    rng, x, num_refusals = random.Random(0), load_file(folder / "expected.safetensors")["x"], 0
    texts = {path: path.read_text() for path in sorted(folder.glob("*.json"))}
    for _ in range(50):
        path = rng.choice([*texts, folder / "config.json"])
        if rng.random() < 0.2:
            damaged = bytearray(texts[path].encode())
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
            path.write_bytes(damaged)
        else:
            values = json.loads(texts[path])
            for container, key in rng.sample(list(slots(values)), 2):
                container[key] = rng.choice(ODD_VALUES)
            path.write_text(json.dumps(values))
        num_refusals += refusals(folder, x)
        path.write_text(texts[path])
    assert 0 < num_refusals < 100


@pytest.mark.parametrize("name", [*CONVENTIONS, "modelopt_gpt_oss", "ct_fp8_channel"])
def test_fuzzed_tensors_load_or_are_refused(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / "model")
    rng, x, num_refusals = random.Random(0), load_file(folder / "expected.safetensors")["x"], 0
    changes = [
        *(lambda t, dtype=dtype: t.float().to(dtype) for dtype in (torch.int32, torch.bool, torch.float64)),
        lambda t: t.flatten(),
        lambda t: t[None],
        lambda t: t.flatten()[0],
        lambda t: torch.atleast_1d(t)[:0],
        lambda t: torch.atleast_1d(t)[..., 1:],
        lambda t: torch.atleast_2d(t).mT,
    ]

    def edit(tensors):
        key = rng.choice(sorted(tensors))
        tensors[key] = rng.choice(changes)(tensors[key]).contiguous().clone()

    for _ in range(25):
        shutil.copy(FOLDER / name / "model.safetensors", folder)
        edit_tensors(folder, edit)
        num_refusals += refusals(folder, x)
    assert 0 < num_refusals < 50


class MappedSources(torch.overrides.TorchFunctionMode):
    """Lists the tensors that are sent to a device while they lie in a mapped checkpoint."""

    def __init__(self):
        super().__init__()
        self.shapes, self.num_sent = [], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        targets = (*args[1:], *(kwargs or {}).values())
        if func is torch.Tensor.to and any(isinstance(each, torch.device | str) for each in targets):
            self.num_sent += 1
            lines = [
                line for line in Path("/proc/self/maps").read_text().splitlines() if "model.safe" in line
            ]
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
            if any(start <= args[0].data_ptr() < stop for start, stop in spans):
                self.shapes.append(args[0].shape)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("format", [None, "mxfp8"])
@pytest.mark.parametrize("name", ["gpt_oss", "modelopt_nvfp4", "deepseek_v4"])
def test_nothing_goes_to_a_device_straight_from_a_mapped_file(name, format, device):
    """On a DGX Spark, that is 25 times as slow as through a buffer."""
    folder = FOLDER / name
    ms.from_pretrained(folder)  # Imports are slow under the mode.
    with MappedSources() as sources:
        ms.load_moe(folder, layer=0, format=format, device=device)
        ms.from_pretrained(folder, format, device=device)
    assert sources.num_sent > 0
    assert sources.shapes == []
