"""Tuning: the search, the file, and that every plan which a hint can ask for is right."""

import copy
import json
import math
import pickle
import random
import re

import pytest
import torch

import moesaic as ms
from moesaic._files.tuning import Entry, Problem, add_entries, read_entries
from moesaic._native import DeviceSpec, device_spec
from moesaic._reference import relative_l2
from moesaic.bench.accuracy import error_limit
from moesaic.bench.formats import Formats
from moesaic.bench.model_layers import model_layers
from moesaic.bench.results import Measurement
from moesaic.bench.timing import Timing
from moesaic.bench.tuner import search
from moesaic.bench.workload import random_workload
from support.cases import Backend
from support.pairings import SAMPLE, Pairing, Size, for_both_layers, for_pairings, linear_case, moe_case
from support.paths import DATA
from support.tiny_models import family, save

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
H100 = DeviceSpec("NVIDIA H100 80GB HBM3", 90, 132, 232448)
VERSION_1 = DATA / "tuning_v1.json"
MIXED = DATA / "checkpoints/modelopt_mixed"
CHOICES = {"tile_rows": (256, 128, 64), "stages": (3, 4, 6)}


def search_table(times, wrong=()):
    """The default is 256 rows and 4 stages, and what the table leaves out takes 10."""
    timed = []

    def identify(hints):
        return hints.get("tile_rows", 256), hints.get("stages", 4)

    def measure(hints):
        timed.append(plan := identify(hints))
        elapsed = times.get(plan, 10.0)
        elapsed = elapsed.pop(0) if isinstance(elapsed, list) else elapsed
        return Measurement(Timing(elapsed, elapsed, elapsed), math.nan if plan in wrong else 1e-3, 1, 1, 0)

    return search(CHOICES, identify, measure, 6e-3), timed


def test_the_search_builds_on_its_best_and_times_each_plan_once():
    tuned, timed = search_table({(128, 4): 9.0, (128, 6): 8.0})
    assert (tuned.hints, tuned.default_us, tuned.tuned_us) == ({"tile_rows": 128, "stages": 6}, 10, 8)
    assert timed[:5] == [(256, 4), (128, 4), (64, 4), (128, 3), (128, 6)]
    assert tuned.num_plans == 5


def test_a_wrong_plan_never_wins():
    tuned, _ = search_table({(128, 4): 1.0, (64, 4): 9.0}, wrong=[(128, 4)])
    assert (tuned.hints, tuned.rejected) == ({"tile_rows": 64}, [{"tile_rows": 128}])


def test_a_wrong_default_ends_the_search():
    with pytest.raises(RuntimeError, match="default plan's relative error is nan"):
        search_table({}, wrong=[(256, 4)])


def test_one_lucky_time_does_not_win():
    tuned, _ = search_table({(64, 4): [8.0, 10.0, 9.9]})
    assert (tuned.hints, tuned.tuned_us) == ({}, 10)


def small_layer(device=CPU):
    return moe_case(Pairing("nvfp4"), 1).build(Backend(device, None))


def entry_for(layer, num_tokens=8, **hints):
    return Entry(device_spec(layer.packed.device), Problem.of(layer._config), 2, num_tokens, hints, 2.0, 1.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def test_a_file_of_version_1_opens():
    problem = Problem("experts", "nvfp4", None, "128x2048x768")
    assert read_entries(VERSION_1) == [
        Entry(H100, problem, 8, 1, {"stages": 8}, 2.0, 1.0),
        Entry(H100, Problem("linear", "fp8_block", "fp8_block", "512x4096"), 1, 16, {}, 3.0, 3.0),
    ]


def test_tuning_again_replaces_an_entry_and_keeps_the_others(path):
    layer = small_layer()
    first, other_device = entry_for(layer, stages=3), entry_for(layer)._replace(device=H100)
    add_entries(path, [first, other_device])
    add_entries(path, [again := entry_for(layer, stages=6), larger := entry_for(layer, 64)])
    assert read_entries(path) == [again, other_device, larger]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_reads_the_same_however_it_was_saved(path):
    text = VERSION_1.read_text().replace("nvfp4", "NVFP4").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert read_entries(path) == read_entries(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"entries"', '"entries":', "is not valid JSON"),
        ("moesaic tuning", "bench", "is not a tuning file"),
        ('"version": 1', '"version": 2', "has version 2, but moesaic .* reads up to 1"),
        ('"stages": 8', '"stages": "8"', r"entries\[0\].hints.stages is '8'"),
        ('"stages": 8', '"stage": 8', r"entries\[0\].hints.stage is 8 .* left out"),
        ('"stages": 8', '"engine": "cpu"', "must be one of mma, wgmma, wgmma_wide, block_scaled"),
        ('"num_tokens": 16', '"tokens": 16', r"entries\[1\].num_tokens is missing"),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, old, new, message):
    path.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message) as refusal:
        ms.load_tuning(small_layer(), path)
    assert str(path) in str(refusal.value)


