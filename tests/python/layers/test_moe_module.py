"""MoE as a torch module: its one parameter, reloading, moving, copying and saving."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import moesaic as ms
from support.cases import Shape, assert_matches_reference, assert_same_bits, random_batch, random_weights


@pytest.fixture
def moe(device):
    return ms.MoE(**random_weights(), device=device)


def output_of(moe):
    return moe(*random_batch(5).to(moe.packed.device))


def test_all_state_is_one_frozen_parameter_with_a_row_for_each_expert(moe):
    assert [name for name, _ in moe.named_parameters()] == ["packed"]
    assert list(moe.buffers()) == []
    assert (moe.packed.dtype, moe.packed.requires_grad, moe.packed.is_contiguous()) == (
        torch.uint8,
        False,
        True,
    )
    assert (len(moe.packed), moe.num_experts, moe.hidden, moe.intermediate) == (8, 8, 256, 128)


def test_copying_rows_moves_experts(moe, device):
    x, ids, weights = batch = random_batch(20).to(device)
    moe.packed.copy_(moe.packed.roll(1, dims=0))
    assert_matches_reference(moe(x, (ids + 1) % 8, weights), random_weights(), batch)


def test_load_weights_works_in_place(moe):
    address = moe.packed.data_ptr()
    moe.load_weights(**random_weights(seed=1))
    assert moe.packed.data_ptr() == address
    assert_same_bits(moe.packed, ms.MoE(**random_weights(seed=1)).packed)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_mode_of_autograd_matters(moe, device, mode):
    x, ids, weights = random_batch(5).to(device)
    x.requires_grad_()
    with mode():
        y = ms.MoE(**random_weights(), device=device)(x, ids, weights)
    assert_same_bits(y, output_of(moe))


def test_it_moves_between_devices(device):
    model = torch.nn.Sequential(ms.MoE(**random_weights()))
    expected = output_of(model[0])
    assert_matches_reference(
        output_of(model.to(device, torch.bfloat16)[0]), random_weights(), random_batch(5)
    )
    assert model[0].packed.device == device
    assert_same_bits(output_of(model.cpu()[0]), expected)


def test_a_refused_move_changes_nothing(moe):
    expected = output_of(moe)
    with pytest.raises(ValueError, match="device is 'meta'"):
        moe.to("meta")
    with pytest.raises(TypeError, match=r"cannot become torch\.float16"):
        moe.type(torch.float16)
    assert_same_bits(output_of(moe), expected)


@pytest.mark.gpu
def test_a_layer_with_options_for_a_gpu_moves_to_the_cpu_and_back():
    moe = ms.MoE(**random_weights(), device="cuda", engine="mma", max_sms=3)
    plan = moe.plan(500, 2)
    assert_matches_reference(output_of(moe.cpu()), random_weights(), random_batch(5))
    assert moe.cuda().plan(500, 2) == plan
    assert (plan.engine, plan.num_blocks) == ("mma", 3)


def test_a_layer_that_was_pickled_with_options_for_a_gpu_loads_on_the_cpu():
    moe = ms.MoE(**random_weights())
    moe._engine, moe._max_sms = "mma", 3
    assert_same_bits(output_of(pickle.loads(pickle.dumps(moe))), output_of(moe))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda moe: pickle.loads(pickle.dumps(moe))], ids=["copy", "pickle"]
)
def test_a_copy_has_weights_of_its_own(moe, duplicate):
    expected, twin = output_of(moe), duplicate(moe)
    moe.packed.zero_()
    assert_same_bits(output_of(twin), expected)


class TestSavedState:
    @pytest.mark.parametrize("assign", [False, True])
    def test_loads_into_a_like_layer(self, moe, assign):
        source = torch.nn.Sequential(ms.MoE(**random_weights(seed=1)))
        state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
        torch.nn.Sequential(moe).load_state_dict(state, assign=assign)
        assert_matches_reference(output_of(moe), random_weights(seed=1), random_batch(5))

    def test_is_refused_by_another_shape_of_the_same_size(self, moe):
        source = ms.MoE(**random_weights(Shape(hidden=128, intermediate=256)))
        assert source.packed.shape == moe.packed.shape
        with pytest.raises(ValueError, match=r"hidden=128.*hidden=256"):
            moe.load_state_dict(source.state_dict())

    def test_is_refused_without_its_stamp(self, moe):
        with pytest.raises(ValueError, match="packed without _extra_state"):
            moe.load_state_dict({"packed": moe.packed}, strict=False)
