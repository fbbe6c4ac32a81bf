"""The benchmark's method: cold weights, fresh routing, checked output and an honest floor. Nothing here
asserts how long anything takes."""

import itertools
import json
import math

import pytest
import torch
from rich.console import Console

from moesaic import _native, _reference
from moesaic.bench import contenders, display, formulas, memory, rotation, timing
from moesaic.bench.accuracy import MAX_PEER_ERROR, Sample
from moesaic.bench.contenders import Ours, TorchExperts
from moesaic.bench.floor import Floor
from moesaic.bench.formats import Formats
from moesaic.bench.measure import measure, measure_shape
from moesaic.bench.recorded import recordings_for
from moesaic.bench.report import Report
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.shapes import GRIDS, SHAPES, ExpertShape, LinearShape, find_shape
from moesaic.bench.torch_layers import expert_loop_layer, grouped_mm_layer
from moesaic.bench.workload import random_workload

CPU = torch.device("cpu")
SMALL = ExpertShape("small", hidden=128, intermediate=64, num_experts=16, top_k=2)
SMALL_EXPERT_BYTES = 3 * 128 * 64 * 9 // 16
LINEAR = LinearShape("96x160", out_features=96, in_features=160)
NVFP4 = Formats("nvfp4")
EVERY_FORMAT = [  # Of weights, and of inputs.
    Formats.parse(text)
    for text in (
        *("nvfp4", "bf16", "fp16", "nvfp4:nvfp4", "mxfp4:mxfp4", "mxfp8:mxfp8", "fp8_block:fp8_block"),
        *("mxfp4:fp8_block_ue8m0", "fp8_channel:fp8_channel", "fp8_tensor:fp8_tensor"),
    )
]
MAX_ERROR = 6e-3
H100 = "NVIDIA H100 80GB HBM3"
MARKER = 0x12345678  # kMarker of src/bench/read.h.