def test_any_value_anywhere_is_read_or_refused_by_name(path):
    generator, outcomes = random.Random(0), set()
    for _ in range(400):
        document = json.loads(VERSION_1.read_text())
        parent, key = document, generator.choice(list(document) + ["entries"] * 6)
        while isinstance(child := parent[key], dict | list) and child and generator.random() < 0.85:
            parent, key = (
                child,
                generator.choice(range(len(child)) if isinstance(child, list) else list(child)),
            )
        parent[key] = generator.choice(
            [None, True, -1, 3, 2**70, 10**400, 0.5, math.inf, "", "x", [], [1], {}, {"a": 1}]
        )
        path.write_text(json.dumps(document))
        try:
            outcomes.add(type(read_entries(path)))
        except ValueError as error:
            outcomes.add(str(path) in str(error))
    assert outcomes == {list, True}


def test_a_file_for_another_device_or_layer_is_refused(path):
    layer = small_layer()
    with pytest.raises(ValueError, match=r"tuning_v1.json was tuned for NVIDIA H100 .* but the layer is on"):
        ms.load_tuning(layer, VERSION_1)
    add_entries(path, [entry_for(linear_case(Pairing("mxfp4"), 1).build(Backend(CPU, None)))])
    with pytest.raises(ValueError, match="has linear 160x416 in mxfp4, but not experts 5x416x160 in nvfp4"):
        ms.load_tuning(layer, path)
    with pytest.raises(ValueError, match="ReLU has none of moesaic's layers"):
        ms.load_tuning(torch.nn.ReLU(), path)


def test_a_model_has_its_matching_layers_tuned_and_copies_keep_that(path):
    linear = linear_case(Pairing("nvfp4"), 1).build(Backend(CPU, None))
    model = torch.nn.ModuleList([small_layer(), linear, small_layer()])
    add_entries(path, [entry_for(model[0], stages=3)])
    assert ms.load_tuning(model, path) == 2
    hints = [{"top_k": 2, "min_tokens": 5, "max_tokens": 8, "stages": 3}]
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [list(layer._layer.recipe.hints) for layer in each] == [hints, [], hints]


@pytest.mark.gpu
def test_a_layer_follows_its_file_for_the_batches_that_it_names(path):
    layer = small_layer(GPU)
    before = [layer.plan(num_tokens, 2) for num_tokens in range(1, 20)]
    add_entries(path, [entry_for(layer, 8, stages=2), entry_for(layer, 6, stages=5)])
    ms.load_tuning(layer, path)
    after = [layer.plan(num_tokens, 2) for num_tokens in range(1, 20)]
    assert [plan.stages for plan in after[3:8]] == [5, 5, 5, 2, 2]
    assert after[:3] + after[8:] == before[:3] + before[8:]
    assert not layer.cpu()._layer.recipe.hints
    assert layer.to(GPU).plan(8, 2).stages == 2


@pytest.mark.gpu
@for_both_layers
@for_pairings(SAMPLE)
def test_every_hint_leaves_the_answer_right(make_case, pairing):
    generator = random.Random(str(pairing))
    choices = {
        "engine": ["mma", "wgmma", "wgmma_wide", "block_scaled", "tcgen05"],
        "deals_tasks": [False, True],
        "rounds_in_tiles": [False, True],
        "stages": range(1, 10),
        "tile_tokens": range(1, 300),
        "tile_rows": range(1, 300),
        "k_parts": range(1, 6),
    }
    for num_tokens in (1, 13, 150, 600):
        case = make_case(pairing, num_tokens, Size(672, 160))
        layer, inputs = case.build(Backend(GPU, None)), case.inputs_on(GPU)
        batches = {"top_k": 2 if make_case is moe_case else 1, "min_tokens": 1, "max_tokens": num_tokens}
        for _ in range(8):
            hints = {
                name: generator.choice(values) for name, values in choices.items() if generator.random() < 0.7
            }
            layer._follow([batches | hints])
            case.check(
                layer(
                    *inputs, out=torch.full_like(case.expected, torch.nan, dtype=case.dtype, device=GPU)
                ).cpu()
            )


