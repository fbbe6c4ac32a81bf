"""A token's output depends on nothing that memory held, and a layer takes no more of it than it says."""

import gc

import pytest
import torch

import moesaic as ms
from support.cases import (
    Backend,
    Shape,
    assert_same_bits,
    random_batch,
    random_weights,
    seeded,
)
from support.pairings import (
    SAMPLE,
    UNROUNDED,
    Pairing,
    Size,
    for_both_layers,
    for_each_path,
    for_pairings,
    for_tokens,
    linear_case,
    moe_case,
    of_floats,
    random_matrices,
)

RAGGED = Shape(hidden=208, intermediate=80)  # Both GEMMs have padding, in their rows and in K.
GUARD = 0xA5


@pytest.fixture
def moe(backend):
    return backend.build(random_weights(RAGGED))


def batch_for(moe, num_tokens, top_k=2, seed=0):
    return random_batch(num_tokens, top_k, RAGGED, seed).to(moe.packed.device)


@for_each_path
@for_pairings(SAMPLE)
@for_both_layers
class TestNeighbours:
    def test_garbage_in_other_tokens_changes_nothing(self, backend, make_case, pairing, num_tokens):
        case = make_case(pairing, num_tokens)
        layer, (x, *routing) = case.build(backend), case.inputs_on(backend.device)
        x[3:] = 0
        expected = layer(x, *routing)
        x[3::2], x[4::2] = torch.nan, torch.inf
        assert_same_bits(layer(x, *routing)[:3], expected[:3])

    def test_what_the_workspace_held_changes_nothing_and_it_is_not_overrun(
        self, backend, make_case, pairing, num_tokens
    ):
        case = make_case(pairing, num_tokens)
        layer, inputs = case.build(backend), case.inputs_on(backend.device)
        memory = torch.full(
            (case.workspace_bytes(layer) + 2 * 4097,), GUARD, dtype=torch.uint8, device=backend.device
        )
        workspace = memory[4097:-4097]
        clean, *dirty = (layer(*inputs, workspace=workspace.fill_(fill)) for fill in (0, 0x7F, 0xFF))
        assert_same_bits(torch.stack(dirty), clean.expand(2, -1, -1))
        assert torch.cat([memory[:4097], memory[-4097:]]).unique().tolist() == [GUARD]


@pytest.mark.parametrize("fill", [0x7F, 0xFF])
@pytest.mark.parametrize("num_tokens", [1, 33, 600])
def test_with_empty_slots_what_the_workspace_and_the_output_held_changes_nothing(moe, num_tokens, fill):
    batch = batch_for(moe, num_tokens)
    batch.topk_ids[::3, 1] = -1
    clean = batch.x.new_zeros(moe.workspace_bytes(num_tokens, 2), dtype=torch.uint8)
    expected = moe(*batch, out=torch.zeros_like(batch.x), workspace=clean)
    out = torch.empty_like(batch.x)
    out.view(torch.uint8).fill_(fill)
    assert moe(*batch, out=out, workspace=torch.full_like(clean, fill)) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("start", [256, 257, 511])
def test_a_workspace_serves_all_smaller_batches_at_any_alignment_and_is_not_overrun(moe, start):
    num_bytes = moe.workspace_bytes(600, 2)
    memory = torch.full((start + num_bytes + 4096,), GUARD, dtype=torch.uint8, device=moe.packed.device)
    for num_tokens in (1, 64, 512, 513, 600):
        batch = batch_for(moe, num_tokens)
        assert_same_bits(moe(*batch, workspace=memory[start : start + num_bytes]), moe(*batch))
    assert torch.cat([memory[:start], memory[start + num_bytes :]]).unique().tolist() == [GUARD]


@for_pairings([Pairing("fp8_block", "fp8_block"), Pairing("nvfp4", "nvfp4"), Pairing("mxfp4")])
@for_both_layers
def test_more_tokens_than_one_chunk(backend, make_case, pairing):
    case, repeats = make_case(pairing, 67, Size(64, 64)), 1000
    inputs = (tensor.repeat(repeats, 1) for tensor in case.inputs_on(backend.device))
    case.check(case.build(backend)(*inputs), case.expected.repeat(repeats, 1))


def test_one_workspace_serves_many_layers_and_every_smaller_batch(backend):
    cases = [make_case(pairing, 200) for make_case in (moe_case, linear_case) for pairing in SAMPLE]
    layers = [case.build(backend) for case in cases]
    num_bytes = max(case.workspace_bytes(layer) for case, layer in zip(cases, layers, strict=True))
    workspace = torch.empty(num_bytes, dtype=torch.uint8, device=backend.device)
    calls = [(case, layer, case.inputs_on(backend.device)) for case, layer in zip(cases, layers, strict=True)]
    results = [
        (case, layer(*(tensor[:count] for tensor in inputs), workspace=workspace))
        for count in (200, 7, 65)
        for case, layer, inputs in calls
    ]
    for case, output in results:
        case.check(output, case.expected[: len(output)])


