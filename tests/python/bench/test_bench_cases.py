"""The benchmark beyond its grid: skewed routing, a rank's share, cliffs, and what a layer costs besides its
time. Nothing here asserts how long anything takes."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic import _reference
from moesaic.bench import first_result, rotation, startup
from moesaic.bench.cliffs import find_cliffs
from moesaic.bench.contenders import why_peers_cannot_run
from moesaic.bench.floor import Floor, measure_floor
from moesaic.bench.formats import Formats
from moesaic.bench.measure import measure
from moesaic.bench.recorded import recordings_for
from moesaic.bench.report import Report
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.routing import ROUTINGS, choose_experts
from moesaic.bench.shapes import SHAPES, find_shape
from moesaic.bench.timing import Timing
from moesaic.bench.trial import Trial
from moesaic.bench.workload import Gaussian, plan_shape, random_workload
from moesaic.cli.options import parse_layers

CPU = torch.device("cpu")
NVFP4 = Formats("nvfp4")
RANK = find_shape("2of16x128x64-top2")
QWEN = SHAPES["qwen3-30b-a3b"]


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(rotation, "MAX_COPIES", 3)


def cell(num_tokens, us, floor_us=1.0, shape=QWEN, routing="uniform"):
    ours = Measurement(Timing(us, us, us), 1e-3, 32, 2, 10**9)
    result = Result(plan_shape(shape, NVFP4, 1, "h100"), ours, 6e-3, Floor(1, floor_us, 1, 0, "bfloat16"))
    return Cell(shape, NVFP4, num_tokens, result, routing)


class TestRouting:
    @given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(ROUTINGS), st.integers(0, 99))
    def test_a_token_chooses_distinct_experts_with_weights_that_add_up(self, top_k, spare, routing, seed):
        ids, weights = choose_experts(Gaussian(CPU, seed)(5, top_k + spare), top_k, routing)
        assert [len(set(row)) for row in ids.tolist()] == [top_k] * 5
        assert 0 <= ids.min() <= ids.max() < top_k + spare
        torch.testing.assert_close(weights.sum(1), torch.ones(5))

    def test_skewed_routing_hits_fewer_experts_and_has_a_table_of_its_own(self, moesaic, device, tmp_path):
        case = ["--shape", "64x64x64-top2,64x64", "--tokens", 24, "--peers", "none", "--device", device]
        status, out, _ = moesaic("bench", *case, "--routing", "uniform,skewed", "--json", tmp_path / "out")
        uniform, skewed, linear = json.loads((tmp_path / "out").read_text())["cells"]
        assert (status, uniform["routing"], skewed["routing"], linear["routing"]) == (0, *ROUTINGS, None)
        assert skewed["floor"]["read_bytes"] < 0.85 * uniform["floor"]["read_bytes"]
        assert "Experts in nvfp4, skewed routing" in out

    def test_recorded_times_stand_only_beside_uniform_routing(self):
        cells = [cell(8, 50.0, routing=routing) for routing in ROUTINGS]
        document = Report(CPU, "H100", recordings_for("NVIDIA H100 80GB HBM3"), cells).to_json()
        assert [list(each["peers"]) for each in document["cells"]] == [["marlin-nvfp4"], []]


class TestRank:
    def test_it_holds_the_last_experts_and_drops_the_others_choices(self, device):
        workload = random_workload(RANK, NVFP4, device)
        call = next(workload.calls(64))
        assert workload.layer.expert_map.tolist() == [-1] * 14 + [0, 1]
        assert len(call.routing[0].unique()) == 16
        expected = _reference.moe(call.x, call.routing[0] - 14, call.routing[1], **workload.weights._asdict())
        assert _reference.relative_l2(workload.expected(call), expected) < 1e-6

    @pytest.mark.parametrize("num_tokens", [1, 40])
    def test_we_and_torch_are_accurate_even_where_no_expert_is_hit(self, device, num_tokens):
        workload = random_workload(RANK, NVFP4, device)
        result = measure(workload, num_tokens, with_peers=why_peers_cannot_run(workload) is None)
        assert result.is_accurate
        assert all(isinstance(peer, Measurement) for peer in result.peers.values()), result.peers

    def test_its_floor_counts_only_the_work_that_is_here(self):
        workload = random_workload(RANK, NVFP4, CPU)
        turns = Trial(workload, 3).rotation(workload.expert_bytes)
        ids = torch.stack([call.routing[0] for call in turns.calls])
        num_hit = sum((ids == expert).any(2).any(1).sum() for expert in (14, 15))
        num_rows = (ids >= 14).any(2).sum() + 3 * len(ids)  # Every row of the output is written.
        floor = measure_floor(workload, turns)
        assert floor.read_bytes == pytest.approx(
            (num_hit * workload.expert_bytes + num_rows * 256) / len(ids)
        )
        assert floor.flops == 2 * RANK.expert_weights * (ids >= 14).sum() // len(ids) > 0


class TestCliffs:
    def test_sweep_is_every_power_of_two(self):
        (layer,) = parse_layers(["64x64"], ["3,sweep,8"], None, "none", "cpu")
        assert layer.batch_sizes == (3, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

    @pytest.mark.parametrize(
        ("larger", "kinds"),
        [
            ((16, 96.0, 50.0), []),
            ((16, 94.0, 50.0), ["drop"]),
            ((16, 130.0, 50.0), []),
            ((16, 140.0, 50.0), ["jump"]),
            ((16, 200.0, 100.0), []),  # The floor explains it.
            ((64, 140.0, 50.0), []),  # Too far away to call a cliff.
        ],
    )
    def test_a_drop_or_a_jump_is_flagged(self, larger, kinds):
        skipped = Cell(QWEN, NVFP4, 12, Skipped("No room."))
        other = cell(10, 1.0, shape=SHAPES["gpt-oss-120b"])
        cliffs = find_cliffs([cell(*larger), skipped, other, cell(8, 100.0, 50.0)])
        assert [(cliff.kind, cliff.from_tokens, cliff.to_tokens) for cliff in cliffs] == [
            (kind, 8, 16) for kind in kinds
        ]

    def test_the_command_prints_and_saves_them(self, moesaic, monkeypatch, tmp_path):
        cells = [cell(1, 100.0), cell(2, 80.0), cell(4, 160.0)]
        monkeypatch.setattr("moesaic.cli.grid.measure_shape", lambda *arguments, **options: cells)
        out = moesaic("bench", "--shape", "small", "--device", "cpu", "--json", tmp_path / "out").out
        assert "Cliff: qwen3-30b-a3b, from 1 to 2 tokens: the time falls by 20%." in out
        assert "from 2 to 4 tokens: the time grows 2.00 times, and the floor 1.00." in out
        (group,) = json.loads((tmp_path / "out").read_text())["groups"]
        assert [(cliff["kind"], cliff["time_ratio"]) for cliff in group["cliffs"]] == [
            ("drop", 0.8),
            ("jump", 2),
        ]


class TestCosts:
    def test_only_a_gpu_has_a_host_time_and_a_peak(self, device):
        result = measure(random_workload(RANK, NVFP4, device), 300, with_peers=False)
        if device.type == "cpu":
            assert (result.host_us, result.ours.peak_bytes) == (None, None)
        else:  # A call allocates nothing.
            assert (result.host_us > 0, result.ours.peak_bytes) == (True, result.plan.workspace_bytes)

    def test_a_new_process_gives_the_first_result(self, moesaic, device, tmp_path):
        case = ["--shape", "small", "--tokens", "9,2", "--peers", "none", "--device", device]
        status, out, _ = moesaic("bench", *case, "--startup", "--json", tmp_path / "out")
        (first,) = json.loads((tmp_path / "out").read_text())["startup"]
        assert (status, first["tokens"], "The first result" in out) == (0, 2, True)
        assert 0 < first["error"] < first["error_limit"]
        steps = [first[name] for name in ("import_s", "build_s", "first_call_s")]
        assert min(steps) > 0
        assert first["from_import_s"] == pytest.approx(sum(steps))
        assert first["layer_bytes"] >= 8 * 3 * 128 * 64 * 9 // 16
        assert first["peak_device_bytes"] is None or first["peak_device_bytes"] >= first["layer_bytes"]

    @pytest.mark.parametrize("shape", ["4x128x128-top3", "2of16x128x64-top4", "96x128"])
    @pytest.mark.parametrize(
        "formats", ["fp16", "mxfp4", "nvfp4:nvfp4", "fp8_block:fp8_block", "fp8_tensor:fp8_tensor"]
    )
    def test_every_kind_of_layer_can_be_sent_to_it(self, monkeypatch, device, shape, formats):
        def run_here(command, **options):
            first_result.main(Path(command[-1]))
            return startup.subprocess.CompletedProcess(command, 0)

        monkeypatch.setattr(startup.subprocess, "run", run_here)
        first = startup.measure_startup(find_shape(shape), Formats.parse(formats), 20, device, None)
        assert 0 < first.error < first.error_limit

    def test_a_process_that_fails_loses_no_cell(self, moesaic, monkeypatch):
        monkeypatch.setattr(startup, "_RUN_FILE", "raise SystemExit('No room.')")
        status, out, err = moesaic("bench", "--shape", "small", "--tokens", 1, "--startup", "--json", "-")
        assert (status, len(json.loads(out)["cells"])) == (1, 1)
        assert err.endswith("--startup times has failed: No room.\n")
