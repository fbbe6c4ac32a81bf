"""Quantised matrices, as checkpoints hold them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from moesaic._native import lib
from moesaic._settings.arguments import as_integer, as_name, check_tensors
from moesaic._settings.config import PLAIN_FORMATS

FLOATING_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_E4M3_DTYPES = (torch.float8_e4m3fn,)
UE8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP8_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, *UE8M0_DTYPES)

_Block = tuple[int | None, int | None]  # The rows and columns that share a scale. None is all of them.
_TOKEN_BLOCK = (1, 128)
GROUP_SIZES = (32, 64, 128)  # Of integer weights, unless a group is a whole row.
DEFAULT_GROUP_SIZE = 128


class _Format(NamedTuple):
    """`quantize` gives the first of each tuple of choices, bar the groups of integers."""

    data_dtypes: tuple[torch.dtype, ...]
    scale_dtypes: tuple[torch.dtype, ...]
    blocks: tuple[_Block, ...]
    k_multiple: int
    weights_per_byte: int
    is_integer: bool = False


def _format_of(name: str, bits: int, is_integer: bool, rows: int, columns: int, k_multiple: int) -> _Format:
    """The library's traits, with torch's types."""
    if is_integer:
        groups = tuple((1, size) for size in (*GROUP_SIZES, None))
        return _Format((torch.uint8,), FLOATING_DTYPES[:3], groups, k_multiple, 8 // bits, is_integer=True)
    scale_dtypes = (
        _E4M3_DTYPES if name == "nvfp4" else UE8M0_DTYPES if name.startswith("mx") else _FP8_SCALE_DTYPES
    )
    block = (rows or None, columns or None)
    blocks = (block, _TOKEN_BLOCK) if name == "fp8_block" else (block,)
    return _Format(FP4_DTYPES if bits == 4 else _E4M3_DTYPES, scale_dtypes, blocks, k_multiple, 8 // bits)


_FORMATS = {str(name): _format_of(name, *traits) for name, *traits in lib.quantized_formats()}
QUANTIZED_FORMATS = tuple(_FORMATS)
INTEGER_FORMATS = tuple(name for name, traits in _FORMATS.items() if traits.is_integer)
# These have a scale for a whole matrix. As input formats, they need calibrating.
STORED_SCALE_FORMATS = tuple(str(name) for name, has_stored_scale in lib.input_formats() if has_stored_scale)

Fields = tuple[str, torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


class QuantizedTensor:
    """One [N, K] matrix, or E of them with a leading axis on each member. The members may be any views.

    Args:
        format: "nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor", "int4" or "int8".
        data: For FP4, uint8 or int8 [N, K / 2], where weight 2j is the low nibble of byte j. For FP8,
            float8_e4m3fn [N, K]. For integers, unsigned codes in uint8: [N, K / 2] likewise, or [N, K].
        scales: Not swizzled. For nvfp4, float8_e4m3fn [N, K / 16]. For MX, uint8 or float8_e8m0fnu
            [N, K / 32]. Otherwise one of those two types, float32, bfloat16 or float16: for fp8_block
            [ceil(N / 128), ceil(K / 128)], or [N, ceil(K / 128)] for the 1 x 128 blocks of tokens; for
            fp8_channel [N] or [N, 1]; and for fp8_tensor [] or [1]. For integers, floats of either sign
            [N, ceil(K / G)], where the group G is 32, 64, 128 or K.
        global_scale: For nvfp4 alone. One value, or one for each matrix, that multiplies on decoding.
        zeros: For integers alone, whose weights are (code - zero) x scale. uint8, in the shape of the scales.
            The default is 8 for int4, and 128 for int8.
    """

    global_scale: torch.Tensor | None = None
    zeros: torch.Tensor | None = None

    def __init__(
        self,
        format: str,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | float | None = None,
        zeros: torch.Tensor | None = None,
    ) -> None:
        traits = _traits_of(format)
        check_tensors(data=data, scales=scales)
        _check_dtype("data", data, format, traits.data_dtypes)
        _check_dtype("scales", scales, format, traits.scale_dtypes)
        if data.dim() not in (2, 3):
            row = "K / 2" if traits.weights_per_byte == 2 else "K"
            raise ValueError(f"data has shape {list(data.shape)}, but must be [N, {row}] or [E, N, {row}].")
        _check_device("scales", scales, data)

        self.format = format
        self.data = data.detach().resolve_neg().view(traits.data_dtypes[0])
        _check_row_length("data", self.shape[-1], format)
        self.scales = _as_scales(scales.detach().resolve_neg(), self.shape, format)
        self.global_scale = _as_global_scale(global_scale, self.data, format)
        self.zeros = None if zeros is None else _as_zeros(zeros, self.scales, format)

    @property
    def shape(self) -> torch.Size:
        """Counting weights, not bytes."""
        *rows, row_bytes = self.data.shape
        return torch.Size((*rows, row_bytes * _FORMATS[self.format].weights_per_byte))

    @property
    def group_size(self) -> int | None:
        """Of integer weights. None if a row is one group, and in the other formats."""
        count, k = self.scales.shape[-1:], self.shape[-1]
        if not _FORMATS[self.format].is_integer or count[0] <= 1:
            return None
        return next(size for size in GROUP_SIZES if -(-k // size) == count[0])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same matrices on a device, copied only if they are elsewhere."""
        device = torch.device(device)
        return self._map(lambda member: member.to(device))

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedTensor":
        global_scale, zeros = (
            None if each is None else change(each) for each in (self.global_scale, self.zeros)
        )
        return QuantizedTensor(self.format, change(self.data), change(self.scales), global_scale, zeros)

    def dequantize(self) -> torch.Tensor:
        """The values in float32: code x (scale x global_scale), or (code - zero) x scale."""
        out = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        lib.dequantize_matrices(as_fields(self), out)
        return out

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def quantize(
    w: torch.Tensor,
    format: str,
    *,
    block: tuple[int, int] | None = None,
    scale: torch.Tensor | float | None = None,
    group_size: int | None = None,
) -> QuantizedTensor:
    """Quantises floating-point [N, K] or [E, N, K] weights or tokens on their device, each matrix apart.

    The rules are ModelOpt's for nvfp4, rceil for MX, DeepGEMM's for fp8_block, and compressed-tensors' for
    the others. On a GPU this is one launch, which is not waited for and can be captured in a graph.

    NaN and infinity stay so, in a code or in a scale, and layers refuse such weights. On the CPU, one that
    would spoil the scale of a whole matrix is refused at once.

    Args:
        format: That of a QuantizedTensor, or "fp8_block_ue8m0" for fp8_block with power-of-two scales.
        block: (1, 128) gives fp8_block the blocks of tokens, in place of the (128, 128) of weights.
        scale: For nvfp4 and fp8_tensor, a stored scale to use in place of one from the largest value: one
            value, or one for each matrix. A number has to be copied to a GPU first, and a tensor does not.
        group_size: For int4 and int8: 32, 64, 128, which is the default, or -1 for a whole row.
    """
    has_ue8m0_blocks = as_name("format", format) == "fp8_block_ue8m0"
    if has_ue8m0_blocks:
        format = "fp8_block"
    traits = _traits_of(format, "fp8_block_ue8m0")
    check_tensors(w=w)
    if w.dtype not in FLOATING_DTYPES:
        raise TypeError(
            f"w has dtype {w.dtype}, but must be bfloat16, float16, float32 or float64. Convert it."
        )
    if w.dim() not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, but must be [N, K] or [E, N, K].")
    _check_row_length("w", w.shape[-1], format)

    data_shape = (*w.shape[:-1], w.shape[-1] // traits.weights_per_byte)
    data = w.new_empty(data_shape, dtype=traits.data_dtypes[0])
    scale_grid = _scale_grid(w.shape, _chosen_block(block, group_size, format))
    matrix_scales = _matrix_scales(scale, w, format)
    if format == "fp8_tensor" and matrix_scales is not None:
        result = QuantizedTensor(format, data, matrix_scales)
    else:
        scale_dtype = torch.float8_e8m0fnu if has_ue8m0_blocks else traits.scale_dtypes[0]
        result = QuantizedTensor(format, data, w.new_empty(scale_grid, dtype=scale_dtype), matrix_scales)

    lib.quantize_values(w.detach().resolve_neg(), as_fields(result), scale is not None)
    if w.is_cpu and scale is None and matrix_scales is not None:
        _check_finite(w, matrix_scales)
    return result


def quantize_tokens(x: torch.Tensor, input_format: str, scale: torch.Tensor | None) -> QuantizedTensor:
    """As a layer with this input format rounds them."""
    return quantize(
        x, input_format, block=(1, 128) if input_format.startswith("fp8_block") else None, scale=scale
    )


def as_fields(matrices: QuantizedTensor | torch.Tensor) -> Fields:
    """How the library takes matrices in any format. A plain tensor is bfloat16 or float16."""
    if isinstance(matrices, torch.Tensor):
        return PLAIN_FORMATS[matrices.dtype], matrices.detach(), None, None, None
    scales = matrices.scales
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return matrices.format, matrices.data, scales, matrices.global_scale, matrices.zeros


def scale_block(format: str) -> _Block:
    """Of quantised weights. For integers, the smallest."""
    return _FORMATS[format].blocks[0]


def cut_multiple(format: str) -> int:
    """Weights cut at multiples of this, along N or K, keep their scale blocks whole.

    A scale for a whole row or matrix sets no limit, and neither does a format that is not quantised.
    """
    block = scale_block(format) if format in _FORMATS else ()
    return math.lcm(*(step for step in block if step is not None))


def _traits_of(format: str, *other_names: str) -> _Format:
    if as_name("format", format) not in _FORMATS:
        remedy = "Pass a plain tensor" if format in PLAIN_FORMATS.values() else "Use one of those"
        raise ValueError(
            f"format is {format!r}, but the quantised formats are {', '.join([*_FORMATS, *other_names])}. "
            f"{remedy}."
        )
    return _FORMATS[format]


def _check_dtype(name: str, tensor: torch.Tensor, format: str, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype in dtypes:
        return
    remedy = f"If it holds such bytes, pass {name}.view({dtypes[0]})."
    if format in INTEGER_FORMATS and tensor.dtype == torch.int8 and name != "scales":
        change = "^ 0x80" if format == "int8" else "^ 0x88" if name == "data" else "+ 8"
        remedy = f"If it is in two's complement, pass {name}.view(torch.uint8) {change}."
    raise TypeError(
        f"{name} has dtype {tensor.dtype}, but {format} needs {' or '.join(map(str, dtypes))}. {remedy}"
    )


def _check_device(name: str, tensor: torch.Tensor, data: torch.Tensor) -> None:
    if tensor.device != data.device:
        raise ValueError(f"{name} is on {tensor.device}, but the data is on {data.device}. Move it there.")


def _check_row_length(name: str, k: int, format: str) -> None:
    multiple = _FORMATS[format].k_multiple
    if k % multiple != 0:
        reason = "to fill its bytes" if format in INTEGER_FORMATS else "its scale block"
        raise ValueError(
            f"{name} has {k} weights in a row, but {format} needs a multiple of {multiple}, "
            f"{reason}. Pad the rows with zeros to {k + -k % multiple}."
        )


def _chosen_block(block: tuple[int, int] | None, group_size: int | None, format: str) -> _Block:
    blocks = _FORMATS[format].blocks
    if format in INTEGER_FORMATS:
        if block is not None:
            raise ValueError(f"block is {block!r}, which {format} does not have. Give group_size instead.")
        size = DEFAULT_GROUP_SIZE if group_size is None else as_integer("group_size", group_size)
        if size not in (*GROUP_SIZES, -1):
            raise ValueError(f"group_size is {size}, but must be 32, 64, 128, or -1 for a whole row.")
        return 1, None if size == -1 else size
    if group_size is not None:
        raise ValueError(
            f"group_size is given, but only integers have groups, and not {format}. Leave it out."
        )
    if block is None:
        return blocks[0]
    if isinstance(block, tuple | list) and tuple(block) in blocks:
        return blocks[blocks.index(tuple(block))]
    remedy = f"Use {blocks[0]} or {blocks[1]}." if len(blocks) > 1 else "Leave it out."
    raise ValueError(f"block is {block!r}, which {format} does not have. {remedy}")


def _scale_grid(shape: torch.Size, block: _Block) -> tuple[int, ...]:
    counts = (1 if step is None else -(-size // step) for size, step in zip(shape[-2:], block, strict=True))
    return (*shape[:-2], *counts)


def _as_scales(scales: torch.Tensor, shape: torch.Size, format: str) -> torch.Tensor:
    if format == "fp8_tensor":
        return _one_per_matrix("scales", scales, shape)
    if format == "fp8_block" and scales.dim() == len(shape) + 2 and scales.shape[-3] == scales.shape[-1] == 1:
        scales = scales[..., 0, :, 0]  # ModelOpt's.
    grids = {_scale_grid(shape, block): block for block in reversed(_FORMATS[format].blocks)}
    if scales.shape in grids or (format == "fp8_channel" and scales.shape == shape[:-1]):
        return scales
    choices = (
        f"{list(grid)}, one for every {rows} x {columns or shape[-1]}"
        for grid, (rows, columns) in reversed(grids.items())
    )
    raise ValueError(
        f"scales has shape {list(scales.shape)}, but {format} weights of shape {list(shape)} need "
        f"{', or '.join(choices)}, not swizzled."
    )


def _as_zeros(zeros: torch.Tensor, scales: torch.Tensor, format: str) -> torch.Tensor:
    if format not in INTEGER_FORMATS:
        raise ValueError(f"zeros is given, but {format} has none. Leave it out.")
    check_tensors(zeros=zeros)
    _check_dtype("zeros", zeros, format, (torch.uint8,))
    _check_device("zeros", zeros, scales)
    if zeros.shape != scales.shape:
        raise ValueError(
            f"zeros has shape {list(zeros.shape)}, but must be {list(scales.shape)}, like the scales. "
            "Give one zero point to a byte."
        )
    return zeros.resolve_neg()


def _as_global_scale(
    global_scale: torch.Tensor | float | None, data: torch.Tensor, format: str
) -> torch.Tensor | None:
    if format != "nvfp4":
        if global_scale is not None:
            raise ValueError(f"global_scale is given, but {format} has none. Leave it out.")
        return None
    if global_scale is None:
        raise ValueError("global_scale is None, but nvfp4 needs one. ModelOpt calls it weight_scale_2.")
    return _as_float32_per_matrix("global_scale", global_scale, data)


def _matrix_scales(scale: torch.Tensor | float | None, w: torch.Tensor, format: str) -> torch.Tensor | None:
    """What `quantize` reads or writes for each matrix, in a format that has a scale for all of one."""
    if format not in STORED_SCALE_FORMATS:
        if scale is not None:
            raise ValueError(f"scale is given, but {format} computes all of its scales. Leave it out.")
        return None
    if scale is None:
        return w.new_empty(w.shape[:-2], dtype=torch.float32)
    scales = _as_float32_per_matrix("scale", scale, w)
    if scales.is_cpu or not isinstance(scale, torch.Tensor):
        for value in (scales if scales.is_cpu else torch.tensor(float(scale))).reshape(-1).tolist():
            if not 0 < value < math.inf:
                raise ValueError(f"scale holds {value}, but must be positive and finite. Calibrate it again.")
    return scales


def _as_float32_per_matrix(name: str, values: torch.Tensor | float, data: torch.Tensor) -> torch.Tensor:
    if isinstance(values, int | float):
        values = torch.tensor(values, dtype=torch.float32, device=data.device)
    check_tensors(**{name: values})
    if values.dtype not in FLOATING_DTYPES:
        raise TypeError(f"{name} has dtype {values.dtype}, but must be torch.float32. Convert it.")
    _check_device(name, values, data)
    return _one_per_matrix(name, values.detach().resolve_neg().float(), data.shape)


def _one_per_matrix(name: str, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """As [] or [E]."""
    squeezed = values.squeeze()
    if squeezed.dim() != 0 and squeezed.shape != shape[:-2]:
        raise ValueError(
            f"{name} has shape {list(values.shape)}, but must be {list(shape[:-2])}: one for each matrix."
        )
    return squeezed.expand(shape[:-2])


def _check_finite(w: torch.Tensor, matrix_scales: torch.Tensor) -> None:
    for matrix_idx, matrix_scale in enumerate(matrix_scales.reshape(-1).tolist()):
        if not math.isfinite(matrix_scale):
            stack_index = [matrix_idx] if w.dim() == 3 else []
            index = stack_index + (~w[tuple(stack_index)].float().isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"w{index} is {w[tuple(index)].item()}, but weights must be finite in float32. Repair it."
            )
