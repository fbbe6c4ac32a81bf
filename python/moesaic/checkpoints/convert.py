"""From a stored matrix to the part of it that a layer takes, in the layer's format and on its device."""

import math
from collections.abc import Iterable
from functools import cache
from typing import TypeVar, cast

import torch

from moesaic._weights.experts import PLAIN_DTYPES, decode, encode, stored_bytes
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import (
    DEFAULT_GROUP_SIZE,
    GROUP_SIZES,
    INTEGER_FORMATS,
    STORED_SCALE_FORMATS,
    QuantizedTensor,
    cut_multiple,
    scale_block,
)

EVERYTHING = slice(None)
_DIVISIBLE_BLOCKS = {"fp8_block": cut_multiple("fp8_block")} | dict.fromkeys(
    INTEGER_FORMATS, DEFAULT_GROUP_SIZE
)
MatricesT = TypeVar("MatricesT", bound=Matrices)


def cut(name: str, matrix: Matrices, rows: slice = EVERYTHING, columns: slice = EVERYTHING) -> Matrices:
    """A view of part of each matrix and its scales. It starts on a block's edge, or lies inside one.

    Integers may start at any multiple of 32. Their scales are then copies, for smaller groups.
    """
    if isinstance(matrix, torch.Tensor):
        return matrix[..., rows, columns]
    *experts, num_rows, k = matrix.shape
    row_run, column_run = range(num_rows)[rows], range(k)[columns]
    scales, (block_rows, block_columns) = matrix.scales, scale_block(matrix.format)
    zeros = matrix.zeros
    if matrix.format in INTEGER_FORMATS:
        groups = _groups_of(name, column_run, matrix)
        scales, zeros = scales[..., rows, groups], None if zeros is None else zeros[..., rows, groups]
    elif matrix.format == "fp8_channel":
        scales = scales.reshape(*experts, num_rows)[..., rows]
    elif block_rows and block_columns:
        blocks = _blocks_of(name, row_run, block_rows), _blocks_of(name, column_run, block_columns)
        scales = scales[..., blocks[0], blocks[1]]
    per_byte = k // max(matrix.data.shape[-1], 1)
    data = matrix.data[..., rows, column_run.start // per_byte : column_run.stop // per_byte]
    return QuantizedTensor(matrix.format, data, scales, matrix.global_scale, zeros)


def convert(
    name: str,
    matrix: Matrices,
    format: str,
    device: torch.device,
    rows: slice = EVERYTHING,
    columns: slice = EVERYTHING,
) -> Matrices:
    """`name` is what messages call the matrix."""
    if isinstance(matrix, QuantizedTensor) and matrix.format == format:
        if format in INTEGER_FORMATS and device.type != "cpu":  # A GPU unpacks them far sooner.
            matrix = copy_to(matrix, device)
        return copy_to(cut(name, matrix, rows, columns), device)
    if isinstance(matrix, QuantizedTensor):
        matrix = decode(copy_to(matrix, device))

    # Whole scale blocks are quantised, so that a share inside one gets the whole layer's scale.
    step = _DIVISIBLE_BLOCKS.get(format, 1)
    (outer_rows, rows), (outer_columns, columns) = (
        _widened(range(size)[part], step)
        for size, part in zip(matrix.shape[-2:], (rows, columns), strict=True)
    )
    stored = matrix[..., outer_rows, outer_columns]
    if format in PLAIN_DTYPES:
        return as_finite(name, stored, device, PLAIN_DTYPES[format])
    values = stored if is_quantized_in_place(stored, format, device) else copy_to(stored, device)
    quantized = _encode_finite(name, stored, values, format)
    return quantized if step == 1 else cut(name, quantized, rows, columns)


def is_quantized_in_place(stored: torch.Tensor, format: str, device: torch.device) -> bool:
    """Whether `convert` reads the values where they lie in the mapped file, and so holds no copy of them."""
    return format not in PLAIN_DTYPES and device.type == "cpu" and stored.is_cpu and stored.stride(-1) == 1


@cache
def bytes_per_weight(format: str) -> float:
    """Scales included."""
    sample = torch.ones(128, 1024, dtype=torch.bfloat16, device="cpu")
    return stored_bytes(encode(sample, format)) / sample.numel()


def copy_to(stored: MatricesT, device: torch.device) -> MatricesT:
    """Through a buffer, since on a DGX Spark a copy straight from a mapped file is 25 times as slow."""
    copy: Matrices
    if isinstance(stored, QuantizedTensor):
        copy = stored._map(lambda member: copy_to(member, device))
    else:
        copy = stored.clone(memory_format=torch.contiguous_format).to(device)
    return cast(MatricesT, copy)


def as_finite(name: str, stored: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    converted = copy_to(stored, device).to(dtype)
    _check_finite(name, stored, converted)
    return converted


def _encode_finite(name: str, stored: torch.Tensor, values: torch.Tensor, format: str) -> Matrices:
    """On the CPU, finding a whole matrix's scale finds any NaN too, which saves a pass over the values."""
    if not (values.is_cpu and format in STORED_SCALE_FORMATS):
        _check_finite(name, stored, values)
    try:
        return encode(values, format)
    except ValueError:
        _check_finite(name, stored, values)  # Its message says where they came from.
        raise


def _check_finite(name: str, stored: torch.Tensor, converted: torch.Tensor) -> None:
    if all(math.isfinite(extreme.item()) for extreme in converted.aminmax()):  # Quicker than testing each.
        return
    if stored.isfinite().all():
        raise ValueError(
            f"{name} reaches {stored.abs().max():g}, which is too large for {converted.dtype}. "
            "Choose another format."
        )
    raise ValueError(f"{name} holds NaN or infinity. Fetch it again.")


def stack(matrices: Iterable[tuple[str, Matrices]], count: int) -> Matrices:
    """Like `stack_experts`, for named matrices, of which it holds one at a time besides the result."""
    stacks: dict[str, torch.Tensor] = {}
    for idx, (name, matrix) in enumerate(matrices):
        members = members_of(matrix)
        stacks = stacks or {key: member.new_empty(count, *member.shape) for key, member in members.items()}
        if {key: (each.dtype, each.shape) for key, each in members.items()} != {
            key: (each.dtype, each.shape[1:]) for key, each in stacks.items()
        }:
            raise ValueError(
                f"{name} differs from the first expert in its groups, its zero points or its scales' type, "
                'but a layer takes one kind. Name another format to convert them to, such as "bf16".'
            )
        for key, member in members.items():
            stacks[key][idx] = member
    return stacks["data"] if isinstance(matrix, torch.Tensor) else QuantizedTensor(matrix.format, **stacks)


def members_of(matrix: Matrices) -> dict[str, torch.Tensor]:
    """In types and shapes that do not depend on how one expert's scales happened to be saved."""
    if isinstance(matrix, torch.Tensor):
        return {"data": matrix}
    scales = matrix.scales
    if matrix.format.startswith("mx"):
        scales = scales.view(torch.uint8)
    elif matrix.format.startswith("fp8"):
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        scales = scales.flatten() if matrix.format == "fp8_channel" else scales
    members = {
        "data": matrix.data,
        "scales": scales,
        "global_scale": matrix.global_scale,
        "zeros": matrix.zeros,
    }
    return {key: member for key, member in members.items() if member is not None}


def _groups_of(name: str, run: range, matrix: QuantizedTensor) -> slice | list[int]:
    """The stored group of each of the run's own."""
    size = matrix.group_size or matrix.shape[-1]
    first, last = run[0] // size, run[-1] // size
    if matrix.format == "int4" and (run.start % 2 != 0 or run.stop % 2 != 0):
        raise ValueError(
            f"{name} cannot be cut at {run.start} and {run.stop}, inside a byte. Use even numbers."
        )
    if first == last or run.start % size == 0:
        return slice(first, last + 1)
    if (step := math.gcd(size, run.start)) not in GROUP_SIZES:
        raise ValueError(
            f"{name} cannot be cut at {run.start}, since groups start at multiples of 32. Use one."
        )
    return [start // size for start in run[::step]]


def _blocks_of(name: str, run: range, size: int) -> slice:
    if size == 1:
        return slice(run.start, run.stop, run.step)
    first, last = run[0] // size, run[-1] // size
    if first != last and (run.start % size != 0 or run.step != 1):
        raise ValueError(
            f"{name} has scale blocks of {size} that gate and up share, so the two cannot be taken apart. "
            "Load the model that this one was made from, with a format."
        )
    return slice(first, last + 1)


def _widened(run: range, step: int) -> tuple[slice, slice]:
    """The whole steps that cover a run, and the run within those."""
    start = run.start - run.start % step
    return slice(start, run.stop + -run.stop % step), slice(run.start - start, run.stop - start)