@pytest.fixture
def few_copies(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_COPIES", 3)


@pytest.fixture
def workload():
    return random_workload(SMALL, NVFP4, CPU)


def first_calls(workload, num_tokens, num_calls):
    return list(itertools.islice(workload.calls(num_tokens), num_calls))


def output_of(contender, weights, call, shape=SMALL):
    out = call.x.new_full((len(call.x), shape.out_features), torch.nan)
    contender.run(weights, call, out)
    return out


class TestWorkload:
    def test_it_is_seeded(self, workload):
        again = random_workload(SMALL, NVFP4, CPU)
        assert torch.equal(again.layer.packed, workload.layer.packed)
        torch.testing.assert_close(first_calls(again, 5, 2), first_calls(workload, 5, 2), rtol=0, atol=0)

    def test_weights_differ_and_have_variance_one_over_k(self, workload):
        gate, up, down = (matrices.dequantize() for matrices in workload.weights)
        assert gate.var().item() == pytest.approx(1 / SMALL.hidden, rel=0.05)
        assert down.var().item() == pytest.approx(1 / SMALL.intermediate, rel=0.05)
        assert not torch.equal(gate, up)
        assert not torch.equal(gate[0], gate[1])

    def test_each_call_has_its_own_routing_to_distinct_experts(self, workload):
        ids = torch.stack([call.routing[0] for call in first_calls(workload, 64, 8)])
        assert len(ids.unique(dim=0)) == 8
        assert (ids[..., 0] != ids[..., 1]).all()
        assert ids.unique().tolist() == list(range(SMALL.num_experts))


@pytest.mark.parametrize("num_tokens", [1, 3, 64])
@pytest.mark.parametrize("expert_bytes", [2_000_000, 30_000_000, 10**9])
def test_256_mb_of_other_weights_pass_between_two_uses_of_a_copy(workload, num_tokens, expert_bytes):
    plan = rotation.plan_rotation(rotation.CallSequence(workload.calls(num_tokens)), 32, expert_bytes)
    assert len(plan.calls) >= 32
    two_replays = [(idx % plan.num_copies, call) for idx, call in enumerate(plan.calls)] * 2
    for idx, (copy_idx, call) in enumerate(two_replays[: len(plan.calls)]):
        between = itertools.takewhile(lambda use, own=copy_idx: use[0] != own, two_replays[idx + 1 :])
        assert sum(len(other.routing[0].unique()) for _, other in between) * expert_bytes >= 256e6
        assert set(call.routing[0].flatten().tolist()) <= set(plan.experts_of_copy(copy_idx))


@pytest.mark.parametrize("shape", [SMALL, LINEAR], ids=["experts", "linear"])
@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
@pytest.mark.parametrize("num_tokens", [4, 40])
def test_our_layer_reads_the_copy_that_it_is_given(device, shape, format, num_tokens):
    workload = random_workload(shape, Formats(format), device)
    ours, (call,) = Ours(workload, num_tokens), first_calls(workload, num_tokens, 1)
    copy = ours.copy_weights(sorted(call.experts_hit()))
    assert torch.equal(output_of(ours, copy, call, shape), workload.layer(call.x, *call.routing))
    assert not output_of(ours, [tensor.zero_() for tensor in copy], call, shape).any()
    assert workload.layer(call.x, *call.routing).any()


@pytest.mark.parametrize("num_tokens", [1, 37])
@pytest.mark.parametrize(
    ("layer", "dtype", "limit"),
    [
        (grouped_mm_layer, torch.bfloat16, MAX_PEER_ERROR),
        (expert_loop_layer, torch.bfloat16, MAX_PEER_ERROR),
        (expert_loop_layer, torch.float32, 2**-8),  # Only the output is rounded.
    ],
)
def test_torch_layers_match_the_reference(workload, layer, dtype, limit, num_tokens):
    peer, (call,) = TorchExperts(workload, dtype, layer), first_calls(workload, num_tokens, 1)
    out = output_of(peer, peer.copy_weights(call.routing[0].unique().tolist()), call)
    assert (
        _reference.relative_l2(out, _reference.moe(call.x, *call.routing, **workload.weights._asdict()))
        < limit
    )


def test_the_time_is_the_median_of_11_replays_after_2(monkeypatch):
    seconds = iter([900, 800, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 700])
    monkeypatch.setattr(timing, "clock_replay", lambda launches: lambda: next(seconds))
    assert timing.time_launches([print, print], CPU) == timing.Timing(3e6, 0.5e6, 350e6)
    assert next(seconds, None) is None


@pytest.mark.parametrize("num_lines", [1, 7, 1029])
def test_the_read_kernel_reads_every_line_and_no_more(device, num_lines):
    words = torch.zeros(num_lines + 1, 16, dtype=torch.int32, device=device)
    found = torch.zeros(num_lines + 1, 1, dtype=torch.int32, device=device)
    for line_idx in range(num_lines + 1):
        words.zero_()[line_idx, line_idx % 16] = MARKER
        _native.lib.read_memory(words[:num_lines], found[line_idx])
    assert found.flatten().tolist() == [1] * num_lines + [0]


def test_the_read_kernel_refuses_part_of_a_line():
    with pytest.raises(ValueError, match="100 bytes"):
        _native.lib.read_memory(torch.zeros(100, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32))


def test_the_floor_is_the_larger_time():
    assert Floor(read_bytes=1, read_us=2.0, flops=1, compute_us=3.0, operand_type="float32").us == 3.0
    assert Floor(read_bytes=1, read_us=5.0, flops=1, compute_us=3.0, operand_type="float32").us == 5.0


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("fp8_block:fp8_channel", torch.float8_e4m3fn),
        ("fp8_block", torch.bfloat16),
        ("mxfp4:fp8_block", torch.float8_e4m3fn),
        ("mxfp4:mxfp8", torch.bfloat16),
        ("fp16", torch.float16),
    ],
)
def test_the_floor_multiplies_in_the_operands_type(text, dtype):
    assert Formats.parse(text).operand_dtype(torch.device("cuda")) == dtype


