"""Seeded layers for every pairing of weight format and input format, with their references."""

import dataclasses
import functools
from typing import NamedTuple

import pytest
import torch

import moesaic as ms
from moesaic import _reference
from support.cases import (
    MAX_ERROR,
    MAX_INTEGER_LINEAR_ERROR,
    MAX_LINEAR_ERROR,
    MAX_ROUNDED_ERROR,
    MAX_ROUNDED_TOKEN_ERROR,
    MAX_TOKEN_ERROR,
    assert_close,
    seeded,
)

PLAIN_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FP8_INPUTS = ["fp8_block", "fp8_block_ue8m0", "fp8_channel", "fp8_tensor"]
INPUT_FORMATS = {
    "nvfp4": ["nvfp4"],
    "mxfp4": ["mxfp4", "mxfp8", "fp8_block", "fp8_block_ue8m0", "fp8_channel"],
    "mxfp8": ["mxfp8"],
    "fp8_block": FP8_INPUTS,
    "fp8_channel": FP8_INPUTS,
    "fp8_tensor": FP8_INPUTS,
    "bf16": [],
    "fp16": [],
    "int4": FP8_INPUTS,
    "int8": [],
}
# Stored scales under which values up to about 30 do not saturate.
STORED_SCALES = {"nvfp4": 0.011, "fp8_tensor": 0.07}
NUM_EXPERTS = 5


class Pairing(NamedTuple):
    format: str
    input_format: str | None = None

    def __str__(self):
        return f"{self.format}_x_{self.input_format or '16bit'}"

    @property
    def dtype(self):
        return PLAIN_DTYPES.get(self.format, torch.bfloat16)


PAIRINGS = [Pairing(format, input) for format, inputs in INPUT_FORMATS.items() for input in (None, *inputs)]
UNROUNDED = [Pairing(format) for format in INPUT_FORMATS]
QUANTIZED = [pairing for pairing in UNROUNDED if pairing.format not in PLAIN_DTYPES]
ROUNDED = [pairing for pairing in PAIRINGS if pairing.input_format]
INTEGERS = [Pairing("int4"), Pairing("int4", "fp8_block"), Pairing("int8")]
BLOCK_SCALED = [pairing for pairing in ROUNDED if pairing.input_format not in FP8_INPUTS]
# Between them, these have every packed layout and every kind of scale on either operand.
SAMPLE = [
    *BLOCK_SCALED,
    Pairing("nvfp4"),
    Pairing("mxfp4"),
    Pairing("mxfp4", "fp8_block"),
    Pairing("mxfp4", "fp8_channel"),
    Pairing("mxfp8"),
    Pairing("fp8_block"),
    Pairing("fp8_block", "fp8_block"),
    Pairing("fp8_channel", "fp8_channel"),
    *INTEGERS,
    Pairing("bf16"),
    Pairing("fp16"),
]


class Size(NamedTuple):
    """A linear layer's K and N, or an expert's hidden and intermediate sizes."""

    k: int
    n: int

    def __str__(self):
        return f"k{self.k}n{self.n}"


SIZE = Size(416, 160)  # Each ends inside an atom and inside an FP8 block, and gate with up overfills a tile.


@dataclasses.dataclass(frozen=True)
class Case:
    layer_type: type
    arguments: dict
    inputs: tuple
    dtype: torch.dtype

    def but(self, *, x=None, **arguments):
        """With other tokens, or other arguments for the layer."""
        inputs = self.inputs if x is None else (x, *self.inputs[1:])
        return dataclasses.replace(self, arguments=self.arguments | arguments, inputs=inputs)

    def routed(self, topk_ids):
        return dataclasses.replace(self, inputs=(self.inputs[0], topk_ids, self.inputs[2]))

    @property
    def weights(self):
        """What `load_weights` takes."""
        fixed = ("input_format", "activation", "expert_map")
        return {name: value for name, value in self.arguments.items() if name not in fixed}

    @functools.cached_property
    def expected(self):
        return (_reference.moe if self.layer_type is ms.MoE else _reference.linear)(
            *self.inputs, **self.arguments
        )

    def build(self, backend, **options):
        return backend.make(self.layer_type, **self.arguments, **options)

    def inputs_on(self, device):
        """Tensors are copied, so a test may write to them."""
        return [
            value.to(device, copy=True) if isinstance(value, torch.Tensor) else value.to(device)
            for value in self.inputs
        ]

    def workspace_bytes(self, layer):
        return layer.workspace_bytes(
            *self.inputs[1].shape if self.layer_type is ms.MoE else self.inputs[0].shape[:1]
        )

    def run(self, backend, **options):
        """Into NaN, so that nothing passes for a result unless the layer wrote it."""
        out = torch.full(self.expected.shape, torch.nan, dtype=self.dtype, device=backend.device)
        return self.build(backend, **options)(*self.inputs_on(backend.device), out=out).cpu()

    def check(self, actual, expected=None):
        if self.arguments.get("input_format"):
            max_error, max_token_error = MAX_ROUNDED_ERROR, MAX_ROUNDED_TOKEN_ERROR
        elif self.layer_type is ms.MoE:
            max_error, max_token_error = MAX_ERROR, MAX_TOKEN_ERROR
        else:
            is_integer = getattr(self.arguments["weight"], "format", None) in ("int4", "int8")
            max_error = MAX_INTEGER_LINEAR_ERROR if is_integer else MAX_LINEAR_ERROR
            max_token_error = MAX_TOKEN_ERROR
        expected = self.expected if expected is None else expected.double()
        assert_close(actual, expected, dtype=self.dtype, max_error=max_error, max_token_error=max_token_error)

    def check_on(self, backend, **options):
        self.check(self.run(backend, **options))


