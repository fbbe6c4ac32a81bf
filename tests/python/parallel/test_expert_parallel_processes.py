"""Ranks as processes over gloo: on the CPU through all_to_all, and on one GPU through symmetric memory.

Each scenario runs on every rank, as this file's main program.
"""

import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import moesaic as ms
from support.blocks import block_case
from support.cases import Backend
from support.pairings import ROUNDED, Pairing
from support.paths import TESTS
from support.spread import (
    NUM_EXPERTS,
    Call,
    check_endurance,
    endurance_calls,
    new_exchange,
    share_of_experts,
    whole_layer,
)

NVFP4 = Pairing("nvfp4", "nvfp4")


class Rank:
    def __init__(self, device):
        self.idx, self.size, self.device = dist.get_rank(), dist.get_world_size(), device

    def spread(self, case, exchange, combine_format=None, **arguments):
        local = ms.MoE(
            **(share_of_experts(case.arguments, self.idx, self.size) | arguments), device=self.device
        )
        return ms.ExpertParallelMoE(local, exchange, combine_format=combine_format)

    def call(self, layer, case, count):
        call = Call.prepare(case, self.idx, count, self.device)
        layer(*call.inputs, out=call.out)
        layer.exchange.check()
        return call


def endurance(rank):
    case = whole_layer()
    layer = rank.spread(case, new_exchange(None, case))
    assert layer.exchange.transport == ("all_to_all" if rank.device == "cpu" else "peer")
    calls, period = endurance_calls(case, rank.idx, rank.size, rank.device)
    for call in calls:
        layer(*call.inputs, out=call.out)
    layer.exchange.check()
    check_endurance(calls, period)


def compiled(rank):
    case = whole_layer()
    layer = rank.spread(case, new_exchange(None, case))
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for counts in ((30, 9), (4, 5), (0, 7)):
        call = Call.prepare(case, rank.idx, counts[rank.idx], rank.device)
        call.out.copy_(traced(*call.inputs))
        call.check()


def formats(rank):
    exchange = new_exchange(None, whole_layer(), transport="all_to_all")
    one_of_each = {pairing.input_format: pairing for pairing in ROUNDED}.values()
    for pairing in (*one_of_each, Pairing("fp16")):
        case = whole_layer(pairing, biases=True)
        layer = rank.spread(case, exchange)
        assert layer.dispatch_format == pairing.input_format
        for counts in ((30, 9), (0, 5), (0, 0)):
            rank.call(layer, case, counts[rank.idx]).check()

    case = whole_layer(NVFP4, scales_differ=True)
    layer = rank.spread(case, exchange)
    assert layer.dispatch_format is None
    rank.call(layer, case, 30).check()
    for combine_format in ("mxfp8", "nvfp4"):
        layer = rank.spread(whole_layer(), exchange, combine_format)
        for counts in ((30, 40), (0, 0)):
            rank.call(layer, whole_layer(), counts[rank.idx]).check(combine_format)

    x, ids, weights = (tensor[:6].unflatten(0, (2, 3)).to(rank.device) for tensor in whole_layer().inputs)
    whole_layer().check(
        rank.spread(whole_layer(), exchange)(x, ids, weights).flatten(0, 1), whole_layer().expected[:6]
    )


