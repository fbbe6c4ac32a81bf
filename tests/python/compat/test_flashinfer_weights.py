"""Weights that come with each call are converted once, freed with their source, and never served stale."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic._calls.layer import Layer
from moesaic.compat import flashinfer
from moesaic.compat.flashinfer import _cache
from support.cases import MAX_LINEAR_ERROR, assert_close, assert_same_bits
from support.flashinfer_cases import SMALL, ExpertCase, ProductCase
from support.streams import capture

CASES = {
    "experts": ExpertCase,
    "experts-w4a16": lambda device, **options: ExpertCase(device, "w4a16", **options),
    # Each seed has another power of two taken out of its scales.
    "experts-mxfp4": lambda device, seed=0: ExpertCase(device, "mxfp4", seed=seed, gain=2 ** (10 + seed)),
    "product": ProductCase,
    "product-mxfp4": lambda device, seed=0: ProductCase(device, "mxfp4", seed=seed, gain=2 ** (10 + seed)),
}
WEIGHTS = ("w1_weight", "w1_weight_sf", "w2_weight", "w2_weight_sf", "b", "b_descale")
SCALES = ("w1_alpha", "w2_alpha", "fc2_input_scale", "input_global_scale", "alpha")
WRITES = {
    "copy": lambda tensor, new: tensor.copy_(new),
    "data": lambda tensor, new: tensor.data.copy_(new),
    "rows": lambda tensor, new: [tensor[idx].copy_(row) for idx, row in enumerate(new)],
    "dlpack": lambda tensor, new: torch.from_dlpack(tensor).copy_(new),
}


@pytest.fixture(params=CASES)
def make(request, device):
    return lambda **options: CASES[request.param](device, **options)


@pytest.fixture
def conversions(monkeypatch):
    """For each packing so far, a weak reference to the memory that it filled."""
    seen, pack = [], Layer.pack

    def recorded(self, weights, packed):
        seen.append(weakref.ref(packed.untyped_storage()))
        pack(self, weights, packed)

    monkeypatch.setattr(_cache, "_entries", {})  # Or a refresh would convert earlier tests' weights too.
    monkeypatch.setattr(Layer, "pack", recorded)
    return seen


def members(case, names):
    return {name: case.arguments[name] for name in names if name in case.arguments}


def on_fresh_weights(case):
    return case.run(**{name: tensor.clone() for name, tensor in members(case, WEIGHTS).items()})


def overwrite(case, other, names, write=WRITES["copy"]):
    for name, tensor in members(case, names).items():
        write(tensor, other.arguments[name])


def test_reading_and_viewing_cost_no_conversion(make, conversions):
    case = make()
    first = case.run()
    for view in (torch.detach, lambda tensor: tensor.data, lambda tensor: tensor[:]):
        weights = members(case, WEIGHTS)
        assert all(torch.equal(tensor, tensor.clone()) for tensor in weights.values())
        assert_same_bits(case.run(**{name: view(tensor) for name, tensor in weights.items()}), first)
    assert len(conversions) == 1


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_write_to_any_one_tensor_is_seen(make, write, is_inference):
    with torch.inference_mode(is_inference):
        case, other = make(), make(seed=1)
        before = case.run()
        for name in members(case, WEIGHTS):
            overwrite(case, other, [name], WRITES[write])
            after = case.run()
            assert not torch.equal(after, before)
            assert_same_bits(after, on_fresh_weights(case))
            before = after


def test_inference_mode_may_come_and_go(make, conversions):
    with torch.inference_mode():
        case = make()
        first = case.run()
    assert_same_bits(case.run(), first)
    assert len(conversions) == 1


def test_scales_change_without_a_conversion(make, conversions):
    case, other = make(), make(seed=1)
    first, changes = case.run(), members(other, SCALES)
    second = case.run(**changes)
    assert not torch.equal(second, first)
    assert_same_bits(case.run(), first)
    overwrite(case, other, SCALES, WRITES["data"])
    assert_same_bits(case.run(), second)
    assert len(conversions) == 1
    assert_same_bits(on_fresh_weights(case), second)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_call_without_alpha_does_not_get_the_last_one(device, format):
    case = ProductCase(device, format)
    for changes in ({}, {"alpha": None}, {}, {"alpha": -case.arguments["alpha"]}):
        assert_close(case.run(**changes), case.expected(**changes), max_error=MAX_LINEAR_ERROR)


def test_the_copy_is_freed_with_any_of_its_sources(make, conversions):
    for name in members(make(), WEIGHTS):
        case = make()
        case.run()
        assert conversions[-1]() is not None
        del case.arguments[name]
        assert conversions[-1]() is None


def test_new_weights_at_an_old_address_are_new():
    cases = [ProductCase("cpu", seed=seed) for seed in range(3)]
    codes, scales = (cases[0].arguments[name].T.numpy().copy() for name in ("b", "b_descale"))
    for case in cases:
        codes[:], scales[:] = (case.arguments[name].T.numpy() for name in ("b", "b_descale"))
        actual = case.run(b=torch.from_numpy(codes).T, b_descale=torch.from_numpy(scales).T)
        assert_same_bits(actual, case.run())


def test_weights_that_come_and_go_are_not_confused(make):
    """An allocator gives each the memory of the last."""
    cases = [make(seed=seed) for seed in range(3)]
    for case in cases * 2:
        assert_same_bits(on_fresh_weights(case), case.run())


@given(steps=st.lists(st.tuples(st.sampled_from([*WRITES, "run", "run", "refresh"]), st.integers(0, 5))))
def test_layers_that_share_a_buffer_never_go_stale(device, steps):
    cases = [ProductCase(device, seed=seed) for seed in range(3)]
    answers = [case.run(alpha=None) for case in cases]
    buffers = {name: torch.stack([cases[0].arguments[name].T] * 2) for name in ("b", "b_descale")}
    held = [0, 0]
    for action, choice in [("run", 0), ("run", 1), *steps, ("run", 0), ("run", 1)]:
        case_idx, layer_idx = divmod(choice, 2)
        weights = {name: buffer[layer_idx].T for name, buffer in buffers.items()}
        if action == "run":
            assert_same_bits(cases[0].run(**weights, alpha=None), answers[held[layer_idx]])
        elif action == "refresh":
            flashinfer.refresh_weights(weights["b"])
        else:
            for name, tensor in weights.items():
                WRITES[action](tensor, cases[case_idx].arguments[name])
            held[layer_idx] = case_idx


def test_refused_weights_stay_refused_until_they_are_repaired(device):
    case = ProductCase(device)
    first, scales = case.run(), case.arguments["b_descale"]
    kept = scales.clone()
    scales[0, 0] = 0x7F
    for _ in range(2):
        with pytest.raises(ValueError, match="block scale nan"):
            case.run()
    scales.copy_(kept)
    assert_same_bits(case.run(), first)


def test_foreign_memory_goes_by_its_version(conversions):
    case, other = ProductCase("cpu"), ProductCase("cpu", seed=1)
    case.arguments["b"] = torch.from_numpy(case.arguments["b"].numpy())
    first = case.run()
    assert_same_bits(case.run(), first)
    assert len(conversions) == 1
    overwrite(case, other, ["b"])
    assert_same_bits(case.run(), on_fresh_weights(case))


def test_weights_that_cannot_be_watched_bring_a_warning():
    case = ProductCase("cpu")
    with torch.inference_mode(), pytest.warns(UserWarning, match="no write to them can be seen"):
        case.run(b=torch.from_numpy(case.arguments["b"].numpy()))


def test_converting_in_every_call_brings_one_warning(recwarn):
    case = ProductCase("cpu")
    for calls_per_pointer, num_warnings in ((2, 0), (1, 1)):
        for _ in range(40):
            case.arguments["b"].data_ptr()
            for _ in range(calls_per_pointer):
                case.run()
        assert sum("converted again" in str(warning.message) for warning in recwarn) == num_warnings


def test_a_refresh_sees_writes_behind_torchs_back(make, conversions):
    case, other, bystander = make(), make(seed=1), make(seed=2)
    aliases = {name: torch.from_dlpack(tensor) for name, tensor in members(case, WEIGHTS).items()}
    case.run()
    bystander.run()
    for name, alias in aliases.items():
        alias.copy_(other.arguments[name])
    flashinfer.refresh_weights(case.arguments[name])
    actual = case.run()
    assert len(conversions) == 3
    assert conversions[2]() is conversions[0]()
    assert_same_bits(actual, on_fresh_weights(case))


def test_a_refresh_passes_over_weights_that_were_offloaded(device, conversions):
    kept, offloaded = ProductCase(device), ProductCase(device, seed=1)
    kept.run()
    offloaded.run()
    offloaded.arguments["b"].untyped_storage().resize_(0)
    flashinfer.refresh_weights()
    assert [seen() for seen in conversions[2:]].count(conversions[0]()) == 1
    assert conversions[1]() not in [seen() for seen in conversions[2:]]


def test_threads_share_one_conversion(conversions):
    case = ExpertCase("cpu")
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: case.run(), range(8)))
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert len(conversions) == 1


def test_a_compiled_caller_sees_writes_too(device, conversions):
    case, other = ProductCase(device), ProductCase(device, seed=1)
    doubled = torch.compile(lambda arguments: 2 * flashinfer.mm_fp4(**arguments), backend="eager")
    for _ in range(2):
        assert_same_bits(doubled(case.arguments), 2 * case.run())
    assert len(conversions) == 1
    overwrite(case, other, WEIGHTS + SCALES)
    assert_same_bits(doubled(case.arguments), 2 * other.run())


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_graph_reads_scales_anew_and_weights_after_a_refresh(name):
    case, other = (CASES[name](torch.device("cuda"), seed=seed) for seed in range(2))
    first = case.run()
    graph, output = capture(case.run)
    case.run(**members(other, SCALES))  # Which leaves other scales in the converted copy.
    graph.replay()
    assert_same_bits(output, first)

    overwrite(case, other, SCALES)
    graph.replay()
    assert_same_bits(output, on_fresh_weights(case))

    overwrite(case, other, WEIGHTS)
    flashinfer.refresh_weights(*members(case, WEIGHTS).values())
    graph.replay()
    assert_same_bits(output, other.run())


@pytest.mark.gpu
def test_a_wrapper_under_a_graph():
    case = ExpertCase(torch.device("cuda"))
    wrapper = flashinfer.B12xMoEWrapper(SMALL.num_experts, 2, *SMALL[1:], use_cuda_graph=True)
    wrapper.run(**case.arguments)
    graph, output = capture(lambda: wrapper.run(**case.arguments))
    case.arguments["x"].neg_()
    graph.replay()
    assert_same_bits(output, case.run())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_is_refused_while_weights_await_conversion():
    case = ProductCase(torch.device("cuda"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="once before capturing"):
            capture(case.run)
        case.run()
        case.arguments["b"].bitwise_not_()