def uneven_values(generator, *shape):
    """Near 1, but each matrix, row and block of any format has a size of its own, and so a scale."""
    *leading, num_rows, k = shape
    values = torch.randn(shape, generator=generator)
    for rows, columns in ((1, 32), (1, k), (128, 128), (num_rows, k)):
        exponents = torch.rand(*leading, -(-num_rows // rows), -(-k // columns), generator=generator) - 0.6
        values *= (2**exponents)[..., torch.arange(num_rows)[:, None] // rows, torch.arange(k) // columns]
    return values


def in_format(values, format):
    return values.to(PLAIN_DTYPES[format]) if format in PLAIN_DTYPES else ms.quantize(values, format)


@functools.cache
def random_matrices(format, shape, seed):
    return in_format(uneven_values(seeded(seed), *shape) / shape[-1] ** 0.5, format)


def quantized_tokens(x, input_format):
    """By the rule that a layer follows, except that a stored scale comes from the largest value."""
    return ms.quantize(x, input_format, **({"block": (1, 128)} if "block" in input_format else {}))


@functools.cache
def moe_case(pairing, num_tokens, size=SIZE, *, biases=False, dtype=None, seed=0, top_k=2):
    (hidden, intermediate), dtype, generator = size, dtype or pairing.dtype, seeded(100 + seed)
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    arguments = {"input_format": pairing.input_format}
    for idx, (name, shape) in enumerate(shapes.items()):
        arguments[name] = random_matrices(pairing.format, (NUM_EXPERTS, *shape), 3 * seed + idx)
        if biases:
            arguments[f"{name}_bias"] = torch.randn(NUM_EXPERTS, shape[0], generator=generator) / 2
    if scale := STORED_SCALES.get(pairing.input_format):
        gains = 1 + torch.rand(1 + NUM_EXPERTS, generator=generator)
        arguments["input_scales"] = (scale * gains[0], scale * gains[1:])
    inputs = (
        uneven_values(generator, num_tokens, hidden).to(dtype),
        torch.randint(NUM_EXPERTS, (num_tokens, top_k), generator=generator, dtype=torch.int32),
        0.1 + torch.rand(num_tokens, top_k, generator=generator),
    )
    return Case(ms.MoE, arguments, inputs, dtype)


@functools.cache
def linear_case(pairing, num_tokens, size=SIZE, *, biases=False, dtype=None, seed=0):
    dtype, generator = dtype or pairing.dtype, seeded(100 + seed)
    arguments = {
        "input_format": pairing.input_format,
        "weight": random_matrices(pairing.format, (size.n, size.k), seed),
    }
    if biases:
        arguments["bias"] = torch.randn(size.n, generator=generator) / 2
    if scale := STORED_SCALES.get(pairing.input_format):
        arguments["input_scale"] = scale * (1 + torch.rand((), generator=generator))
    return Case(ms.Linear, arguments, (uneven_values(generator, num_tokens, size.k).to(dtype),), dtype)


# Each of these puts its values in the test's name.

for_both_layers = pytest.mark.parametrize("make_case", [moe_case, linear_case], ids=["moe", "linear"])


def of_floats(pairings):
    return [pairing for pairing in pairings if not pairing.format.startswith("int")]


def for_pairings(pairings):
    return pytest.mark.parametrize("pairing", pairings, ids=str)


def for_sizes(*sizes):
    return pytest.mark.parametrize("size", [Size(*size) for size in sizes], ids=str)


def for_tokens(*counts):
    return pytest.mark.parametrize("num_tokens", counts, ids="t{}".format)


# At top-2: tiles that round their own tokens, pairs that each block sorts, and pairs that tasks sort.
for_each_path = for_tokens(8, 33, 600)
