"""The sort and the sum that a peer's GEMMs are given. Without a GPU, Triton's interpreter runs them."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from moesaic.bench.routing import choose_experts
from moesaic.bench.workload import Gaussian

NUM_EXPERTS, TOP_K = 6, 3
CASES = pytest.mark.parametrize("num_tokens", [1, 50, 400])  # One for each way of sorting.


@pytest.fixture
def glue(device):
    """Triton chooses between compiling and interpreting when it is imported, once for a process."""
    triton = pytest.importorskip("triton", minversion="3.5")
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        pytest.skip("test_the_interpreter_passes runs it.")
    return importlib.import_module("moesaic.bench.peers.glue")


@pytest.fixture(params=["whole", "rank"])
def routing(request, device, num_tokens):
    """The ids, the map, and each pair's local expert."""
    expert_map = torch.tensor([-1, 5, 0, -1, 2, 1, -1, 4, 3], dtype=torch.int32, device=device)
    expert_map = expert_map if request.param == "rank" else None
    logits = Gaussian(device, seed=1)(num_tokens, NUM_EXPERTS if expert_map is None else len(expert_map))
    ids, _ = choose_experts(logits, TOP_K, "skewed")
    return ids, expert_map, (ids if expert_map is None else expert_map[ids]).flatten()


@CASES
@pytest.mark.parametrize("block_sizes", [(8, 8), (136, 16)])
def test_each_pair_is_once_in_a_block_of_its_expert(glue, routing, block_sizes):
    ids, expert_map, local = routing
    layouts, places = glue.sort_into_blocks(ids, expert_map, NUM_EXPERTS, block_sizes, overlap=False)
    for blocks, size in zip(layouts, block_sizes, strict=True):
        counts = local[local >= 0].bincount()
        assert blocks.num_rows.item() == (-(-counts // size) * size).sum()
        pairs = blocks.pairs[: blocks.num_rows.item()]
        experts = blocks.experts[: len(pairs) // size].repeat_interleave(size)
        is_real = pairs != len(local)
        assert pairs[is_real].sort().values.tolist() == (local >= 0).nonzero().flatten().tolist()
        assert torch.equal(local[pairs[is_real]], experts[is_real])
    if expert_map is not None:
        assert places.flatten().tolist() == [
            idx if own >= 0 else -1 for idx, own in enumerate(local.tolist())
        ]


@CASES
def test_groups_hold_their_experts_pairs_with_no_gap(glue, routing):
    ids, expert_map, local = routing
    starts, places = glue.sort_into_groups(ids, expert_map, NUM_EXPERTS, overlap=False)
    assert starts[0] == 0
    assert (places.flatten()[local < 0] == -1).all()
    for expert_idx in range(NUM_EXPERTS):
        rows = places.flatten()[local == expert_idx].sort().values.tolist()
        assert rows == list(range(starts[expert_idx], starts[expert_idx + 1]))


def test_the_sum_weighs_each_row_and_skips_those_that_are_away(glue, device):
    gaussian = Gaussian(device, seed=2)
    rows, weights, out = gaussian(6, 1100), gaussian(2, 3), gaussian(2, 1100)
    glue.sum_pairs(rows, None, weights, out, overlap=False)
    torch.testing.assert_close(out, (rows.view(2, 3, -1) * weights[..., None]).sum(1))
    places = torch.tensor([[4, -1, 0], [-1, -1, -1]], dtype=torch.int32, device=device)
    glue.sum_pairs(rows, places, weights, out, overlap=False)
    torch.testing.assert_close(out[0], rows[4] * weights[0, 0] + rows[0] * weights[0, 2])
    assert not out[1].any()


def test_the_interpreter_passes():
    pytest.importorskip("triton", minversion="3.5")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not gpu", "-k", "not interpreter"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "skipped" not in process.stdout
