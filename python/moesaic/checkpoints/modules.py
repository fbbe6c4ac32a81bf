"""A module's matrices as each convention stores them. Nothing here reads a weight: all are views of files."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import FP4_DTYPES, STORED_SCALE_FORMATS, UE8M0_DTYPES, QuantizedTensor
from moesaic.checkpoints.convert import cut
from moesaic.checkpoints.families import Part
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.integers import TENSOR_NAMES, Integers, StoredIntegers, describe
from moesaic.checkpoints.schemes import MODELOPT_FILE, REQUANTIZE, Formats, Scheme

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# What follows a module's name in the key of each of its tensors. Stacked experts have "_" for the dot.
DATA = (".weight", ".weight_packed", "", "_blocks", "_weight", "_weight.blocks", ".qweight")
_SCALES = (
    *(".weight_scale", ".weight_scale_inv", ".scale", ".scales"),
    *("_weight_scale", "_scale_inv", "_scales", "_weight.scales"),
)
_STACKED_SCALE = "_scale"  # llm-compressor's. Beside a single matrix, it would be the model's own.
_GLOBAL_SCALE = (".weight_scale_2", "_weight_scale_2", ".weight_global_scale")
_INPUT_SCALE = (".input_scale", "_input_scale", ".input_global_scale", ".activation_scale")
_BIAS = (".bias", "_bias")
_OF_INTEGERS = (".weight_shape", *(f".{name}" for name in TENSOR_NAMES))
_SUFFIXES = (*DATA, *_SCALES, _STACKED_SCALE, *_GLOBAL_SCALE, *_INPUT_SCALE, *_BIAS, *_OF_INTEGERS)
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, _SUFFIXES))})$")
_NOT_COMPUTED = (".pre_quant_scale", ".svdquant_lora_a")
_ONLY_WITH_INTEGERS = (".weight_g_idx",)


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


def module_of(key: str) -> str:
    return _SUFFIX.sub("", key)


def find_key(checkpoint: Checkpoint, module: str, suffixes: Sequence[str] = DATA) -> str | None:
    return checkpoint.first_present([module + suffix for suffix in suffixes])


def is_quantized(checkpoint: Checkpoint, key: str) -> bool:
    """Integers without scales, such as a table of tokens, are not."""
    dtype = checkpoint.tensor(key).dtype
    if dtype.is_floating_point or dtype == torch.bool:
        return dtype.itemsize == 1 and dtype != torch.bool
    return dtype.itemsize == 1 or find_key(checkpoint, module_of(key), _SCALES) is not None


def read_module(
    checkpoint: Checkpoint,
    scheme: Scheme,
    module: str,
    shape: Sequence[int] | None,
    *,
    part: Part = Part(),  # noqa: B008
    is_transposed: bool = False,
    needs_bias: bool = False,
    may_reorder: bool = False,
) -> StoredModule:
    """`shape` is what the config implies, counting weights, with N before K. It is that of all the parts.

    With `may_reorder`, integers may come with their inputs in another order, which `in_order_of` matches.
    """
    if (key := find_key(checkpoint, module)) is None:
        raise checkpoint.missing(f"{module}.weight")
    place, data = checkpoint.place(key), checkpoint.tensor(key)
    has_integers = scheme.has_integers and data.dtype in (torch.int32, torch.int8)
    if extra := find_key(checkpoint, module, _NOT_COMPUTED + (() if has_integers else _ONLY_WITH_INTEGERS)):
        raise ValueError(
            f"{checkpoint.place(extra)} belongs to a scheme that the layers do not compute. {REQUANTIZE}."
        )
    if key.endswith("blocks") and data.dim() == 4:  # Of 16 bytes each, and never transposed.
        data, is_transposed = data.flatten(2), False
    elif data.dim() not in (2, 3):
        raise ValueError(f"{place} has shape {list(data.shape)}, but must hold matrices. Fetch it again.")
    is_stacked, is_packed = data.dim() == 3, key.endswith("_packed")
    is_transposed = is_transposed and not is_packed
    data = data.mT if is_transposed else data
    scales_key = find_key(checkpoint, module, (*_SCALES, _STACKED_SCALE) if is_stacked else _SCALES)

    weights: Matrices = data
    input_format = input_scale = None
    reader = _QuantizedReader(checkpoint, scheme, module, key)
    if has_integers:
        if is_transposed:
            raise ValueError(
                f"{place} holds integers with their inputs first, which no layer reads. {REQUANTIZE}."
            )
        reader = reader._replace(
            part=part._replace(is_interleaved=part.is_interleaved and not (is_stacked and is_packed))
        )
        weights, input_format = reader.integers(shape, may_reorder)
    elif data.dtype in FLOAT_DTYPES:
        if scales_key and not scales_key.endswith(".scale"):
            raise ValueError(
                f"{place} is {data.dtype}, but has the scales of a quantised tensor, {scales_key}. "
                "Save the checkpoint compressed, and FP8 experts without llm-compressor's repack_moe."
            )
    elif is_stacked and (is_packed or scales_key == module + _STACKED_SCALE):
        # llm-compressor quantises gate and up apart, and joins each of their tensors, one after the other.
        rows = part._replace(is_interleaved=part.is_interleaved and not is_packed).rows(data.shape[1])
        reader = reader._replace(part=part._replace(is_interleaved=False))
        weights, input_format = reader.weights(data[:, rows], scales_key, is_transposed=False)
    else:
        weights, input_format = reader.weights(data, scales_key, is_transposed=is_transposed)

    num_rows = weights.shape[-2] * part.num_parts if has_integers else data.shape[-2]
    whole_shape = (*data.shape[:-2], num_rows, weights.shape[-1])
    if shape is not None:
        check_shape(place, whole_shape, shape)
    rows = part.rows(whole_shape[-2])
    if reader.part.num_parts < part.num_parts:
        weights = cut(place, weights, rows)
    if input_format in STORED_SCALE_FORMATS:
        input_scale = reader.matrix_scales(_INPUT_SCALE, data.shape)

    bias = None
    if bias_key := find_key(checkpoint, module, _BIAS):
        bias = read_floats(checkpoint, bias_key, whole_shape[:-1])[..., rows]
    elif needs_bias:
        raise checkpoint.missing(module + ("_bias" if is_stacked else ".bias"))
    return StoredModule(place, weights, input_format, input_scale, bias)


def in_order_of(stored: StoredModule, down: StoredModule) -> StoredModule:
    """Gate or up, with its outputs in the order of down's inputs."""
    if not isinstance(down.weights, StoredIntegers) or (order := down.weights.order) is None:
        return stored
    if not isinstance(stored.weights, StoredIntegers):
        raise ValueError(f"{down.place} has a g_idx, but {stored.place} holds no integers. {REQUANTIZE}.")
    bias = None if stored.bias is None else stored.bias[order]
    return stored._replace(weights=stored.weights.with_rows(order), bias=bias)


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


