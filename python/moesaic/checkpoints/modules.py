"""A module's matrices as each convention stores them. Nothing here reads a weight: all are views of files."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moesaic._experts import STORED_SCALE_FORMATS
from moesaic._quantized import FP4_DTYPES, UE8M0_DTYPES, QuantizedTensor
from moesaic._weights import Matrices
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.schemes import MODELOPT_FILE, Formats, Scheme

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# What follows a module's name in the key of each of its tensors. Stacked experts have "_" for the dot.
DATA = (".weight", ".weight_packed", "", "_blocks", "_weight", "_weight.blocks")
_SCALES = (
    *(".weight_scale", ".weight_scale_inv", ".scale"),
    *("_weight_scale", "_scale_inv", "_scales", "_weight.scales"),
)
_GLOBAL_SCALE = (".weight_scale_2", "_weight_scale_2", ".weight_global_scale")
_INPUT_SCALE = (".input_scale", "_input_scale", ".input_global_scale", ".activation_scale")
_BIAS = (".bias", "_bias")
SUFFIXES = (*DATA, *_SCALES, *_GLOBAL_SCALE, *_INPUT_SCALE, *_BIAS)
_NOT_COMPUTED = (".pre_quant_scale", ".weight_g_idx", ".svdquant_lora_a")


class StoredModule(NamedTuple):
    place: str  # What messages call it.
    weights: Matrices  # [N, K] or [E, N, K]. A plain tensor may be FP32.
    input_format: str | None
    input_scale: torch.Tensor | None  # FP32 [] or [E], which multiplies on decoding.
    bias: torch.Tensor | None

    @property
    def kind(self) -> str | torch.dtype:
        """A quantised format, or a plain tensor's type."""
        return self.weights.format if isinstance(self.weights, QuantizedTensor) else self.weights.dtype


def find_key(checkpoint: Checkpoint, module: str, suffixes: Sequence[str] = DATA) -> str | None:
    return checkpoint.first_present([module + suffix for suffix in suffixes])


def read_module(
    checkpoint: Checkpoint,
    scheme: Scheme,
    module: str,
    shape: Sequence[int] | None,
    *,
    is_transposed: bool = False,
    needs_bias: bool = False,
) -> StoredModule:
    """`shape` is what the config implies, counting weights, with N before K."""
    if (key := find_key(checkpoint, module)) is None:
        raise checkpoint.missing(f"{module}.weight")
    if extra := find_key(checkpoint, module, _NOT_COMPUTED):
        raise ValueError(
            f"{checkpoint.place(extra)} belongs to a scheme that the layers do not compute. "
            "Load the model that this one was made from, with a format."
        )
    place, data = checkpoint.place(key), checkpoint.tensor(key)
    if key.endswith("blocks") and data.dim() == 4:  # Of 16 bytes each, and never transposed.
        data, is_transposed = data.flatten(2), False
    elif data.dim() not in (2, 3):
        raise ValueError(f"{place} has shape {list(data.shape)}, but must hold matrices. Fetch it again.")

    weights: Matrices = data.mT if is_transposed else data
    input_format = input_scale = None
    if data.dtype not in FLOAT_DTYPES:
        weights, input_format = _quantized(checkpoint, scheme, module, key, data, is_transposed)
    elif (scales_key := find_key(checkpoint, module, _SCALES)) and not scales_key.endswith(".scale"):
        raise ValueError(
            f"{place} is {data.dtype}, but has the scales of a quantised tensor, {scales_key}. "
            "Save the checkpoint compressed."
        )
    if shape is not None:
        check_shape(place, weights.shape, shape)
    if input_format in STORED_SCALE_FORMATS:
        input_scale = _matrix_scales(checkpoint, module, _INPUT_SCALE, weights.shape)

    bias = None
    if bias_key := find_key(checkpoint, module, _BIAS):
        bias = read_floats(checkpoint, bias_key, weights.shape[:-1])
    elif needs_bias:
        raise checkpoint.missing(module + (".bias" if key.endswith(".weight") else "_bias"))
    return StoredModule(place, weights, input_format, input_scale, bias)


def read_floats(checkpoint: Checkpoint, key: str, shape: Sequence[int] | None = None) -> torch.Tensor:
    tensor = checkpoint.tensor(key)
    if tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{checkpoint.place(key)} is {tensor.dtype}, but must be BF16, FP16 or FP32.")
    if shape is not None:
        check_shape(checkpoint.place(key), tensor.shape, shape)
    return tensor