def block(rank):
    """Each rank has the router and the shared experts whole, for its own tokens."""
    case = block_case(Pairing("nvfp4"), 40, num_experts=NUM_EXPERTS)
    whole = case.build(Backend(torch.device(rank.device), None))
    local = ms.MoE(**share_of_experts(case.experts, rank.idx, rank.size), device=rank.device)
    exchange = new_exchange(None, case)
    spread = ms.MoEBlock(whole.router, ms.ExpertParallelMoE(local, exchange), whole.shared)
    assert "other ranks" in spread.plan(1).why_apart
    workspace = torch.empty(spread.workspace_bytes(1), dtype=torch.uint8, device=rank.device)

    def check(tokens):
        x = case.x[tokens].to(rank.device, copy=True)
        assert spread(x, out=x, workspace=workspace) is x
        exchange.check()
        if len(x):
            case.check(x.cpu(), case.expected[tokens])

    for tokens in ((slice(1), slice(1, 40)), (slice(0), slice(5))):
        check(tokens[rank.idx])
    if rank.idx == 0:
        check(slice(7))
    else:  # A call that is refused still takes part.
        with pytest.raises(TypeError, match="16-bit floats"):
            spread(case.x.float().to(rank.device))
    check(slice(3))
    with pytest.raises(ValueError, match=rf"shape \[5, 416\], but must be \[{NUM_EXPERTS}, 416\]"):
        ms.MoEBlock(ms.Router(whole.router.weight[:5], top_k=3, renormalize=True), spread.experts)


def fallback(rank):
    """Symmetric memory refuses two ranks on one GPU, unless it is told otherwise."""
    case = whole_layer()
    with pytest.warns(UserWarning, match="use all_to_all instead"):
        layer = rank.spread(case, new_exchange(None, case))
    assert layer.exchange.transport == "all_to_all"
    rank.call(layer, case, 9).check()
    formats(rank)


def mistakes(rank):
    case, is_odd = whole_layer(), rank.idx == 1
    with pytest.raises(ValueError, match="exchange's max_tokens is 16 on rank 0, but 17 on rank 1"):
        new_exchange(None, case, max_tokens=16 + rank.idx)
    with pytest.raises(ValueError, match="timeout is -1, but must be above 0"):
        new_exchange(None, case, timeout=-1 if is_odd else 1)
    with pytest.raises(ValueError, match="transport is 'peer', which needs GPUs"):
        rank.spread(case, new_exchange(None, case, transport="peer"))

    exchange = new_exchange(None, case, max_tokens=16)
    for options, refusal in (
        ({"activation": "geglu"}, "layer's activation is .*'swiglu'.* on rank 0, but .*'geglu'.* on rank 1"),
        ({"combine_format": "mxfp8"}, "layer's combine_format is None on rank 0"),
        ({"combine_format": "mxfp4"}, "combine_format is 'mxfp4', but must be mxfp8 or nvfp4"),
        ({"deterministic": False}, "deterministic is off"),
        ({"expert_map": torch.zeros(NUM_EXPERTS, dtype=torch.int32)}, "not the one for ids 10 to 18"),
    ):
        with pytest.raises(ValueError, match=refusal):
            rank.spread(case, exchange, **(options if is_odd else {}))
    with pytest.raises(ValueError, match="hidden size is 416, but the exchange's is 64"):
        rank.spread(case, new_exchange(None, case, hidden=64))

    layers = [rank.spread(case, exchange) for _ in range(2)]
    if is_odd:
        with pytest.raises(ValueError, match="has 17 tokens, but the exchange takes from 0 to 16"):
            rank.call(layers[0], case, 17)
        with pytest.raises(ValueError, match=f"has {2**31 - 1} tokens, but the exchange takes from 0 to 16"):
            layers[0](*(tensor[:1].expand(2**31 - 1, -1) for tensor in case.inputs))
    else:
        for _ in range(2):
            rank.call(layers[0], case, 16).check()
    with pytest.raises(RuntimeError, match=f"found rank {1 - rank.idx} out of step"):
        rank.call(layers[rank.idx], case, 5)
    exchange.reset()
    rank.call(layers[0], case, 5).check()


def lateness(rank):
    case = whole_layer()
    layer = rank.spread(case, new_exchange(None, case, timeout=4))
    time.sleep(rank.idx)
    rank.call(layer, case, 5).check()
    if rank.idx == 0:
        call = Call.prepare(case, 0, 5, rank.device)
        call.out.zero_()
        for _ in range(2):
            with pytest.raises(TimeoutError, match="gave up on rank 1,"):
                layer(*call.inputs, out=call.out), layer.exchange.check()
        assert call.out.isnan().all()
    layer.exchange.reset()
    rank.call(layer, case, 5).check()


