"""What docs/limits.md states. Past a limit nothing is allocated, and a lack of memory spoils no layer."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moesaic as ms
from moesaic._calls import workspace
from support.cases import Backend, assert_same_bits
from support.pairings import (
    PAIRINGS,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    linear_case,
    moe_case,
    quantized_tokens,
)

MAX_TOKENS = 2**31 - 1
FP8 = Pairing("fp8_channel", "fp8_channel")
aten = torch.ops.aten


class ScarceMemory(TorchDispatchMode):
    """Grants so many allocations, and then fails as torch does. Empty tensors are free."""

    ALLOCATING = (
        aten.empty,
        aten.new_empty,
        aten.empty_like,
        aten.new_zeros,
        aten._to_copy,
        aten.clone,
        aten.cat,
    )

    def __init__(self, num_granted=0):
        super().__init__()
        self.num_granted = num_granted

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator.overloadpacket in self.ALLOCATING and self.is_charged(operator, arguments):
            if self.num_granted == 0:
                raise torch.OutOfMemoryError(f"No memory is left for {operator}.")
            self.num_granted -= 1
        return operator(*arguments, **keywords)

    def is_charged(self, operator, arguments):
        if operator.overloadpacket is aten.cat:
            return True
        sized = arguments[1] if operator.overloadpacket in (aten.new_empty, aten.new_zeros) else arguments[0]
        return 0 not in getattr(sized, "shape", sized)


def broadcast(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.ones((), dtype=dtype, device=device).expand(shape)


class TestPastALimitNoMemoryIsTaken:
    @pytest.mark.parametrize(
        ("shape", "message"),
        [
            ((1025, 4096, 4096), "num_experts is 1025, but must be from 1 to 1024"),
            ((1024, 4096, 65_537), "hidden is 65537, but must be from 1 to 65536"),
            ((1024, 65_537, 4096), "intermediate is 65537, but must be from 1 to 65536"),
        ],
    )
    def test_building_experts(self, device, shape, message):
        up = broadcast(*shape)
        with ScarceMemory(), pytest.raises(ValueError, match=message):
            ms.MoE(gate=up, up=up, down=up.mT, device=device)

    @pytest.mark.parametrize(
        ("shape", "message"),
        [
            ((262_145, 65_536), "out_features is 262145, but must be from 1 to 262144"),
            ((262_144, 65_537), "in_features is 65537, but must be from 1 to 65536"),
        ],
    )
    def test_building_a_linear_layer(self, device, shape, message):
        weight = broadcast(*shape)
        with ScarceMemory(), pytest.raises(ValueError, match=message):
            ms.Linear(weight, device=device)

    @pytest.mark.parametrize("form", ["rows", "leading_axes", "quantized"])
    @for_both_layers
    def test_too_many_tokens(self, device, make_case, form):
        case = make_case(FP8, 1)
        axes = (2**16, 2**15) if form == "leading_axes" else (2**31,)
        layer, (x, *routing) = (
            case.build(Backend(device, None)),
            (t.expand(*axes, -1) for t in case.inputs_on(device)),
        )
        if form == "quantized":
            q = quantized_tokens(x[:1], "fp8_channel")
            x = ms.QuantizedTensor(q.format, q.data.expand(*axes, -1), q.scales.expand(*axes, -1))
        with (
            ScarceMemory(),
            pytest.raises(ValueError, match=f"num_tokens is {2**31}, but must be from 0 to {MAX_TOKENS}"),
        ):
            layer(x, *routing)

    def test_too_many_slots(self, device):
        case = moe_case(FP8, 4, top_k=33)
        moe, inputs = case.build(Backend(device, None)), case.inputs_on(device)
        with ScarceMemory(), pytest.raises(ValueError, match="top_k is 33, but must be from 1 to 32"):
            moe(*inputs)

    @pytest.mark.parametrize(
        ("shape", "top_k", "message"),
        [
            ((2**31, 64), 8, f"logits has {2**31} tokens, but may have at most {MAX_TOKENS}"),
            ((4, 1025), 8, "logits has 1025 experts on its last axis, but must have from 1 to 1024"),
            ((4, 64), 33, "top_k is 33, but must be from 1 to 32"),
        ],
    )
    def test_routing(self, device, shape, top_k, message):
        logits = broadcast(*shape, device=device)
        with ScarceMemory(), pytest.raises(ValueError, match=message):
            ms.route(logits, top_k, renormalize=True)


@pytest.mark.parametrize(
    ("gpu", "bound"), [("cpu", (256 << 20) + 4096), ("h100", 1 << 30), ("rtx-5090", 1 << 30)]
)
@for_pairings(PAIRINGS)
def test_at_every_limit_at_once_the_workspace_keeps_its_bound(pairing, gpu, bound):
    problem = {**pairing._asdict(), "dtype": pairing.dtype, "num_tokens": MAX_TOKENS, "gpu": gpu}
    experts = ms.plan(**problem, hidden=65_536, intermediate=65_536, num_experts=1024, top_k=32)
    linear = ms.plan(**problem, in_features=65_536, out_features=262_144)
    assert 0 < experts.workspace_bytes <= bound
    assert 0 < linear.workspace_bytes <= bound


class TestOutOfMemory:
    @pytest.fixture(autouse=True)
    def no_kept_workspace(self):
        for buffers in (vars(workspace._this_thread), *workspace._by_gpu_and_stream.values()):
            buffers.clear()

    def fail_at_each_allocation(self, step, check):
        """Until the step gets all that it needs. Returns how often it failed."""
        for num_granted in range(100):
            try:
                with ScarceMemory(num_granted):
                    step()
            except torch.OutOfMemoryError:
                check()
            else:
                return num_granted
        raise AssertionError("It never had enough.")

    @for_both_layers
    def test_in_a_call(self, device, make_case):
        small, large = make_case(FP8, 9), make_case(FP8, 600)
        layer, inputs = small.build(Backend(device, None)), large.inputs_on(device)
        expected = layer(*small.inputs_on(device))
        num_failures = self.fail_at_each_allocation(
            lambda: layer(*inputs), lambda: assert_same_bits(layer(*small.inputs_on(device)), expected)
        )
        assert num_failures == 2  # The output, and a larger workspace.
        large.check(layer(*inputs))

    def test_for_an_output_that_no_machine_can_hold(self, device):
        case = linear_case(Pairing("nvfp4"), 2, Size(32, 262_144))
        linear, (x,) = case.build(Backend(device, None)), case.inputs_on(device)
        with pytest.raises(RuntimeError, match="memory"):
            linear(x[:1].expand(MAX_TOKENS, -1))
        case.check(linear(x))

    def test_in_loading_plain_weights(self, device):
        first, second = (linear_case(Pairing("bf16"), 9, biases=True, seed=seed) for seed in (0, 1))
        linear = first.but(weight=first.arguments["weight"].chunk(2)).build(Backend(device, None))
        new = second.weights | {"weight": second.arguments["weight"].chunk(2)}
        assert self.fail_at_each_allocation(
            lambda: linear.load_weights(**new), lambda: first.check(linear(*first.inputs_on(device)))
        )
        second.check(linear(*second.inputs_on(device)))

    @for_both_layers
    def test_in_moving(self, device, make_case):
        """Each layer has several tensors. On the CPU, `to_empty` moves them to new memory as `to` would."""
        case = make_case(Pairing("bf16"), 9, biases=True)
        case = case.but(expert_map=torch.arange(5)) if make_case is moe_case else case
        layer = case.build(Backend(torch.device("cpu"), None))
        state = copy.deepcopy(layer.state_dict())
        num_failures = self.fail_at_each_allocation(
            lambda: layer.to_empty(device=device), lambda: case.check(layer(*case.inputs))
        )
        assert num_failures >= 2
        layer.load_state_dict(state)
        case.check(layer(*case.inputs_on(device)))
