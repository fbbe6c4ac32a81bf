"""Other libraries in the benchmark: each gets our layer, is checked, and cannot spoil the run."""

import dataclasses
import json
import sys

import pytest
import torch

from moesaic.bench import measure, peers, rotation, timing
from moesaic.bench.formats import Formats
from moesaic.bench.peers.peer import Peer, Runner, only
from moesaic.bench.peers.race import Entrant
from moesaic.bench.results import Measurement
from moesaic.bench.shapes import find_shape
from moesaic.bench.trial import Trial
from moesaic.bench.workload import random_workload
from moesaic.cli import options
from support import peer_models

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
EXPERTS, RANK, LINEAR, RAGGED = "4x256x128-top2", "2of6x256x128-top2", "256x128", "4x160x96-top2"
FP8 = "fp8_block:fp8_block"


@pytest.fixture(autouse=True)
def few_replays(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_COPIES", 2)
    monkeypatch.setattr(timing, "TIMED_REPLAYS", 1)


def outcomes_of(name, shape, formats, device, num_tokens=5):
    workload = random_workload(find_shape(shape), Formats.parse(formats), device)
    return Entrant(peers.PEERS[name], workload).time(Trial(workload.for_peers(), num_tokens))


@pytest.mark.parametrize(
    ("name", "shape", "formats"),
    [
        *(("vllm-marlin", shape, "nvfp4") for shape in (EXPERTS, RANK, LINEAR)),
        *(("vllm-triton", shape, formats) for shape in (EXPERTS, RANK) for formats in ("bf16", FP8)),
        *((name, RAGGED, each) for name in ("flashinfer-b12x", "b12x") for each in ("nvfp4", "nvfp4:nvfp4")),
        ("humming", LINEAR, "nvfp4"),
        ("deepgemm", LINEAR, FP8),
        *(("deepgemm-grouped", shape, FP8) for shape in (EXPERTS, RANK)),
    ],
)
def test_an_adapter_hands_over_our_layer(monkeypatch, name, shape, formats):
    for module_name, module in peer_models.modules().items():
        monkeypatch.setitem(sys.modules, module_name, module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    ((timed_name, outcome),) = outcomes_of(name, shape, formats, CPU).items()
    assert isinstance(outcome, Measurement), outcome
    assert timed_name == (name + "-gemms" if name == "deepgemm-grouped" else name)
    assert not [reason for reason in outcome.other_settings.values() if isinstance(reason, str)]
    if not name.startswith(("deepgemm", "flashinfer")):  # The others' models round only their output.
        assert 0 < outcome.error < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("formats", ["nvfp4", "fp8_tensor:fp8_tensor", "fp8_channel:fp8_channel", FP8])
@pytest.mark.parametrize("shape", ["8x512x256-top2", "4of8x512x256-top2", "512x512"])
@pytest.mark.parametrize("library", peers.LIBRARIES)
def test_an_installed_library_runs_in_every_setting(library, shape, formats):
    workload = random_workload(find_shape(shape), Formats.parse(formats), GPU)
    if not (served := peers.peers_for(workload, [library])):
        pytest.skip(f"{library} has no such layer on this GPU.")
    if not peers.is_installed(library):
        pytest.skip(f"{library} is not installed.")
    for peer in served:
        for outcome in outcomes_of(peer.name, shape, formats, GPU, num_tokens=256).values():
            assert isinstance(outcome, Measurement), outcome
            assert not [reason for reason in outcome.other_settings.values() if isinstance(reason, str)]


@pytest.mark.parametrize("name", [name for name, peer in peers.PEERS.items() if peer.library != "torch"])
def test_a_library_that_cannot_be_imported_is_left_out(monkeypatch, name):
    library = peers.PEERS[name].library
    for module_name in [library, *(each for each in sys.modules if each.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, module_name, None)
    formats = FP8 if name == "vllm-triton" or "deepgemm" in name else "nvfp4"
    (outcome,) = outcomes_of(name, EXPERTS, formats, CPU).values()
    assert outcome.reason.startswith("ModuleNotFoundError")


def test_block_fp8_that_ends_inside_a_block_is_not_joined(monkeypatch):
    (outcome,) = outcomes_of("vllm-triton", RAGGED, FP8, CPU).values()
    assert "whole blocks of 128, but the experts are 160 x 96" in outcome.reason


def runner(workload, factor=1.0, **members):
    def run(weights, call, out):
        workload.layer(call.x, *call.routing, out=out).mul_(factor)

    return dataclasses.replace(Runner([], workload.expert_bytes, run), **members)


def fail(*arguments):
    raise AssertionError("[red]no kernel\nand a long story")


@pytest.fixture
def bench_with(moesaic, monkeypatch, tmp_path, device):
    """Runs the command beside a peer that loads as given. Returns how it ended, and its JSON."""

    def bench(load, *arguments):
        peer = Peer("rival", "Rival", "humming", "a test", lambda workload: True, load)
        monkeypatch.setitem(peers.PEERS, peer.name, peer)
        monkeypatch.setattr(measure, "peers_for", lambda workload, libraries: [peer])
        monkeypatch.setattr(options, "is_installed", lambda library: True)
        path = tmp_path / "out.json"
        case = ["--shape", "small", "--tokens", "1,3", "--peers", "humming", "--device", device]
        return moesaic("bench", *case, "--json", path, *arguments), json.loads(path.read_text())

    return bench


def test_the_fastest_setting_that_is_right_counts(bench_with, monkeypatch):
    times = {"slow": 9.0, "wrong": 1.0, "fast": 2.0}
    time = Trial.time

    def load(workload):
        runners = {name: runner(workload, 1.5 if name == "wrong" else 1.0) for name in times}

        def time_as_told(trial, contender):
            us = next((times[name] for name, each in runners.items() if each is contender), 4.0)
            return dataclasses.replace(time(trial, contender), timing=timing.Timing(us, us, us))

        monkeypatch.setattr(Trial, "time", time_as_told)
        return lambda num_tokens: runners | {"broken": runner(workload, run=fail)}

    (status, out, _), document = bench_with(load)
    rival = document["cells"][0]["peers"]["rival"]
    assert (status, rival["setting"], rival["us"], rival["speedup"]) == (0, "fast", 2.0, 0.5)
    assert rival["other_settings"] == {
        "slow": 9.0,
        "wrong": "Its error is 5.0e-01, over the limit of 0.02.",
        "broken": "AssertionError: [red]no kernel",
    }
    assert "Rival / ours: geometric mean 0.50 over 2 cells" in out
    assert "rival is timed without its setting 'broken'. AssertionError: [red]no kernel" in out
    assert list(document["summary"]) == ["rival"]
    assert "humming" in document["versions"]


@pytest.mark.parametrize(
    "load",
    [fail, lambda workload: fail, lambda workload: only(runner(workload, run=fail))],
    ids=["loading", "choosing", "running"],
)
def test_a_peer_that_fails_is_named_once_and_costs_no_cell(bench_with, load):
    (status, out, _), document = bench_with(load)
    assert status == 0
    assert out.count("Every cell: rival is left out. AssertionError: [red]no kernel\n") == 1
    assert [list(cell["peers"]["rival"]) for cell in document["cells"]] == [["skipped"]] * 2


@pytest.mark.parametrize(("factor", "names"), [(1.0, ["rival", "rival-gemms"]), (2.0, [])])
def test_gemms_alone_are_timed_only_for_a_layer_that_is_right(bench_with, factor, names):
    def load(workload):
        return only(runner(workload, factor, gemms_alone=lambda weights, call: call.x.clone))

    assert list(bench_with(load)[1]["summary"]) == names


def test_a_peer_may_return_its_own_tensor_and_print(bench_with):
    def load(workload):
        print("Compiling.")
        return only(runner(workload, run=lambda weights, call, out: workload.layer(call.x, *call.routing)))

    (_, out, err), document = bench_with(load)
    assert ("Compiling." in out, "Compiling." in err) == (False, True)
    assert [cell["peers"]["rival"]["error"] for cell in document["cells"]] == [
        cell["error"] for cell in document["cells"]
    ]


@pytest.mark.gpu
def test_a_peer_meets_every_copy_before_the_capture_and_may_not_wait():
    workload, seen = random_workload(find_shape(EXPERTS), Formats("nvfp4"), GPU), set()

    def repack_once(weights, call, out):
        assert id(weights) in seen or not torch.cuda.is_current_stream_capturing()
        seen.add(id(weights))
        workload.layer(call.x, *call.routing, out=out)

    runners = {
        "waits": runner(workload, run=lambda weights, call, out: call.x.sum().item()),
        "repacks": runner(workload, run=repack_once),
    }
    peer = Peer("rival", "Rival", "humming", "a test", bool, lambda workload: lambda num_tokens: runners)
    outcome = Entrant(peer, workload).time(Trial(workload, 2))["rival"]
    assert (outcome.setting, len(seen)) == ("repacks", 2)
    assert "synchroniz" in outcome.other_settings["waits"]


def test_a_fault_is_laid_at_the_peers_door(monkeypatch):
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    workload = random_workload(find_shape(EXPERTS), Formats("nvfp4"), CPU)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(RuntimeError, match=r"failed while rival ran.*without humming.*illegal memory"):
        Entrant(Peer("rival", "Rival", "humming", "a test", bool, fail), workload)


@pytest.mark.parametrize(
    ("text", "for_experts", "for_linears"),
    [
        (None, ("torch", "vllm"), ("torch", "vllm")),
        ("all", ("torch", "vllm"), ("torch", "vllm")),
        ("linears", (), ("torch", "vllm")),
        ("vllm", ("vllm",), ("vllm",)),
        ("experts,torch", ("torch",), ()),
        ("none", (), ()),
    ],
)
def test_peers_names_libraries_and_kinds_of_layer(monkeypatch, text, for_experts, for_linears):
    monkeypatch.setattr(options, "is_installed", lambda library: library in ("torch", "vllm"))
    asked = options.parse_peers(text and [text])
    assert (asked.of("experts"), asked.of("linears")) == (for_experts, for_linears)


def test_a_library_that_is_named_and_not_timed_is_no_secret(moesaic, monkeypatch):
    case = ["bench", "--shape", "small", "--tokens", 1, "--device", "cpu", "--peers", "humming"]
    monkeypatch.setattr(options, "is_installed", lambda library: False)
    status, _, err = moesaic(*case)
    assert (status, "humming-kernels is not installed" in err) == (2, True)
    monkeypatch.setattr(options, "is_installed", lambda library: True)
    assert moesaic(*case).err == "Not timed, for want of such a layer on this device: humming.\n"
    assert "`moesaic bench --serve`" in moesaic(*case[:-1], "flashinfer").err


@pytest.mark.gpu
def test_a_gpu_names_the_libraries_that_are_not_installed(moesaic, monkeypatch):
    monkeypatch.setattr(options, "is_installed", lambda library: library == "torch")
    err = moesaic("bench", "--shape", "64x64", "--tokens", 1).err
    assert "Not installed, and so not timed: humming, vllm, flashinfer, deep_gemm, b12x.\n" in err