class _QuantizedReader(NamedTuple):
    checkpoint: Checkpoint
    scheme: Scheme
    module: str
    key: str  # Of the codes.
    part: Part = Part()  # Which of the scales to take, where each part has its own.

    def weights(
        self, data: torch.Tensor, scales_key: str | None, *, is_transposed: bool
    ) -> tuple[QuantizedTensor, str | None]:
        """Also gives the input format. `data` has N before K, and the scales are as stored."""
        checkpoint, scheme, module, key, _ = self
        checkpoint.check_reached(MODELOPT_FILE)
        if scheme.method is None or data.dtype not in (*FP4_DTYPES, torch.float8_e4m3fn):
            scheme.formats_of(module, ())  # The config may know the cause.
            raise ValueError(
                f"{checkpoint.place(key)} is {data.dtype}, but {scheme.source} names no scheme that stores "
                "that. Use the config that came with these weights."
            )
        if scales_key is None:
            raise checkpoint.missing(_usual_scales_key(scheme, module, key))
        scales = self._own(checkpoint.tensor(scales_key))
        scales = scales.mT if is_transposed and scales.dim() == data.dim() else scales

        formats = _choose_formats(scheme, module, data, scales, checkpoint.place(scales_key))
        if is_transposed and scheme.method == "modelopt" and formats.weights.startswith("mx"):
            raise ValueError(
                f"{checkpoint.place(key)} has ModelOpt's MX blocks along its outputs, but the layers need "
                f"them along the inputs. {REQUANTIZE}."
            )
        if formats.weights == "fp8_channel" and scales.shape == data.shape[:-2] and data.dim() == 3:
            scales = scales[:, None].expand(data.shape[:-1])
        global_scale = None
        if formats.weights == "nvfp4":
            global_scale = self.matrix_scales(_GLOBAL_SCALE, data.shape)
            if global_scale is None:
                is_packed = key.endswith("_packed")
                raise checkpoint.missing(f"{module}.weight_global_scale" if is_packed else f"{scales_key}_2")
        if formats.weights == "fp8_block" and scales.numel() == data.shape[:-2].numel():
            scales = scales.reshape(*data.shape[:-2], 1, 1)  # ModelOpt saves a lone block's scale as [].
        try:
            return QuantizedTensor(formats.weights, data, scales, global_scale), formats.inputs
        except (ValueError, TypeError) as error:
            raise ValueError(f"{checkpoint.place(scales_key)} does not fit {key}: {error}") from error

    def integers(self, shape: Sequence[int] | None, may_reorder: bool) -> tuple[StoredIntegers, str | None]:
        """Also gives the input format."""
        checkpoint, scheme, module, key, part = self
        keys = {name: f"{module}.{name}" for name in TENSOR_NAMES}
        tensors = {
            name: checkpoint.tensor(each) for name, each in keys.items() if each in checkpoint.shard_names
        }
        k = None if shape is None else shape[-1]
        formats = scheme.integers_of(module, lambda integers: integers.shape_of(tensors, k) is not None)
        if formats is None or formats.integers is None:
            raise ValueError(
                f"{checkpoint.place(key)} fits no format that {scheme.source} names"
                f"{'' if shape is None else f', for weights of shape {list(shape)}'}: it has "
                f"{describe(tensors)}. Use a whole checkpoint, and the config that came with it."
            )
        integers, names = formats.integers, formats.integers.names
        read_floats(checkpoint, keys[names.scales])
        whole = integers.shape_of(tensors, k)
        assert whole is not None
        num_rows, k = whole[-2:]
        order = None
        if (g_idx := tensors.pop(names.g_idx, None)) is not None:
            check_shape(checkpoint.place(keys[names.g_idx]), g_idx.shape[-1:], [k])
            order = _input_order(integers, g_idx, checkpoint.place(keys[names.g_idx]), may_reorder)
        return StoredIntegers(integers, tensors, k, part.rows(num_rows), order), formats.inputs

    def matrix_scales(self, suffixes: Sequence[str], shape: torch.Size) -> torch.Tensor | None:
        """One for each matrix, that multiplies on decoding."""
        if (key := find_key(self.checkpoint, self.module, suffixes)) is None:
            return None
        scales = self._own(read_floats(self.checkpoint, key)).float().squeeze()
        if scales.dim() > 0:
            check_shape(self.checkpoint.place(key), scales.shape, shape[:-2])
        # compressed-tensors stores the scale that multiplies on encoding.
        return (scales.reciprocal() if key.endswith("global_scale") else scales).expand(shape[:-2])

    def _own(self, scales: torch.Tensor) -> torch.Tensor:
        is_divided = scales.dim() > 1 and scales.shape[1] % self.part.num_parts == 0
        return scales[:, self.part.rows(scales.shape[1])] if is_divided else scales


def _input_order(
    integers: Integers, g_idx: torch.Tensor, place: str, may_reorder: bool
) -> torch.Tensor | None:
    is_unread = g_idx.stride(-1) == 0  # An outline of files on the hub has no values.
    try:
        order = None if is_unread else integers.input_order(g_idx)
    except ValueError as error:
        raise ValueError(
            f"Cannot load {place}: {error} Use the config that came with these weights."
        ) from error
    is_reordered = integers.may_reorder if is_unread else order is not None
    if is_reordered and not (may_reorder and g_idx.dim() == 1):
        raise ValueError(
            f"{place} reorders the inputs (desc_act or actorder), which can be folded in only for a routed "
            f"expert's down projection. {REQUANTIZE}."
        )
    return order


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
        if experts and list(scales.shape) == experts:  # ModelOpt takes each expert of a stack for a channel.
            possible.append("fp8_channel")
    if (formats := scheme.formats_of(module, possible)) is None:
        raise ValueError(
            f"{place} is {scales.dtype} {list(scales.shape)}, beside weights of {data.dtype} "
            f"{list(data.shape)}, which fits no format that {scheme.source} names. "
            "Use the config that came with these weights."
        )
    return formats