def check_shape(place: str, found: Sequence[int], implied: Sequence[int]) -> None:
    if list(found) != list(implied):
        raise ValueError(
            f"{place} has shape {list(found)}, but its config implies {list(implied)}. "
            "Use the config that came with these weights."
        )


def _quantized(
    checkpoint: Checkpoint, scheme: Scheme, module: str, key: str, data: torch.Tensor, is_transposed: bool
) -> tuple[QuantizedTensor, str | None]:
    """Also gives the input format."""
    place = checkpoint.place(key)
    checkpoint.check_reached(MODELOPT_FILE)
    if scheme.method is None or data.dtype not in (*FP4_DTYPES, torch.float8_e4m3fn):
        raise ValueError(
            f"{place} is {data.dtype}, but {scheme.source} names no scheme that stores that. "
            "Use the config that came with these weights."
        )
    if (scales_key := find_key(checkpoint, module, _SCALES)) is None:
        raise checkpoint.missing(_usual_scales_key(scheme, module, key))
    scales = checkpoint.tensor(scales_key)
    if is_transposed:
        data, scales = data.mT, scales.mT if scales.dim() == data.dim() else scales

    formats = _choose_formats(scheme, module, data, scales, checkpoint.place(scales_key))
    global_scale = None
    if formats.weights == "nvfp4":
        global_scale = _matrix_scales(checkpoint, module, _GLOBAL_SCALE, data.shape)
        if global_scale is None:
            is_packed = key.endswith("_packed")
            raise checkpoint.missing(f"{module}.weight_global_scale" if is_packed else f"{scales_key}_2")
    if formats.weights == "fp8_block" and scales.numel() == data.shape[:-2].numel():
        scales = scales.reshape(*data.shape[:-2], 1, 1)  # ModelOpt saves a lone block's scale as [].
    try:
        return QuantizedTensor(formats.weights, data, scales, global_scale), formats.inputs
    except (ValueError, TypeError) as error:
        raise ValueError(f"{checkpoint.place(scales_key)} does not fit {key}: {error}") from error


def _usual_scales_key(scheme: Scheme, module: str, key: str) -> str:
    if key.endswith("blocks"):
        return key.removesuffix("blocks") + "scales"
    if scheme.method == "fp8":
        return f"{key}_scale_inv or {module}.scale"
    return f"{module}_weight_scale" if key == module else f"{module}.weight_scale"


def _choose_formats(
    scheme: Scheme, module: str, data: torch.Tensor, scales: torch.Tensor, place: str
) -> Formats:
    *experts, num_rows, row_bytes = data.shape
    if data.dtype in FP4_DTYPES:
        possible = ["mxfp4" if scales.dtype in UE8M0_DTYPES else "nvfp4"]
    else:  # Several fit a small matrix.
        counts = {
            "mxfp8": num_rows * row_bytes // 32 if scales.dtype in UE8M0_DTYPES else None,
            "fp8_tensor": 1,
            "fp8_channel": num_rows,
            "fp8_block": -(-num_rows // 128) * -(-row_bytes // 128),
        }
        count = 1 if scales.numel() == 1 else scales.numel() / max(torch.Size(experts).numel(), 1)
        possible = [format for format, expected in counts.items() if expected == count]
    if (formats := scheme.formats_of(module, possible)) is None:
        raise ValueError(
            f"{place} is {scales.dtype} {list(scales.shape)}, beside weights of {data.dtype} "
            f"{list(data.shape)}, which fits no format that {scheme.source} names. "
            "Use the config that came with these weights."
        )
    return formats


def _matrix_scales(
    checkpoint: Checkpoint, module: str, suffixes: Sequence[str], shape: torch.Size
) -> torch.Tensor | None:
    """One for each matrix, that multiplies on decoding."""
    if (key := find_key(checkpoint, module, suffixes)) is None:
        return None
    scales = read_floats(checkpoint, key).float().squeeze()
    if scales.dim() > 0:
        check_shape(checkpoint.place(key), scales.shape, shape[:-2])
    # compressed-tensors stores the scale that multiplies on encoding.
    return (scales.reciprocal() if key.endswith("global_scale") else scales).expand(shape[:-2])