@pytest.mark.parametrize("formats", EVERY_FORMAT, ids=str)
def test_the_formulas_are_the_librarys_reference(device, formats):
    experts, linear = (random_workload(shape, formats, device) for shape in (SMALL, LINEAR))
    (call,), (linear_call,) = first_calls(experts, 9, 1), first_calls(linear, 9, 1)
    rounding = {"input_format": formats.inputs, "input_scales": experts.input_scales}
    expected = _reference.moe(call.x, *call.routing, **experts.weights._asdict(), **rounding)
    assert _reference.relative_l2(experts.expected(call), expected) < 1e-6  # The formulas decode to FP32.
    rounding = {"input_format": formats.inputs, "input_scale": linear.input_scale}
    expected = _reference.linear(linear_call.x, linear.weight, **rounding)
    assert _reference.relative_l2(linear.expected(linear_call), expected) < 1e-6


@pytest.mark.parametrize(("name", "largest_code"), [("nvfp4", 6 * 448), ("fp8_tensor", 448)])
def test_stored_scales_fit_the_benchmarks_data(name, largest_code):
    workload = random_workload(SMALL, Formats(name, name), CPU)
    (first, second), (call,) = workload.input_scales, first_calls(workload, 64, 1)
    assert (first.shape, len(second.unique())) == ((), SMALL.num_experts)
    assert 0.5 < call.x.abs().max() / (first * largest_code) < 2
    experts = range(SMALL.num_experts)
    peaks = torch.stack([formulas.intermediate(call.x, workload.weights, idx).abs().max() for idx in experts])
    assert 0.5 < (peaks / (second * largest_code)).median() < 2


def test_the_sample_spans_the_calls_and_the_batch(workload):
    calls = first_calls(workload, 100, 4)
    sample, outputs = (
        Sample(workload, calls),
        torch.stack([workload.layer(call.x, *call.routing) for call in calls]),
    )
    assert {(0, 0), (3, 99)} <= set(sample.places)
    assert sample.error(outputs) < MAX_ERROR
    outputs[3, 99] = 0
    assert sample.error(outputs) > MAX_ERROR
    outputs[0, 1, 5] = torch.nan
    assert (0, 1) not in sample.places
    assert sample.error(outputs) == math.inf


@pytest.mark.usefixtures("few_copies")
class TestMeasure:
    def test_a_cell_has_our_time_the_floor_and_the_peers(self, device):
        workload = random_workload(SMALL, NVFP4, device)
        result = measure(workload, 1, with_peers=True)
        assert result.is_accurate
        assert result.floor.read_bytes == SMALL.top_k * SMALL_EXPERT_BYTES + 2 * 2 * SMALL.hidden
        assert result.floor.flops == 6 * SMALL.hidden * SMALL.intermediate * SMALL.top_k
        if reason := contenders.why_peers_cannot_run(workload):
            pytest.skip(reason)
        assert {type(peer) for peer in result.peers.values()} == {Measurement}, result.peers
        assert result.best_peer_us == min(peer.timing.median_us for peer in result.peers.values())

    @pytest.mark.parametrize("shape", [SMALL, LINEAR], ids=["experts", "linear"])
    @pytest.mark.parametrize("formats", EVERY_FORMAT, ids=str)
    def test_every_format_is_accurate_and_has_its_peers(self, device, shape, formats):
        workload = random_workload(shape, formats, device)
        has_peers = contenders.why_peers_cannot_run(workload) is None
        result = measure(workload, 3, with_peers=has_peers)
        assert 0 < result.ours.error < result.error_limit
        assert [type(peer) for peer in result.peers.values()] == [Measurement] * len(result.peers), (
            result.peers
        )

    @pytest.mark.parametrize(
        ("format", "weight_bytes"),
        [("mxfp4", 96 * (80 + 5)), ("fp8_block", 96 * 160 + 2 * 4), ("bf16", 96 * 160 * 2)],
    )
    def test_a_linears_floor_counts_its_weights_input_and_output(self, format, weight_bytes):
        floor = measure(random_workload(LINEAR, Formats(format), CPU), 3, with_peers=False).floor
        assert (floor.read_bytes, floor.flops) == (weight_bytes + 3 * 2 * (160 + 96), 2 * 3 * 96 * 160)

    def test_a_layer_that_stops_writing_is_caught(self, workload, monkeypatch):
        run, count = Ours.run, itertools.count()
        monkeypatch.setattr(Ours, "run", lambda *arguments: next(count) < 20 and run(*arguments))
        assert measure(workload, 2, with_peers=False).ours.error == math.inf

    def test_a_wrong_peer_is_left_out(self, workload, monkeypatch):
        monkeypatch.setattr(contenders, "expert_loop_layer", lambda weights, call, out: out.zero_())
        result = measure(workload, 2, with_peers=True)
        assert result.best_peer_us is None
        assert "error is 1.0e+00" in result.peers["torch-bf16"].reason

    def test_a_batch_that_does_not_fit_is_skipped_and_the_next_is_run(self, monkeypatch):
        monkeypatch.setattr(memory, "available_host_bytes", lambda: 10**8)
        large, small = measure_shape(SMALL, NVFP4, [10**6, 1], CPU, engine=None, with_peers=True)
        assert "0.1 GB is free" in large.outcome.reason
        assert small.outcome.is_accurate

    def test_weights_that_do_not_fit_skip_every_batch(self, monkeypatch):
        monkeypatch.setattr(memory, "available_host_bytes", lambda: 10**9)
        cells = list(measure_shape(SHAPES["gpt-oss-120b"], NVFP4, [1, 8], CPU, engine=None, with_peers=True))
        assert [type(cell.outcome) for cell in cells] == [Skipped, Skipped]


