"""Any shape, format, activation, layout in memory and routing gives what the reference does."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from support.cases import awkward, awkward_view, seeded
from support.pairings import (
    PAIRINGS,
    STORED_SCALES,
    Case,
    Pairing,
    in_format,
    quantized_tokens,
    uneven_values,
)

K_MULTIPLES = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "int4": 2}
KINDS = ["swiglu", "swiglu_oai", "swiglu_step", "geglu", "geglu_tanh", "relu2"]
MAX_PAIRS = 1400  # More than a block sorts for itself.
MAX_DISTINCT_EXPERTS = 13  # More take turns with these. It is a prime, so a lost bit of an id shows.
# The limits on errors are for averages. So a smaller batch is one of several, which are checked together.
MIN_CHECKED_TOKENS = 32
# A GPU rounds these inputs to BF16 once more, so more ties in the intermediate fall the other way.
TWICE_ROUNDED = Pairing("mxfp4", "fp8_block")


def random_ids(generator, shape, num_experts):
    return torch.randint(num_experts, shape, generator=generator)


ROUTINGS = {
    "any": random_ids,
    "all_to_one_expert": lambda generator, shape, count: random_ids(generator, (1, 1), count).repeat(shape),
    "each_expert_twice": lambda generator, shape, count: random_ids(generator, shape, count)[
        :, torch.arange(shape[1]) // 2
    ],
    "only_the_first_and_last": lambda generator, shape, count: random_ids(generator, shape, 2) * (count - 1),
    "some_ids_beyond_either_end": lambda generator, shape, count: random_ids(generator, shape, count + 4) - 2,
}


def with_margins(before, after):
    """Its rows start and end anywhere between multiples of 16 bytes, beside values that would spoil them."""

    def view(matrix):
        garbage = torch.nan if matrix.is_floating_point() else 0
        wide = torch.nn.functional.pad(matrix, (before, after, 1, 0), value=garbage)
        return wide[1:, before : before + matrix.shape[1]]

    return view


views = st.sampled_from([torch.clone, awkward_view]) | st.builds(with_margins, *[st.integers(0, 8)] * 2)


@functools.cache
def pairings_for(backend):
    def is_served(pairing):
        sizes = {"in_features": 64, "out_features": 64, "num_tokens": 1, "dtype": pairing.dtype}
        return ms.supports(**pairing._asdict(), **sizes, gpu=backend.device, engine=backend.engine)[0]

    return st.sampled_from(list(filter(is_served, PAIRINGS)))


def k_sizes(pairing, most):
    multiple = K_MULTIPLES.get(pairing.format, 1)
    return st.integers(64 // multiple, most // multiple).map(lambda count: count * multiple)


def token_dtypes(pairing):
    return st.sampled_from(
        [pairing.dtype] if pairing.format in ("bf16", "fp16") else [torch.bfloat16, torch.float16]
    )


def token_counts(most):
    return st.integers(0, 17) | st.integers(0, most) | st.integers(most * 3 // 4, most)


def expert_matrices(generator, format, num_experts, num_rows, k):
    count = min(num_experts, MAX_DISTINCT_EXPERTS)
    q, ids = (
        in_format(uneven_values(generator, count, num_rows, k) / k**0.5, format),
        torch.arange(num_experts) % count,
    )
    if isinstance(q, torch.Tensor):
        return q[ids]
    return ms.QuantizedTensor(
        format, q.data[ids], q.scales[ids], None if q.global_scale is None else q.global_scale[ids]
    )


def check_in_any_layout(draw, backend, case, num_tokens, **options):
    device, input_format = backend.device, case.arguments["input_format"]
    placed = case
    if draw(st.booleans(), label="weights are views"):
        placed = case.but(**{name: awkward(value, device) for name, value in case.arguments.items()})
    layer = placed.build(backend, **options)
    x_view, out_view, *routing_views = draw(st.tuples(*[views] * (1 + len(case.inputs))), label="views")
    is_quantized = input_format not in (None, "fp8_tensor") and draw(st.booleans(), label="x is quantised")
    offset = draw(st.integers(0, 255), label="workspace's offset")

    batches = list(zip(*(tensor.split(max(num_tokens, 1)) for tensor in case.inputs), strict=True))
    outputs, expected = [], []
    for x, *routing in batches:
        batch = dataclasses.replace(case, inputs=(x, *routing))
        workspace = torch.full(
            (offset + batch.workspace_bytes(layer),), 0xFF, dtype=torch.uint8, device=device
        )
        if is_quantized:
            batch = batch.but(x=quantized_tokens(x, input_format))
            expected.append(batch.expected)
        x, *routing = batch.inputs_on(device)
        width = layer.hidden if case.layer_type is ms.MoE else layer.out_features
        out = out_view(torch.full((x.shape[0], width), torch.nan, dtype=case.dtype, device=device))
        routing = [view(tensor) for view, tensor in zip(routing_views, routing, strict=True)]
        outputs.append(
            layer(x if is_quantized else x_view(x), *routing, out=out, workspace=workspace[offset:])
        )
    case.check(torch.cat(outputs), torch.cat(expected) if is_quantized else None)


def num_checked(num_tokens, pairing):
    least = MIN_CHECKED_TOKENS * (4 if pairing == TWICE_ROUNDED else 1)
    return num_tokens and num_tokens * -(-least // num_tokens)


def check_experts(draw, backend, routing, expert_counts, max_size):
    pairing, num_experts = draw(pairings_for(backend), label="pairing"), draw(expert_counts, label="experts")
    hidden, intermediate = draw(st.tuples(*[k_sizes(pairing, max_size)] * 2), label="hidden and intermediate")
    top_k = draw(st.integers(1, 8) | st.integers(1, 32) | st.just(32), label="top_k")
    num_tokens = draw(token_counts(MAX_PAIRS // top_k), label="tokens")
    dtype = draw(token_dtypes(pairing), label="dtype")
    activation = draw(
        st.builds(ms.Activation, st.sampled_from(KINDS), limit=st.sampled_from([None, 1.5, 7.0]))
    )
    generator = seeded(draw(st.integers(0, 2**31), label="seed"))

    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    if activation.kind == "relu2":
        del shapes["gate"]
    arguments = {"input_format": pairing.input_format, "activation": activation}
    for name, shape in shapes.items():
        arguments[name] = expert_matrices(generator, pairing.format, num_experts, *shape)
        if draw(st.booleans(), label=f"{name} has a bias"):
            arguments[f"{name}_bias"] = torch.randn(num_experts, shape[0], generator=generator) / 2
    if scale := STORED_SCALES.get(pairing.input_format):
        first, second = scale * (1 + torch.rand(2, num_experts, generator=generator))
        arguments["input_scales"] = (
            first if draw(st.booleans(), label="experts round apart") else first[0],
            second,
        )

    slots = (num_checked(num_tokens, pairing), top_k)
    inputs = (
        uneven_values(generator, slots[0] + 1, hidden)[1:].to(dtype),
        ROUTINGS[routing](generator, slots, num_experts).to(
            draw(st.sampled_from([torch.int32, torch.int64]))
        ),
        (0.1 + torch.rand(slots, generator=generator)).to(draw(st.sampled_from([torch.float32, dtype]))),
    )
    max_sms = draw(st.sampled_from([None, 1, 7]), label="max_sms")
    options = {"max_sms": max_sms} if backend.device.type == "cuda" else {}
    check_in_any_layout(draw, backend, Case(ms.MoE, arguments, inputs, dtype), num_tokens, **options)


@pytest.mark.parametrize("routing", ROUTINGS)
@given(data=st.data())
def test_experts(backend, routing, data):
    check_experts(data.draw, backend, routing, st.integers(1, 40), max_size=288)


@given(data=st.data())
def test_one_expert(backend, data):
    check_experts(data.draw, backend, "some_ids_beyond_either_end", st.just(1), max_size=288)


@given(data=st.data(), routing=st.sampled_from(list(ROUTINGS)))
def test_up_to_1024_experts(backend, routing, data):
    check_experts(data.draw, backend, routing, st.just(1024) | st.integers(41, 1024), max_size=64)


@given(data=st.data())
def test_a_linear_layer(backend, data):
    draw = data.draw
    pairing, num_tokens = (
        draw(pairings_for(backend), label="pairing"),
        draw(token_counts(300), label="tokens"),
    )
    k, n = draw(
        st.tuples(k_sizes(pairing, 1024), st.integers(16, 600))
        | st.tuples(k_sizes(pairing, 20_000), st.integers(16, 40)),
        label="k and n",
    )
    dtype = draw(token_dtypes(pairing), label="dtype")
    generator = seeded(draw(st.integers(0, 2**31), label="seed"))
    arguments = {
        "input_format": pairing.input_format,
        "weight": in_format(uneven_values(generator, n, k) / k**0.5, pairing.format),
        "bias": torch.randn(n, generator=generator) / 2 if draw(st.booleans(), label="has a bias") else None,
        "input_scale": STORED_SCALES.get(pairing.input_format),
    }
    x = uneven_values(generator, num_checked(num_tokens, pairing) + 1, k)[1:].to(dtype)
    check_in_any_layout(draw, backend, Case(ms.Linear, arguments, (x,), dtype), num_tokens)