def pause(rank):
    """Rank 1 stops between a call's roll call and its rows. The waits that run out are added up."""
    case, store = whole_layer(), dist.distributed_c10d._get_default_store()
    layer = rank.spread(case, new_exchange(None, case, timeout=2))
    call, wait, seconds = Call.prepare(case, rank.idx, 5, rank.device), dist.Work.wait, []

    def stay_away(*_, **__):
        store.wait(["done"])
        os._exit(0)

    def counted_wait(work, timeout):
        try:
            return wait(work, timeout)
        except RuntimeError:
            seconds.append(timeout.total_seconds())
            raise

    dist.barrier()
    dist.Work.wait = counted_wait
    if rank.idx == 1:
        dist.all_to_all_single = stay_away
    with pytest.raises(TimeoutError, match="gave up on rank 1,"):
        layer(*call.inputs, out=call.out)
    store.set("done", "")
    assert 2 <= sum(seconds) <= 2.25, seconds


def death(rank):
    case = whole_layer()
    layer = rank.spread(case, new_exchange(None, case, timeout=10))
    rank.call(layer, case, 5).check()
    dist.barrier()
    if rank.idx == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(TimeoutError, match=r"gave up on ranks? (\d, )*1,"):
        rank.call(layer, case, 5)
    time.sleep(1)  # A rank that left at once could be missed before the dead one is.


def run_ranks(tmp_path, scenario, num_ranks, device="cpu", killed=None, **environment):
    """A hang ends in the timeout here, which is far beyond any scenario's own."""
    program = [sys.executable, "-m", "parallel.test_expert_parallel_processes"]
    arguments = [*program, scenario.__name__, device, str(tmp_path / "store"), str(num_ranks)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | environment
    logs = [tmp_path / f"{rank}.log" for rank in range(num_ranks)]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            processes.append(
                subprocess.Popen(
                    [*arguments, str(rank)], cwd=TESTS, env=environment, stdout=file, stderr=file
                )
            )
    try:
        statuses = [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    expected = [-signal.SIGKILL if rank == killed else 0 for rank in range(num_ranks)]
    assert statuses == expected, "\n".join(log.read_text() for log in logs)


@pytest.mark.parametrize("num_ranks", [2, 4])
def test_a_thousand_rounds_match_and_repeat(tmp_path, num_ranks):
    run_ranks(tmp_path, endurance, num_ranks)


@pytest.mark.parametrize("scenario", [formats, mistakes, lateness, pause, compiled, block])
def test_two_ranks(tmp_path, scenario):
    run_ranks(tmp_path, scenario, 2)


def test_a_killed_rank_is_named_by_the_others(tmp_path):
    run_ranks(tmp_path, death, 3, killed=1)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [endurance, lateness, block])
def test_two_ranks_through_symmetric_memory(tmp_path, scenario):
    run_ranks(tmp_path, scenario, 2, "cuda:0", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")


@pytest.mark.gpu
def test_gpus_that_cannot_map_each_other_fall_back(tmp_path):
    run_ranks(tmp_path, fallback, 2, "cuda:0", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="0")


def test_an_exchange_needs_a_process_group():
    with pytest.raises(RuntimeError, match="call init_process_group first"):
        ms.Exchange(hidden=64, top_k=2, max_tokens=8)


if __name__ == "__main__":
    scenario_name, device_name, store_path, world_size, own_rank = sys.argv[1:]
    warnings.filterwarnings("error", "moesaic")
    dist.init_process_group("gloo", f"file://{store_path}", rank=int(own_rank), world_size=int(world_size))
    globals()[scenario_name](Rank(device_name))
    sys.stdout.flush()
    os._exit(0)  # A group with a dead member cannot be shut down in good order.