@for_pairings(SAMPLE)
def test_a_workspace_serves_every_routing_and_one_more_token_is_refused_before_a_launch(backend, pairing):
    case = moe_case(pairing, 513, Size(64, 64))
    moe, (x, ids, weights) = case.build(backend), case.inputs_on(backend.device)
    num_bytes = moe.workspace_bytes(512, 2)
    memory = torch.full((num_bytes + 4096,), GUARD, dtype=torch.uint8, device=backend.device)
    for routing in (ids, torch.full_like(ids, 4), ids.clamp(max=1), ids - 3):
        batch = x[:512], routing[:512], weights[:512]
        assert_same_bits(moe(*batch, workspace=memory[:num_bytes]), moe(*batch))
    assert memory[num_bytes:].unique().tolist() == [GUARD]

    out = torch.full_like(x, torch.nan)
    with pytest.raises(ValueError, match=f"workspace has {num_bytes} bytes, but 513 tokens"):
        moe(x, ids, weights, out=out, workspace=memory[:num_bytes])
    assert out.isnan().all()


@for_pairings([*of_floats(UNROUNDED), Pairing("fp8_block", "fp8_block")])
@for_both_layers
def test_a_layer_holds_at_most_3_percent_more_than_the_checkpoint(make_case, pairing):
    case = make_case(pairing, 1, Size(1024, 256))
    matrices = case.weights.values()
    stored_bytes = sum(
        q.nbytes if isinstance(q, torch.Tensor) else q.data.nbytes + q.scales.nbytes for q in matrices
    )
    held_bytes = sum(tensor.nbytes for tensor in case.layer_type(**case.arguments).state_dict().values())
    assert held_bytes <= 1.03 * stored_bytes


@pytest.mark.parametrize("shape", [Shape(), Shape(1, 2048, 768), Shape(1, 2880, 2880)], ids=str)
def test_experts_of_real_sizes_hold_at_most_3_percent_more(shape):
    weights = random_weights(shape)
    checkpoint_bytes = sum(q.data.nbytes + q.scales.nbytes + q.global_scale.nbytes for q in weights.values())
    assert ms.MoE(**weights).packed.nbytes <= 1.03 * checkpoint_bytes


@pytest.mark.gpu
@for_pairings(UNROUNDED)
def test_building_layers_peaks_at_one_layer_more_and_keeps_no_source(pairing):
    matrices = random_matrices(pairing.format, (5, 768, 768), 0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layers = [ms.MoE(gate=matrices, up=matrices, down=matrices, device="cuda") for _ in range(8)]
    allocated_bytes = layers[0].packed.nbytes + (1 << 20)  # torch may hand out a block that much larger.
    assert torch.cuda.memory_allocated() - before <= 8 * allocated_bytes
    assert torch.cuda.max_memory_allocated() - before <= 9 * allocated_bytes


@pytest.mark.gpu
def test_eight_layers_of_54_mib_hold_432_after_decode_and_prefill():
    def quantized(*shape):
        return ms.quantize(torch.randn(1, *shape, generator=seeded(0)).expand(32, -1, -1) / 45, "nvfp4")

    up, down, mib = quantized(512, 2048), quantized(2048, 512), 1 << 20
    batch = random_batch(512, 2, Shape(32, 2048, 512)).to("cuda")
    out, workspace = torch.empty_like(batch.x), batch.x.new_empty(32 * mib, dtype=torch.uint8)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    layers = [ms.MoE(gate=up, up=up, down=down, device="cuda") for _ in range(8)]
    for moe in layers:
        for count in (1, 512):
            moe(*(tensor[:count] for tensor in batch), out=out[:count], workspace=workspace)
    after = torch.cuda.memory_stats()
    assert 432 * mib <= after["requested_bytes.all.current"] - before <= 433 * mib
    assert after["requested_bytes.all.peak"] - before <= (433 + 54) * mib


@pytest.mark.gpu
@for_tokens(3, 2000)
def test_little_is_kept_for_streams_that_have_had_their_last_call(num_tokens):
    case = moe_case(Pairing("nvfp4"), num_tokens, top_k=8)
    layer, inputs = case.build(Backend(torch.device("cuda", 0), None)), case.inputs_on("cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    for _ in range(40):
        with torch.cuda.stream(torch.cuda.Stream()):
            layer(*inputs)
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() - before <= min(5 * case.workspace_bytes(layer), 1 << 20)
