"""`moesaic bench --ranks`."""

import json

import pytest
import torch

from moesaic.bench.formats import Formats
from moesaic.bench.ranks.cluster import random_tokens
from moesaic.bench.shapes import ExpertShape
from moesaic.bench.workload import Gaussian


@pytest.mark.gpu
@pytest.mark.parametrize("combine", [[], ["--combine-format", "nvfp4"]], ids=["16bit", "nvfp4"])
def test_each_format_is_timed_and_checked_beside_bf16(moesaic, tmp_path, combine):
    options = ["--shape", "9x256x64-top9", "--tokens", "3,40", "--format", "nvfp4:nvfp4,bf16", *combine]
    status, out, err = moesaic("bench", "--ranks", 2, *options, "--json", tmp_path / "ranks.json")
    assert status == 0, err
    document = json.loads((tmp_path / "ranks.json").read_text())
    assert (document["version"], len(document["ranks"]), len(document["cells"])) == (1, 2, 8)
    assert ("ranks share one" in out) == document["shares_gpu"]
    for cell in document["cells"]:
        assert cell["us"] == max(cell["rank_us"]) > 0
        assert 0 < cell["error"] < cell["error_limit"]
        assert (cell["error_from_bf16"] > 0.15) == (cell["format"] == "nvfp4")
        # Every token goes to the other rank with nine ids, of which four or five have weights.
        row_bytes = (144 if cell["format"] == "nvfp4" else 512) + (148 if combine else 512)
        assert cell["sent_bytes"] == [cell["tokens"] * (row_bytes + 4 * (9 + live)) for live in (4, 5)]


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ("--ranks 0", "--ranks is 0, but must be from 1 to 32"),
        ("--ranks 9 --shape small", "too few experts for 9 ranks"),
        ("--ranks 2 --shape 64x64", "too few experts"),
        ("--ranks 2 --routing hot", "--routing has 'hot'"),
        ("--ranks 2 --combine-format fp8", "--combine-format is 'fp8'"),
        ("--ranks 2 --device cpu", "--ranks needs a GPU"),
        ("--ranks 2 --shape deepseek-v3-rank", "one rank's share already"),
        ("--combine-format nvfp4", "--combine-format is only for --ranks"),
    ],
)
def test_bad_options_are_refused(moesaic, arguments, refusal):
    status, _, err = moesaic("bench", *arguments.split())
    assert status == 2
    assert refusal in err


def test_skewed_routing_follows_zipfs_law():
    shape = ExpertShape("any", hidden=16, intermediate=16, num_experts=8, top_k=1)
    ids = random_tokens(
        shape, Formats("bf16"), Gaussian(torch.device("cpu"), seed=3), 40_000, "skewed"
    ).topk_ids
    chances = 1 / torch.arange(1, 9)
    shares = ids.flatten().bincount().sort(descending=True).values / len(ids)
    torch.testing.assert_close(shares, chances / chances.sum(), atol=0.01, rtol=0)
