"""Layers as torch modules: their weights can be replaced in place, moved, copied and saved."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import moesaic as ms
from support.cases import (
    Backend,
    Shape,
    assert_matches_reference,
    assert_same_bits,
    random_batch,
    random_weights,
)
from support.pairings import (
    SAMPLE,
    UNROUNDED,
    Pairing,
    for_both_layers,
    for_pairings,
    linear_case,
    moe_case,
    random_matrices,
)

CPU = Backend(torch.device("cpu"), None)
NVFP4 = Pairing("nvfp4", "nvfp4")


@pytest.fixture
def moe(device):
    return ms.MoE(**random_weights(), device=device)


def output_of(moe):
    return moe(*random_batch(5).to(moe.packed.device))


def build(case, device):
    """From a copy, since a linear layer may share its weights, and these tests overwrite them."""
    return case.but(**copy.deepcopy(case.weights)).build(Backend(device, None))


def assert_same_state(layer, state):
    assert layer.state_dict().keys() == state.keys()
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, state[name])


def test_all_state_is_one_frozen_parameter_with_a_row_for_each_expert(moe):
    assert [name for name, _ in moe.named_parameters()] == ["packed"]
    assert list(moe.buffers()) == []
    assert (moe.packed.dtype, moe.packed.requires_grad, moe.packed.is_contiguous()) == (
        torch.uint8,
        False,
        True,
    )
    assert (len(moe.packed), moe.num_experts, moe.hidden, moe.intermediate) == (8, 8, 256, 128)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_mode_of_autograd_matters(moe, device, mode):
    x, ids, weights = random_batch(5).to(device)
    x.requires_grad_()
    with mode():
        y = ms.MoE(**random_weights(), device=device)(x, ids, weights)
    assert_same_bits(y, output_of(moe))


@for_pairings([*SAMPLE, Pairing("fp8_tensor", "fp8_tensor")])
@for_both_layers
def test_load_weights_gives_what_a_fresh_layer_has_at_the_same_addresses(device, make_case, pairing):
    first, second = (make_case(pairing, 5, biases=True, seed=seed) for seed in (0, 1))
    layer = build(first, device)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layer.load_weights(**second.weights)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    assert_same_state(layer, second.build(CPU).state_dict())
    second.check(layer(*second.inputs_on(device)))


@for_pairings([*UNROUNDED, NVFP4, Pairing("fp8_tensor", "fp8_tensor")])
def test_copying_rows_of_the_parameters_moves_experts_with_their_biases_and_scales(device, pairing):
    case = moe_case(pairing, 20, biases=True)
    if pairing.input_format:
        first, second = case.arguments["input_scales"]
        case = case.but(input_scales=(first * torch.tensor([1, 10, 0.1, 1, 10]), second))
    moe, (x, ids, weights) = build(case, device), case.inputs_on(device)
    for parameter in moe.parameters():
        assert (len(parameter), parameter.is_contiguous(), parameter.requires_grad) == (5, True, False)
        parameter.copy_(parameter.roll(1, dims=0))
    case.check(moe(x, (ids + 1) % 5, weights))


@for_pairings([NVFP4, Pairing("bf16"), Pairing("fp16")])
@for_both_layers
class TestAsAModule:
    def test_moves_between_devices(self, device, make_case, pairing):
        case = make_case(pairing, 5, biases=True)
        case.check(case.build(CPU).to(device)(*case.inputs_on(device)))

    def test_is_copied_pickled_and_saved(self, device, make_case, pairing):
        case, other = (make_case(pairing, 5, biases=True, seed=seed) for seed in (0, 1))
        layer, loaded = build(case, device), build(other, device)
        loaded.load_state_dict(layer.state_dict())
        twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded]
        layer.load_weights(**other.weights)
        for twin in twins:
            case.check(twin(*case.inputs_on(device)))


def test_a_model_takes_it_to_a_device_and_back_whatever_dtype_is_named(device):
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


def test_plain_weights_keep_their_type():
    linear = build(linear_case(Pairing("fp16"), 5), "cpu")
    with pytest.raises(TypeError, match=r"fp16 weights cannot become torch\.bfloat16"):
        linear.bfloat16()
    assert linear.weight.dtype == torch.float16


def test_one_input_scale_may_replace_one_for_each_expert(device):
    case = moe_case(NVFP4, 5)
    first, second = case.arguments["input_scales"]
    moe = build(case.but(input_scales=(first * torch.arange(1, 6), second)), device)
    moe.load_weights(**case.weights)
    case.check(moe(*case.inputs_on(device)))


class TestWhatWasFixedMustMatch:
    def check_refused(self, device, built, changes, message):
        layer = build(built, device)
        state = copy.deepcopy(layer.state_dict())
        with pytest.raises(ValueError, match=message):
            layer.load_weights(**(built.weights | changes))
        assert_same_state(layer, state)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"down": random_matrices("mxfp4", (5, 416, 160), 0)}, "down is in mxfp4, but .* all in nvfp4"),
            (
                {"up": random_matrices("nvfp4", (4, 160, 416), 0)},
                r"up has shape \[4, 160, 416\], but must be \[5,",
            ),
            ({"gate": None}, "gate is missing, but swiglu needs one"),
            ({"up_bias": None}, "up_bias is missing, but the layer was built with one"),
            ({"down_bias": torch.ones(5, 416)}, "down_bias is given, but the layer was built without one"),
            ({"up_bias": torch.full((5, 160), torch.nan)}, "up.* nan"),
            ({"input_scales": None}, r"input_scales\[0\] is missing"),
            ({"input_scales": (torch.ones(5), 1.0)}, "built with one for all experts"),
            ({"input_scales": (1.0, torch.tensor([1.0, 1, 1, 0, 1]))}, "expert 3"),
        ],
    )
    def test_of_experts(self, device, changes, message):
        self.check_refused(device, moe_case(NVFP4, 5).but(up_bias=torch.ones(5, 160)), changes, message)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"weight": torch.ones(160, 416).half()}, "weight is in fp16, but .* all in bf16"),
            (
                {"weight": torch.ones(1, 416).bfloat16()},
                r"weight has shape \[1, 416\], but must be \[160, 416\]",
            ),
            (
                {"weight": [torch.ones(80, 416).bfloat16()] * 2},
                "weight has 2 parts, but the layer was built with 1",
            ),
            ({"weight": torch.full((160, 416), torch.inf).bfloat16()}, "weight.* inf"),
            ({"bias": None}, "bias is missing"),
            ({"bias": torch.ones(1)}, r"bias has shape \[1\], but must be \[160\]"),
            ({"input_scale": 1.0}, "input_scale is given, but input_format None takes no stored scale"),
        ],
    )
    def test_of_a_linear_layer(self, device, changes, message):
        self.check_refused(device, linear_case(Pairing("bf16"), 5, biases=True), changes, message)

    def test_of_saved_state(self):
        plain, rounding = (
            moe_case(Pairing("mxfp8", input_format), 5).build(CPU) for input_format in (None, "mxfp8")
        )
        with pytest.raises(ValueError, match=r"packed for .*input_format=mxfp8"):
            plain.load_state_dict(rounding.state_dict())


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
