"""The tensors in which a checkpoint's producer stores a format, as an engine's layer holds them.

Both engines keep a checkpoint's names. An expert layer has each tensor twice, with w13_ and w2_ before its
name, and fused matrices lie one after the other.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moesaic._files.json import Fields
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import PLAIN_DTYPES
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import STORED_SCALE_FORMATS, QuantizedTensor, cut_multiple, scale_block
from moesaic.checkpoints.files import CONFIG_FILE
from moesaic.checkpoints.integers import Integers
from moesaic.checkpoints.schemes import (
    INTEGER_METHODS,
    MODELOPT_ALGORITHMS,
    Formats,
    ct_formats,
    fp8_block_inputs,
)

COMPRESSED = "compressed-tensors"
FP8_BLOCK, MX_BLOCK = cut_multiple("fp8_block"), cut_multiple("mxfp4")
PLAIN_NAMES = tuple(PLAIN_FORMATS.values())


class Stored(NamedTuple):
    """One of a matrix's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # What one entry stands for: "weight", a "group" of a row, a "block", a row's "channel", or a "tensor".
    unit: str
    rows_per_entry: int = 1  # Where a word holds integers of several rows.
    is_transposed: bool = False


class Convention(NamedTuple):
    producer: str | None  # A checkpoint's quant_method. None for plain weights.
    format: str
    input_format: str | None = None  # The checkpoint's own.
    integers: Integers | None = None

    @property
    def is_plain(self) -> bool:
        return self.producer is None

    @property
    def data(self) -> str:
        if self.integers:
            return self.integers.names.codes
        return "weight_packed" if self.producer == COMPRESSED and self.format.endswith("4") else "weight"

    @property
    def scales(self) -> str:
        has_blocks = self.producer == "fp8" and self.format != "fp8_tensor"
        return "weight_scale_inv" if has_blocks else "weight_scale"

    @property
    def global_scale(self) -> str:
        return "weight_global_scale" if self.producer == COMPRESSED else "weight_scale_2"

    @property
    def input_scale(self) -> str:
        return "input_global_scale" if self._has_reciprocals else "input_scale"

    @property
    def _has_reciprocals(self) -> bool:
        """Whether the global scale and the input scale divide on decoding."""
        return self.producer == COMPRESSED and self.format == "nvfp4"

    @property
    def unused(self) -> tuple[str, ...]:
        """Tensors that a checkpoint may hold, for which the loaders want a place."""
        if self.integers:
            return self.integers.names.g_idx, *["weight_shape"] * (self.producer == COMPRESSED)
        return (self.input_scale,) if self.producer == "modelopt" and self.input_format is None else ()

    def knows(self, name: str) -> bool:
        """Whether we read a tensor, or may do without it, as 16-bit inputs do without input scales."""
        known = *self.tensors(FP8_BLOCK, FP8_BLOCK, 1), "bias", "weight_bias", self.input_scale
        return name.removeprefix("w13_").removeprefix("w2_") in known

    def tensors(self, num_rows: int, num_columns: int, num_parts: int) -> dict[str, Stored]:
        """Of a matrix that is fused from some parts."""
        if self.integers:
            return _integer_tensors(self.integers, num_rows, num_columns)
        format, for_each_part = self.format, Stored((num_parts,), torch.float32, "tensor")
        if self.is_plain:
            return {self.data: Stored((num_rows, num_columns), PLAIN_DTYPES[format], "weight")}
        if format.endswith("fp4"):
            data = Stored((num_rows, num_columns // 2), torch.uint8, "weight")
        else:
            data = Stored((num_rows, num_columns), torch.float8_e4m3fn, "weight")
        rows, columns = scale_block(format)
        if rows is None:
            scales = for_each_part
        elif columns is None:
            scales = Stored((num_rows, 1), torch.float32, "channel")
        elif rows > 1:
            scales = Stored((-(-num_rows // rows), -(-num_columns // columns)), torch.float32, "block")
        else:
            dtype = torch.float8_e4m3fn if format == "nvfp4" else torch.uint8
            scales = Stored((num_rows, num_columns // columns), dtype, "group")
        tensors = {self.data: data, self.scales: scales}
        if format == "nvfp4":
            tensors[self.global_scale] = for_each_part
        if self.input_format in STORED_SCALE_FORMATS:
            tensors[self.input_scale] = for_each_part
        return tensors

    def matrices(
        self, layer: Any, prefix: str = "", rows: slice = slice(None), part: slice = slice(None)
    ) -> Matrices:
        """Views. `rows` cuts what there is one of for each row, and `part` what each fused matrix has."""
        if self.integers:
            tensors = {
                name: getattr(layer, prefix + name).data for name in self.tensors(FP8_BLOCK, FP8_BLOCK, 1)
            }
            return self.integers.unpack(tensors)._map(lambda member: member[..., rows, :])
        data: torch.Tensor = getattr(layer, prefix + self.data).data[..., rows, :]
        if self.is_plain:
            return data
        scales = getattr(layer, prefix + self.scales).data
        if self.format == "fp8_tensor":
            return QuantizedTensor(self.format, data, scales[..., part])
        if self.format == "fp8_block" and rows.stop is not None:
            rows = slice(rows.start // FP8_BLOCK, rows.stop // FP8_BLOCK)
        scales = scales[:, rows] if data.dim() == 3 else scales[rows]
        if self.format != "nvfp4":
            return QuantizedTensor(self.format, data, scales)
        global_scales = self._multipliers(layer, prefix + self.global_scale)
        return QuantizedTensor(self.format, data, scales, global_scales[..., part])

    def cut_objection(self, part_sizes: Sequence[int], num_columns: int) -> str | None:
        """To a rank's share of a matrix of integers, which must be whole words and whole groups."""
        if self.integers is None:
            return None
        per_word = 32 // self.integers.bits
        if num_columns % (multiple := self.integers.group_size or per_word):
            return (
                f"a rank's rows have {num_columns} weights, but these integers need a multiple of {multiple}"
            )
        if any(size % per_word for size in part_sizes):
            return f"its parts have {list(part_sizes)} rows, which splits words of {per_word}"
        return None

    def input_scales(self, layer: Any, switch: str, prefix: str = "") -> torch.Tensor:
        """Checked here, since callers merge them, which would hide a bad one or its place."""
        name = prefix + self.input_scale
        scales = self._multipliers(layer, name)
        if places := (~(scales.isfinite() & (scales > 0))).nonzero().tolist():
            value = getattr(layer, name).data[tuple(places[0])].item()
            raise ValueError(
                f"{name} of {'local expert' if prefix else 'part'} {places[0][0]} is "
                f"{'missing or NaN' if math.isnan(value) else value}, but must be positive and finite. "
                f"{switch}_INPUT_FORMAT=none needs no input scales."
            )
        return scales

    def _multipliers(self, layer: Any, name: str) -> torch.Tensor:
        values: torch.Tensor = getattr(layer, name).data.float()
        return values.reciprocal() if self._has_reciprocals else values


def _integer_tensors(integers: Integers, num_rows: int, num_columns: int) -> dict[str, Stored]:
    names, per_word = integers.names, 32 // integers.bits
    unit, num_groups = (
        ("group", -(-num_columns // integers.group_size)) if integers.group_size else ("channel", 1)
    )

    def stored(columns: int, dtype: torch.dtype, unit: str, rows_per_entry: int = 1) -> Stored:
        shape = num_rows // rows_per_entry, columns
        return Stored(
            shape[::-1] if names.is_transposed else shape, dtype, unit, rows_per_entry, names.is_transposed
        )

    if integers.convention == "awq":
        tensors = {names.codes: stored(num_columns, torch.int32, "weight", per_word)}
    else:
        tensors = {names.codes: stored(num_columns // per_word, torch.int32, "weight")}
    tensors[names.scales] = stored(num_groups, torch.float32, unit)  # Which holds either kind of 16 bits.
    if names.is_transposed or not integers.is_symmetric:
        tensors[names.zeros] = stored(num_groups, torch.int32, unit, per_word)
    return tensors


# Each of these gives None for what we lack.


def plain(dtype: torch.dtype) -> Convention | None:
    return Convention(None, PLAIN_FORMATS[dtype]) if dtype in PLAIN_FORMATS else None


def modelopt(algorithm: str) -> Convention | None:
    formats = MODELOPT_ALGORITHMS.get(algorithm.lower())
    return formats and Convention("modelopt", *formats)


def fp8(config: Any, hf_config: Any) -> Convention | None:
    """`config` is either engine's Fp8Config."""
    if config.weight_block_size is None:
        is_static = config.activation_scheme == "static"
        return Convention("fp8", "fp8_tensor", "fp8_tensor" if is_static else "fp8_channel")
    if list(config.weight_block_size) != [FP8_BLOCK, FP8_BLOCK]:
        return None
    return Convention("fp8", "fp8_block", fp8_block_inputs(settings_of(hf_config)))


def mxfp4(hf_config: Any) -> Convention:
    is_beside_fp8 = (settings := settings_of(hf_config)).name("quant_method").endswith("fp8")
    return Convention("mxfp4", "mxfp4", fp8_block_inputs(settings) if is_beside_fp8 else None)  # DeepSeek-V4.


def compressed(scheme: dict[str, Any]) -> Convention | None:
    """`scheme` is what either engine's `get_scheme_dict` gives for a layer."""
    arguments = {key: scheme.get(key) for key in ("weights", "input_activations")}
    group = {key: each and each.model_dump(mode="json") for key, each in arguments.items()}
    try:
        formats = ct_formats(Fields(group, CONFIG_FILE), scheme.get("format") or "")
    except ValueError:
        return None
    if formats.integers and group["input_activations"] and not formats.inputs:
        return None  # The engines multiply integers by integers on tensor cores that we do not use.
    return _if_read(COMPRESSED, formats)


def integers(method: str, settings: dict[str, Any]) -> Convention | None:
    """`settings` are the checkpoint's, with those of one layer laid over them."""
    own = {
        key: value
        for key, value in settings.items()
        if key not in ("dynamic", "extra_config", "quant_method")
    }
    try:
        (formats,) = INTEGER_METHODS[method](Fields(own, CONFIG_FILE)).defaults
    except ValueError:
        return None
    return _if_read(method, formats) if isinstance(formats, Formats) else None


def is_read(integers: Integers) -> bool:
    return integers.convention in ("awq", "gptq", "gptq_v2", "packed") and not integers.may_reorder


def _if_read(producer: str, formats: Formats) -> Convention | None:
    return Convention(producer, *formats) if formats.integers is None or is_read(formats.integers) else None


def settings_of(hf_config: Any) -> Fields:
    return Fields(getattr(hf_config, "quantization_config", None) or {}, CONFIG_FILE)