def names_of_layers(model, *conversions):
    found = model_layers(str(model), [Formats.parse(text) for text in conversions], "h100")
    return {f"{shape.name} {formats.option}" for shape, formats in found}


def test_a_models_layers_are_those_that_from_pretrained_builds():
    for conversions in ((), ("mxfp4",)):
        model = ms.from_pretrained(MIXED, *conversions)
        built = [Problem.of(each._config) for each in model.modules() if isinstance(each, ms.MoE | ms.Linear)]
        names = names_of_layers(MIXED, *conversions)
        # On a CPU, no inputs are rounded.
        assert {re.sub(r"-top2|:.*", "", name) for name in names} == {f"{p.sizes} {p.format}" for p in built}
        assert any(name.endswith("fp8_tensor:fp8_tensor") for name in names)


def test_in_a_model_without_experts_a_format_is_for_all_but_the_head(tmp_path):
    names = names_of_layers(save(family("llama", intermediate_size=96), tmp_path), "nvfp4")
    assert {"96x64 nvfp4", "64x96 nvfp4", "32x64 bf16"} <= names
    assert [name for name in names if "bf16" in name] == ["32x64 bf16"]


@pytest.mark.parametrize("name", ["nemotron_h", "mellum"])
def test_experts_without_a_gate_or_of_an_unknown_family_are_tuned(name, tmp_path):
    sizes = {"moe_intermediate_size": 96, "num_experts": 6} if name == "mellum" else {}
    folder, formats = save(family(name, **sizes), tmp_path), Formats("nvfp4", "nvfp4")
    (shape,) = [shape for shape, each in model_layers(str(folder), [formats], "h100") if each == formats]
    workload = random_workload(shape, formats, torch.device("cpu"))
    model = ms.from_pretrained(folder, "nvfp4")
    (built,) = {Problem.of(each._config) for each in model.modules() if isinstance(each, ms.MoE)}
    assert Problem.of(workload.layer._config) == built._replace(input_format="nvfp4")
    call = next(workload.calls(5))
    error = relative_l2(workload.layer(call.x, *call.routing), workload.expected(call))
    assert error < error_limit(shape, formats)


def test_the_command_refuses_before_it_measures(moesaic, path):
    assert "nothing to tune. Name a MODEL" in moesaic("tune").err
    assert "Give either it or --shape" in moesaic("tune", MIXED, "--shape", "small").err
    assert "Give --format too" in moesaic("tune", MIXED, "--input-format", "nvfp4").err
    assert (
        "A CPU has one plan" in moesaic("tune", "--shape", "small", "--device", "cpu", "--output", path).err
    )
    path.write_text('{"precious": 1}')
    outcome = moesaic("tune", "--shape", "small", "--output", path)
    assert (outcome.status, path.read_text()) == (2, '{"precious": 1}')
    assert "is not a tuning file" in outcome.err


@pytest.mark.gpu
def test_the_command_writes_what_a_layer_loads(moesaic, path):
    outcome = moesaic("tune", "--shape", "5x416x160-top2,160x416", "--tokens", "1,40", "--output", path)
    assert outcome.status == 0
    assert "wrong" not in outcome.out
    assert [entry.num_tokens for entry in read_entries(path)] == [1, 40, 1, 40]
    case = moe_case(Pairing("nvfp4"), 40)
    layer = case.build(Backend(GPU, None))
    assert ms.load_tuning(layer, path) == 1
    case.check(layer(*case.inputs_on(GPU)).cpu())


@pytest.mark.gpu
def test_the_command_tunes_every_layer_of_a_model(moesaic, path):
    assert moesaic("tune", MIXED, "--tokens", "2", "--output", path).status == 0
    model = ms.from_pretrained(MIXED, device=GPU)
    assert ms.load_tuning(model, path) == sum(
        isinstance(each, ms.MoE | ms.Linear) for each in model.modules()
    )
