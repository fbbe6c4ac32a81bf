"""`experts_device`, and models that do not fit."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from moesaic._offloading import placement, streaming
from moesaic._offloading.capture import capture
from moesaic._offloading.experts import OffloadedMoE
from moesaic._offloading.pinned import copy_to_host
from moesaic._offloading.placement import Sizes, place
from moesaic.cli import inspect
from moesaic.integrations.transformers import _fitting
from moesaic.integrations.transformers._replacement import Replacement
from support.paths import DATA
from support.tiny_models import (
    HIDDEN,
    NUM_EXPERTS,
    NUM_LAYERS,
    TOP_K,
    family,
    input_ids,
    qwen3,
    save,
    typical_error,
)

GB = 10**9
gpu = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(qwen3(intermediate=128), tmp_path_factory.mktemp("model"))


@pytest.fixture
def free(monkeypatch):
    """Sets the bytes that seem to be free."""
    return lambda **room: monkeypatch.setattr(_fitting, "available_bytes", lambda device: room[device.type])


@pytest.fixture
def streams(monkeypatch):
    """Has every batch stream, or none."""
    return lambda all: monkeypatch.setattr(OffloadedMoE, "streams", lambda self, num_pairs: all)


def offloaded(folder, *arguments, **options):
    return ms.from_pretrained(folder, *arguments, **{"device": "cuda", "experts_device": "cpu"} | options)


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, ms.MoE)]


def logits(model):
    return model(input_ids().to(model.device)).logits


def batch(num_tokens, device="cuda"):
    generator = torch.Generator().manual_seed(num_tokens)
    x = torch.randn(num_tokens, HIDDEN, generator=generator).bfloat16()
    weights, ids = torch.rand(num_tokens, NUM_EXPERTS, generator=generator).topk(TOP_K)
    return x.to(device), ids.to(device), weights.to(device)


@given(st.lists(st.integers(1, 4 * GB), max_size=9), st.integers(0, 9 * GB), st.integers(0, 40 * GB))
def test_auto_keeps_as_many_layers_as_fit(experts, rest, room):
    sizes = Sizes(experts, rest)
    auto, on_host, on_gpu = (place(sizes, choice, room) for choice in ("auto", "cpu", None))
    assert on_gpu == (0, rest + sum(experts), 0)
    assert (on_host.num_offloaded, on_host.host_bytes) == (len(experts), sum(experts))
    assert auto.host_bytes == sum(experts[len(experts) - auto.num_offloaded :])
    assert auto.device_bytes + auto.host_bytes >= rest + sum(experts)
    assert auto.device_bytes <= max(room, on_host.device_bytes)
    assert place(sizes, "auto", room + GB).num_offloaded <= auto.num_offloaded
    assert place(sizes, "auto", 2 * on_gpu.device_bytes + 2 * GB) == on_gpu


def test_auto_leaves_room_for_two_layers_in_flight_and_for_the_cache():
    assert place(Sizes([GB] * 48, 3 * GB), "auto", 16 * GB) == (40, 13 * GB, 40 * GB)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts_device": "disk"}, 'must be "cpu", "auto" or None'),
        ({"experts_device": 0}, "experts_device is 0"),
        ({"experts_device": "auto"}, "the whole model is on the CPU"),
        ({"experts_device": torch.device("cpu"), "device_map": "auto"}, "device_map places the model"),
    ],
)
def test_an_experts_device_without_effect_is_refused(folder, options, message):
    with pytest.raises(ValueError, match=message):
        ms.from_pretrained(folder, **options)


@pytest.mark.parametrize("formats", [{}, {"format": "nvfp4"}, {"format": "int8", "dense_format": "mxfp4"}])
def test_a_model_is_refused_just_when_it_does_not_fit(folder, formats, device, free, monkeypatch):
    model = ms.from_pretrained(folder, **formats)
    size = sum(parameter.nbytes for parameter in model.parameters())
    free(**{"cpu": GB, device.type: size})
    ms.from_pretrained(folder, **formats, device=device)

    free(**{"cpu": GB, device.type: size * 8 // 10})  # Tiny layers have much padding.
    monkeypatch.delattr(Replacement, "the_rest")  # No weight is read.
    error = MemoryError if device.type == "cpu" else torch.OutOfMemoryError
    with pytest.raises(error, match=rf"needs [\d.]+ [kM]B on {device}, but [\d.]+ [kM]B is free"):
        ms.from_pretrained(folder, **formats, device=device)


def test_inspect_says_what_would_go_where(folder, moesaic, monkeypatch):
    def offloading(*flags):
        return json.loads(moesaic("inspect", folder, "--gpu", "h100", *flags, "--json", "-").out)[
            "offloading"
        ]

    layer_bytes = NUM_EXPERTS * 3 * HIDDEN * 128 * 2
    assert offloading() is None
    assert offloading("--experts-device", "auto")["num_offloaded"] == 0
    assert offloading("--experts-device", "cpu")["host_bytes"] == NUM_LAYERS * layer_bytes
    monkeypatch.setattr(inspect, "_capacity", lambda gpu: 3 * layer_bytes)
    text = " ".join(moesaic("inspect", folder, "--gpu", "h100").out.split())
    assert "With --experts-device auto, the experts of 4 of 4 layers take 1.2 MB of host memory." in text
    assert "too much" not in text
    for flags in (("--gpu", "cpu", "--experts-device", "cpu"), ("--gpu", "h100", "--experts-device", "disk")):
        assert moesaic("inspect", folder, *flags).status == 2


def test_only_large_batches_stream_and_none_under_batch_invariance(folder):
    moe = experts_of(ms.from_pretrained(folder, "nvfp4"))[0]
    layer = OffloadedMoE(moe, pins=False)
    assert torch.equal(layer(*batch(3, "cpu")), moe(*batch(3, "cpu")))
    assert not layer.streams(0)
    assert layer.streams(1 << 20)
    layer._batch_invariant = True
    assert not layer.streams(1 << 20)


@gpu
def test_pinned_memory_is_given_back():
    for _ in range(3):  # The system hands out the same addresses, which could not be pinned twice.
        packed = torch.randint(256, (3, 1 << 20), dtype=torch.uint8, device="cuda")
        host = copy_to_host(packed, pins=True)
        assert host.is_pinned()
        assert torch.equal(host, packed.cpu())
        del host


@gpu
@pytest.mark.parametrize(
    ("format", "input_format", "tolerance"),
    [(format, None, 6e-3) for format in ("nvfp4", "mxfp4", "fp8_block", "int4", "bf16")]
    + [("fp8_block", "fp8_block", 2e-2)],
)
def test_offloaded_experts_match_their_twins_on_the_gpu(folder, format, input_format, tolerance, streams):
    twin = ms.from_pretrained(folder, format, input_format=input_format, device="cuda")
    model = offloaded(folder, format, input_format=input_format)
    for ours, theirs in zip(experts_of(model), experts_of(twin), strict=True):
        assert ours.packed.is_pinned()
        assert torch.equal(ours.packed, theirs.packed.cpu())
        for num_tokens in (1, 70):
            expected = theirs(*batch(num_tokens))
            streams(True)
            assert torch.equal(ours(*batch(num_tokens)), expected)
            streams(False)
            assert (ours(*batch(num_tokens)) - expected).float().norm() < tolerance * expected.float().norm()


@gpu
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("all_stream", [False, True])
def test_an_offloaded_model_gives_the_same_logits(name, all_stream, streams, tmp_path):
    folder, options = save(family(name), tmp_path), {"fuse_shared_experts": name == "deepseek_v3"}
    expected = logits(ms.from_pretrained(folder, "nvfp4", device="cuda", **options)).float().cpu()
    streams(all_stream)
    assert typical_error(logits(offloaded(folder, "nvfp4", **options)), expected) < 2**-5


@gpu
def test_both_devices_take_the_gpus_input_format():
    folder = DATA / "checkpoints/modelopt_mixed"
    models = offloaded(folder), ms.from_pretrained(folder, device="cuda")
    ours, theirs = ([layer.input_format for layer in experts_of(model)] for model in models)
    assert ours == theirs != []


@gpu
def test_each_layer_is_copied_once_and_ahead_of_its_call(folder, streams, monkeypatch):
    model, copied, counts = offloaded(folder), [], []
    start = streaming._Copy.__init__
    monkeypatch.setattr(
        streaming._Copy,
        "__init__",
        lambda self, source, gpu: start(self, source, gpu) or copied.append(id(source)),
    )
    for layer in experts_of(model):
        layer.register_forward_hook(lambda *_: counts.append(len(copied)))
    streams(True)
    logits(model)
    assert copied == [id(layer.packed) for layer in experts_of(model)]
    assert counts == [2, 3, 4, 4]

    first, second, *_ = experts_of(model)
    expected = first(*batch(9))
    second.packed.copy_(first.packed)
    assert torch.equal(second(*batch(9)), expected)


@gpu
def test_under_batch_invariance_a_token_has_the_same_bits_in_any_batch(folder):
    layer = experts_of(offloaded(folder, "nvfp4", batch_invariant=True))[0]
    inputs = batch(5000)
    assert not layer.packed.is_pinned()
    assert torch.equal(layer(*inputs)[:1], layer(*(each[:1] for each in inputs)))


@gpu
def test_memory_decides_what_is_offloaded_or_refused(folder, free):
    def on_host(**options):
        return [layer.packed.is_cpu for layer in experts_of(offloaded(folder, **options))]

    assert on_host(experts_device="auto") == [False] * NUM_LAYERS
    free(cpu=GB, cuda=10**6)
    assert on_host(experts_device="auto") == [True] * NUM_LAYERS
    with pytest.raises(torch.OutOfMemoryError, match='or experts_device="auto", which needs as little as'):
        on_host(experts_device=None)
    free(cpu=10**6, cuda=10 * GB)
    with pytest.raises(MemoryError, match=r'need 1\.2 MB of host memory, but 1\.0 MB is free.*"auto"'):
        on_host()
    assert on_host(experts_device="auto") == [False] * NUM_LAYERS


@gpu
@pytest.mark.parametrize("all_stream", [False, True])
def test_auto_splits_a_model_between_the_devices(folder, all_stream, free, streams, monkeypatch):
    twin = ms.from_pretrained(folder, device="cuda")
    monkeypatch.setattr(placement, "_SPARE_BYTES", 0)
    free(cpu=GB, cuda=sum(parameter.nbytes for parameter in twin.parameters()) * 95 // 100)
    model = offloaded(folder, experts_device="auto")
    streams(all_stream)
    assert [layer.packed.is_cpu for layer in experts_of(model)] == [False, True, True, True]
    assert typical_error(logits(model), logits(twin).float().cpu()) < 2**-5


@gpu
def test_an_offloaded_model_is_moved_copied_saved_and_freed(folder, streams, tmp_path):
    model = offloaded(folder, "nvfp4")
    streams(True)
    expected = logits(model)
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path / "saved")
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (unpickled, copy.deepcopy(model), offloaded(tmp_path / "saved"), model.cpu().cuda()):
        assert all(layer.packed.is_pinned() for layer in experts_of(other))
        assert torch.equal(logits(other), expected)

    gc.collect()
    packed = weakref.ref(experts_of(model)[1].packed)
    del model, other
    assert packed() is None


@gpu
@pytest.mark.parametrize("all_stream", [False, True])
def test_offloaded_experts_take_quantized_tokens(folder, all_stream, streams):
    layer, (x, *routing) = experts_of(offloaded(folder, "mxfp4", input_format="mxfp8"))[0], batch(5)
    streams(all_stream)
    assert torch.equal(layer(ms.quantize(x, "mxfp8"), *routing), layer(x, *routing))


@gpu
def test_a_compiled_model_calls_its_offloaded_experts_eagerly(folder, streams):
    model = offloaded(folder, "nvfp4", num_hidden_layers=1)
    streams(True)
    assert torch.equal(logits(torch.compile(model, backend="eager")), logits(model))


@gpu
def test_a_captured_step_calls_its_offloaded_experts_between_graphs(folder, streams):
    layers, inputs = experts_of(offloaded(folder, "nvfp4")), batch(3)
    streams(False)

    def step():
        x, ids, weights = inputs
        for layer in layers:
            x = x + layer(x.tanh(), ids.flip(0), weights / 2)
        return x

    replay = capture(step)
    for num_tokens in (4, 5):
        for tensor, new in zip(inputs, batch(num_tokens), strict=True):
            tensor.copy_(new[:3])
        assert torch.equal(replay(), step())


@gpu
def test_offloaded_experts_check_their_arguments(folder, streams):
    layer, (x, ids, weights) = experts_of(offloaded(folder))[0], batch(4)
    streams(False)
    expected = layer(x, ids, weights)
    assert torch.equal(layer(x[None], ids[None], weights[None], out=torch.empty_like(x)[None])[0], expected)
    with pytest.raises(ValueError, match="out is"):
        layer(x, ids, weights, out=x[:2])
    with pytest.raises(TypeError, match="topk_ids"):
        layer(x, None, weights)
    with pytest.raises(ValueError, match="take no workspace"):
        layer(x, ids, weights, workspace=x)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="a CUDA graph cannot hold"),
    ):
        layer(x + 1, ids, weights)
