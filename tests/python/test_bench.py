"""The benchmark's method: cold weights, fresh routing, checked output and an honest floor. Nothing here
asserts how long anything takes."""

import itertools
import json
import math

import pytest
import torch
from rich.console import Console

from moesaic import _native, _reference
from moesaic.bench import contenders, display, memory, rotation, timing
from moesaic.bench.accuracy import MAX_ERROR, MAX_PEER_ERROR, Sample
from moesaic.bench.contenders import Ours, TorchPeer
from moesaic.bench.floor import Floor
from moesaic.bench.measure import measure, measure_shape
from moesaic.bench.recorded import recording_for
from moesaic.bench.report import Report
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.shapes import DEFAULT_GRIDS, SHAPES, Shape
from moesaic.bench.torch_layers import expert_loop_layer, grouped_mm_layer
from moesaic.bench.workload import random_workload

CPU = torch.device("cpu")
SMALL = Shape("small", hidden=128, intermediate=64, num_experts=16, top_k=2)
SMALL_EXPERT_BYTES = 3 * 128 * 64 * 9 // 16
H100 = "NVIDIA H100 80GB HBM3"
MARKER = 0x12345678  # kMarker of src/bench/read.h.


@pytest.fixture
def few_copies(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_COPIES", 3)


@pytest.fixture
def workload():
    return random_workload(SMALL, CPU)


def first_calls(workload, num_tokens, num_calls):
    return list(itertools.islice(workload.calls(num_tokens), num_calls))


def output_of(contender, weights, call):
    out = torch.full_like(call.x, torch.nan)
    contender.run(weights, call, out)
    return out


class TestWorkload:
    def test_it_is_seeded(self, workload):
        again = random_workload(SMALL, CPU)
        assert torch.equal(again.layer.packed, workload.layer.packed)
        assert all(map(torch.equal, first_calls(again, 5, 1)[0], first_calls(workload, 5, 1)[0]))

    def test_weights_differ_and_have_variance_one_over_k(self, workload):
        gate, up, down = (matrices.dequantize() for matrices in workload.weights)
        assert gate.var().item() == pytest.approx(1 / SMALL.hidden, rel=0.05)
        assert down.var().item() == pytest.approx(1 / SMALL.intermediate, rel=0.05)
        assert not torch.equal(gate, up)
        assert not torch.equal(gate[0], gate[1])

    def test_each_call_has_its_own_routing_to_distinct_experts(self, workload):
        ids = torch.stack([call.topk_ids for call in first_calls(workload, 64, 8)])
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
        assert sum(len(other.topk_ids.unique()) for _, other in between) * expert_bytes >= 256e6
        assert set(call.topk_ids.flatten().tolist()) <= set(plan.experts_of_copy(copy_idx))


def test_our_layer_reads_the_copy_that_it_is_given(device):
    workload = random_workload(SMALL, torch.device(device))
    ours, (call,) = Ours(workload, 4), first_calls(workload, 4, 1)
    copy = ours.copy_weights(list(range(SMALL.num_experts)))
    assert torch.equal(output_of(ours, copy, call), workload.layer(*call))
    assert not torch.equal(output_of(ours, copy.roll(1, dims=0), call), workload.layer(*call))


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
    peer, (call,) = TorchPeer("peer", workload, dtype, layer), first_calls(workload, num_tokens, 1)
    out = output_of(peer, peer.copy_weights(call.topk_ids.unique().tolist()), call)
    assert _reference.relative_l2(out, _reference.moe(*call, **workload.weights._asdict())) < limit


def test_the_time_is_the_median_of_11_replays_after_2(monkeypatch):
    seconds = iter([900, 800, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 700])
    monkeypatch.setattr(timing, "_clock_replay", lambda launches: lambda: next(seconds))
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
    assert Floor(read_bytes=1, read_us=2.0, flops=1, compute_us=3.0).us == 3.0
    assert Floor(read_bytes=1, read_us=5.0, flops=1, compute_us=3.0).us == 5.0


def test_the_sample_spans_the_calls_and_the_batch(workload):
    calls = first_calls(workload, 100, 4)
    sample, outputs = Sample(workload, calls), torch.stack([workload.layer(*call) for call in calls])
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
        result = measure(random_workload(SMALL, torch.device(device)), 1, with_peers=True)
        assert result.is_accurate
        assert result.floor.read_bytes == SMALL.top_k * SMALL_EXPERT_BYTES + 2 * 2 * SMALL.hidden
        assert result.floor.flops == 6 * SMALL.hidden * SMALL.intermediate * SMALL.top_k
        if reason := contenders.why_peers_cannot_run(torch.device(device)):
            pytest.skip(reason)
        assert {type(peer) for peer in result.peers.values()} == {Measurement}, result.peers
        assert result.best_peer_us == min(peer.timing.median_us for peer in result.peers.values())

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
        large, small = measure_shape(SMALL, [10**6, 1], CPU, engine=None)
        assert "0.1 GB is free" in large.outcome.reason
        assert small.outcome.is_accurate

    def test_weights_that_do_not_fit_skip_every_batch(self, monkeypatch):
        monkeypatch.setattr(memory, "available_host_bytes", lambda: 10**9)
        cells = list(measure_shape(SHAPES["gpt-oss-120b"], [1, 8], CPU, engine=None))
        assert [type(cell.outcome) for cell in cells] == [Skipped, Skipped]


class TestRecordedTimes:
    def test_they_cover_the_gpu_grid(self):
        grid, recording = DEFAULT_GRIDS["cuda"], recording_for(H100)
        assert {shape: tuple(map(int, times)) for shape, times in recording.us.items()} == dict.fromkeys(
            grid.shapes, grid.tokens
        )

    @pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"])
    def test_they_are_for_one_kind_of_card(self, name):
        assert recording_for(name) is None

    def test_they_are_labelled_and_compared_cell_by_cell(self, workload):
        def cell(num_tokens, our_us):
            ours = Measurement(timing.Timing(our_us, our_us, our_us), 1e-3, 32, 2, 10**9)
            result = Result(workload.layer.plan(1, 2), ours, Floor(1, 1.0, 1, 1.0))
            return Cell(SHAPES["qwen3-30b-a3b"], num_tokens, result)

        # Marlin has 31.2 and 77.1 us, and no time for 5 tokens.
        report = Report(CPU, H100, recording_for(H100), [cell(1, 31.2 / 4), cell(5, 1.0), cell(8, 77.1)])
        document = json.loads(json.dumps(report.to_json()))
        assert document["summary"] == {"marlin-nvfp4": {"cells": 2, "geomean": pytest.approx(2), "min": 1}}
        assert document["cells"][0]["peers"] == {"marlin-nvfp4": {"us": 31.2, "speedup": 4, "recorded": True}}
        assert document["cells"][1]["peers"] == {}

        console = Console(width=80, record=True)
        display.print_bench(console, report, None)
        text = console.export_text()
        assert "Marlin NVFP4 was not run: its times were recorded" in text
        assert "Marlin / ours: geometric mean 2.00 over 2 cells, lowest 1.00" in text
