"""Each family's block from `load_moe`, against transformers' own in FP64."""

import copy
import itertools
from typing import NamedTuple

import pytest
import torch

import moesaic as ms
from support.cases import assert_close, assert_same_bits, seeded
from support.tiny_models import FAMILIES, HIDDEN, INTERMEDIATE, expert_block, family, save

NUM_TOKENS = 150
# One token, a batch that the launch routes, one that it does not, and one that cuBLAS multiplies.
SIZES = (1, 11, 40, NUM_TOKENS)
FORMATS = {
    "bf16": {},
    "shared in bf16": {"format": "mxfp4"},
    "mxfp4": {"format": "mxfp4", "dense_format": "mxfp4"},
}


class Saved(NamedTuple):
    folder: object
    inputs: tuple  # Tokens, and their ids.
    expected: torch.Tensor

    def load(self, device, **options):
        block = ms.load_moe(self.folder, layer=1, device=device, **options)
        return lambda tokens: block(*(each[tokens].to(device) for each in self.inputs)).cpu()


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    """MXFP4 holds its weights exactly, however they are split."""
    sizes = {"intermediate_size": INTERMEDIATE} if "v4" in request.param else {}
    model = family(request.param, **sizes).requires_grad_(False)
    for name, weight in expert_block(model).named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            matrices = weight.mT if request.param == "gpt_oss" else weight
            matrices.copy_(ms.quantize(matrices, "mxfp4").dequantize())
    folder = save(model, tmp_path_factory.mktemp("model"))
    x = torch.randn(NUM_TOKENS, HIDDEN, generator=seeded(1)).bfloat16()
    ids = torch.randint(model.config.vocab_size, [NUM_TOKENS], generator=seeded(2))
    model.set_experts_implementation("eager")
    own = copy.deepcopy(expert_block(model)).double()
    y = own(x[None].double(), *[ids[None]] * (model.config.model_type == "deepseek_v4"))
    return Saved(folder, (x, ids), (y[0] if isinstance(y, tuple) else y).view(x.shape))


@pytest.mark.parametrize("formats", FORMATS)
def test_a_whole_block(saved, device, formats):
    run = saved.load(device, **FORMATS[formats])
    assert_close(
        torch.cat([run(slice(size)) for size in SIZES]), torch.cat([saved.expected[:size] for size in SIZES])
    )


@pytest.mark.parametrize(("tp", "ep"), [(2, 1), (1, 3), (2, 2)])
def test_the_ranks_parts_add_up(saved, device, tp, ep):
    ranks = itertools.product(range(tp), range(ep))
    runs = [saved.load(device, tp=(i, tp), ep=(j, ep), **FORMATS["mxfp4"]) for i, j in ranks]
    total = sum(torch.cat([run(slice(size)) for size in SIZES]).double() for run in runs)
    assert_close(total, torch.cat([saved.expected[:size] for size in SIZES]), dtype=torch.float64)


@pytest.mark.parametrize("formats", ["shared in bf16", "mxfp4"])
def test_a_batch_invariant_block_and_a_rank_of_one(saved, device, formats):
    for split in ({}, {"tp": (0, 2), "ep": (1, 2)}):
        run = saved.load(device, batch_invariant=True, **split, **FORMATS[formats])
        whole = run(slice(None))
        for size in SIZES[:-1]:
            assert_same_bits(run(slice(-size, None)), whole[-size:])
        if not split:
            assert_close(whole, saved.expected)