class TestRecordedTimes:
    def test_they_cover_the_gpu_grids(self):
        recordings = recordings_for(H100)
        assert len({recording.peer for recording in recordings}) == len(recordings) == 7
        for recording in recordings:
            grid = GRIDS["cuda"][recording.kind]
            covered = {shape: tuple(map(int, times)) for shape, times in recording.us.items()}
            assert covered == dict.fromkeys(grid.shapes, grid.tokens)

    @pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"])
    def test_they_are_for_one_kind_of_card(self, name):
        assert recordings_for(name) == []

    def test_they_are_labelled_and_stand_beside_their_own_format(self, workload):
        def cell(shape_name, formats, num_tokens, our_us):
            ours = Measurement(timing.Timing(our_us, our_us, our_us), 1e-3, 32, 2, 10**9)
            result = Result(workload.plan(1), ours, MAX_ERROR, Floor(1, 1.0, 1, 1.0, "bfloat16"))
            return Cell(find_shape(shape_name), Formats.parse(formats), num_tokens, result)

        cells = [
            cell("qwen3-30b-a3b", "nvfp4", 1, 31.2 / 4),
            cell("qwen3-30b-a3b", "nvfp4", 5, 1.0),  # No time was recorded for 5 tokens,
            cell("qwen3-30b-a3b", "nvfp4", 8, 77.1),
            cell("qwen3-30b-a3b", "fp8_block", 1, 1.0),  # nor for FP8 weights with 16-bit inputs.
            cell("qwen3-30b-a3b", "fp8_block:fp8_block", 1, 28.6 * 2),
            cell("512x4096", "nvfp4", 16, 5.8),
        ]
        report = Report(CPU, H100, recordings_for(H100), cells)
        document = json.loads(json.dumps(report.to_json()))
        assert document["summary"] == {
            "marlin-nvfp4": {"cells": 2, "geomean": pytest.approx(2), "min": 1},
            "triton-fp8": {"cells": 1, "geomean": pytest.approx(0.5), "min": 0.5},
            "deepgemm-fp8-gemms": {"cells": 1, "geomean": pytest.approx(20.9 / 57.2), "min": 20.9 / 57.2},
            "marlin-nvfp4-dense": {"cells": 1, "geomean": 1, "min": 1},
        }
        assert list(document["recorded"]) == list(document["summary"])
        assert document["cells"][0]["peers"] == {"marlin-nvfp4": {"us": 31.2, "speedup": 4, "recorded": True}}
        assert document["cells"][1]["peers"] == document["cells"][3]["peers"] == {}

        console = Console(width=80, record=True)
        display.print_bench(console, report, None)
        text = console.export_text()
        assert "Marlin NVFP4 was not run: its times were recorded" in text
        assert "Marlin / ours: geometric mean 2.00 over 2 cells, lowest 1.00" in text
        assert "Triton / ours: geometric mean 0.50 over 1 cell" in text
