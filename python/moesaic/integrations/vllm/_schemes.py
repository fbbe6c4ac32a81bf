"""What vLLM's own quantisation methods load: which format, and under which names.

Such a method is a layer's `source`. It makes the parameters and vLLM fills them, shard by shard. We read them
before it could merge any scales. Sources are known by their exact class, since a subclass may mean anything.

Importing this needs no vLLM, so that `moesaic inspect` can read its tables.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from moesaic._config import PLAIN_FORMATS
from moesaic._json import Fields
from moesaic._quantized import QuantizedTensor, cut_multiple
from moesaic._weights import Matrices
from moesaic.checkpoints.files import CONFIG_FILE
from moesaic.checkpoints.schemes import fp8_block_inputs

FP8_BLOCK = cut_multiple("fp8_block")

# Asking one of these for a layer's method a second time does no harm.
KNOWN_CONFIGS = (
    "NoneType",
    "CompressedTensorsConfig",
    "DeepseekV4FP8Config",
    "Fp8Config",
    "GptOssMxfp4Config",
    "ModelOptFp8Config",
    "ModelOptMixedPrecisionConfig",
    "ModelOptMxFp8Config",
    "ModelOptNvFp4Config",
    "Mxfp4Config",
)


class Scheme(NamedTuple):
    """An expert layer has each parameter twice, with w13_ and w2_ before its name."""

    format: str
    input_format: str | None = None  # The checkpoint's own.
    data: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    input_scale: str | None = None
    has_reciprocals: bool = False  # Whether the last two divide on decoding.

    @property
    def is_plain(self) -> bool:
        return self.format in PLAIN_FORMATS.values()

    def knows(self, name: str) -> bool:
        """Whether we read a parameter, or may do without it, as 16-bit inputs do without input scales."""
        known = self.data, self.scales, self.global_scale, "bias", "input_scale", "input_global_scale"
        return name.removeprefix("w13_").removeprefix("w2_") in known

    def matrices(
        self, layer: Any, prefix: str = "", rows: slice = slice(None), part: slice = slice(None)
    ) -> Matrices:
        """Views. `rows` cuts what there is one of for each row, and `part` what each fused matrix has."""
        data: torch.Tensor = getattr(layer, prefix + self.data).data[..., rows, :]
        if self.is_plain:
            return data
        scales = getattr(layer, prefix + self.scales).data
        if self.format == "fp8_tensor":
            return QuantizedTensor(self.format, data, scales[..., part])
        if self.format == "fp8_block" and rows.stop is not None:
            rows = slice(rows.start // FP8_BLOCK, rows.stop // FP8_BLOCK)
        scales = scales[:, rows] if data.dim() == 3 else scales[rows]
        if self.global_scale is None:
            return QuantizedTensor(self.format, data, scales)
        global_scales = self._multipliers(layer, prefix + self.global_scale)
        return QuantizedTensor(self.format, data, scales, global_scales[..., part])

    def input_scales(self, layer: Any, prefix: str = "") -> torch.Tensor:
        """Checked here, since callers merge them, which would hide a bad one or its place."""
        name = f"{prefix}{self.input_scale}"
        scales = self._multipliers(layer, name)
        if places := (~(scales.isfinite() & (scales > 0))).nonzero().tolist():
            value = getattr(layer, name).data[tuple(places[0])].item()
            raise ValueError(
                f"{name} of {'local expert' if prefix else 'part'} {places[0][0]} is "
                f"{'missing or NaN' if math.isnan(value) else value}, but must be positive and finite. "
                "MOESAIC_VLLM_INPUT_FORMAT=none needs no input scales."
            )
        return scales

    def _multipliers(self, layer: Any, name: str) -> torch.Tensor:
        values: torch.Tensor = getattr(layer, name).data.float()
        return values.reciprocal() if self.has_reciprocals else values


_MODELOPT_NVFP4 = Scheme("nvfp4", "nvfp4", global_scale="weight_scale_2", input_scale="input_scale")
_COMPRESSED_NVFP4 = Scheme(
    "nvfp4",
    "nvfp4",
    data="weight_packed",
    global_scale="weight_global_scale",
    input_scale="input_global_scale",
    has_reciprocals=True,
)
_STATIC_FP8 = Scheme("fp8_tensor", "fp8_tensor", input_scale="input_scale")
_MXFP8 = Scheme("mxfp8", "mxfp8")
# By vLLM's keys for the weights and the inputs.
_MODELOPT_LINEAR = {
    ("kNvfp4Static", "kNvfp4Dynamic"): _MODELOPT_NVFP4,
    ("kNvfp4Static", None): _MODELOPT_NVFP4._replace(input_format=None, input_scale=None),
    ("kFp8StaticTensorSym", "kFp8StaticTensorSym"): _STATIC_FP8,
    ("kFp8StaticChannelSym", "kFp8DynamicTokenSym"): Scheme("fp8_channel", "fp8_channel"),
    ("kFp8StaticTokenSym", "kFp8DynamicTokenSym"): Scheme("fp8_channel", "fp8_channel"),  # In 0.35.
    ("kFp8Static128BlockSym", "kFp8Dynamic128Sym"): Scheme("fp8_block", "fp8_block"),
    ("kMxfp8Static", "kMxfp8Dynamic"): _MXFP8,
}


@functools.cache
def modelopt_linear_schemes() -> dict[tuple[Any, Any], Scheme]:
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    return {
        (getattr(keys, weights), inputs and getattr(keys, inputs)): scheme
        for (weights, inputs), scheme in _MODELOPT_LINEAR.items()
    }


class Source(NamedTuple):
    """One of vLLM's methods that we read."""

    read: Callable[[Any, Any, Any], Scheme | None]  # Takes the method, the layer and the model's config.
    # The formats that vLLM gives it and `read` accepts, by the checkpoint's convention. None is any.
    formats: dict[str | None, Collection[str]]
    input_formats: Collection[str | None] | None = None  # Where vLLM chooses by them too.
    has_biases: bool = False  # These two are whether we read such experts from it.
    interleaves: bool = False


def _read_plain(source: Any, layer: Any, hf_config: Any) -> Scheme | None:
    return Scheme(PLAIN_FORMATS[layer.params_dtype]) if layer.params_dtype in PLAIN_FORMATS else None


def _read_fp8(source: Any, layer: Any, hf_config: Any) -> Scheme | None:
    config = source.quant_config
    if config.weight_block_size is None:
        return _STATIC_FP8 if config.activation_scheme == "static" else Scheme("fp8_tensor", "fp8_channel")
    if list(config.weight_block_size) != [FP8_BLOCK, FP8_BLOCK]:
        return None
    return Scheme("fp8_block", fp8_block_inputs(_settings_of(hf_config)), scales="weight_scale_inv")


def _read_mxfp4(source: Any, layer: Any, hf_config: Any) -> Scheme:
    is_beside_fp8 = (settings := _settings_of(hf_config)).name("quant_method").endswith("fp8")
    return Scheme("mxfp4", fp8_block_inputs(settings) if is_beside_fp8 else None)  # As in DeepSeek-V4.


def _read_modelopt_nvfp4(source: Any, *_: Any) -> Scheme | None:
    if source.quant_config.group_size != 16:
        return None
    return _nvfp4(_MODELOPT_NVFP4, source.use_a16 or source.per_token_activation)


def _read_modelopt_linear(source: Any, *_: Any) -> Scheme | None:
    if source.ctx.group_size not in (None, 16):
        return None
    return modelopt_linear_schemes().get((source.spec.weight, source.spec.activation))


def _read_mx_experts(format: str, source: Any, layer: Any, hf_config: Any) -> Scheme:
    return _compressed_mx(format, layer, f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}")


def _read_fp8_weights(source: Any, layer: Any, hf_config: Any) -> Scheme | None:
    scheme = _compressed_fp8(layer.scheme.weight_quant, False)
    return scheme and scheme._replace(input_format=None)


_COMPRESSED, MODELOPT_MIXED = "compressed-tensors", "modelopt by layer"
_FP8_FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block")
_read_mxfp4_experts = functools.partial(_read_mx_experts, "mxfp4")

EXPERT_SOURCES = {
    "UnquantizedFusedMoEMethod": Source(
        _read_plain, {None: PLAIN_FORMATS.values()}, has_biases=True, interleaves=True
    ),
    "Fp8MoEMethod": Source(
        _read_fp8, {"fp8": ["fp8_block", "fp8_tensor"], MODELOPT_MIXED: ["fp8_block"]}, has_biases=True
    ),
    "GptOssMxfp4MoEMethod": Source(
        lambda *_: Scheme("mxfp4"), {"mxfp4": ["mxfp4"]}, has_biases=True, interleaves=True
    ),
    "Mxfp4MoEMethod": Source(_read_mxfp4, {"fp8": ["mxfp4"]}, has_biases=True),
    "ModelOptNvFp4FusedMoE": Source(_read_modelopt_nvfp4, {"modelopt": ["nvfp4"], "fp8": ["nvfp4"]}),
    "ModelOptFp8MoEMethod": Source(
        lambda source, *_: _STATIC_FP8 if source.quant_config.quant_method == "FP8" else None,
        {"modelopt": ["fp8_tensor"]},
    ),
    "ModelOptMxFp8FusedMoE": Source(lambda *_: _MXFP8, {"modelopt": ["mxfp8"], "mxfp8": ["mxfp8"]}),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Source(
        lambda source, *_: _nvfp4(_COMPRESSED_NVFP4, source.use_a16 or source.per_token_activation),
        {_COMPRESSED: ["nvfp4"]},
    ),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Source(_read_mxfp4_experts, {_COMPRESSED: ["mxfp4"]}, ["mxfp4"]),
    "PackedMxfp4MoEMethod": Source(_read_mxfp4_experts, {_COMPRESSED: ["mxfp4"]}, [None]),
    "CompressedTensorsW8A8Mxfp8MoEMethod": Source(
        functools.partial(_read_mx_experts, "mxfp8"), {_COMPRESSED: ["mxfp8"]}
    ),
    "CompressedTensorsW8A8Fp8MoEMethod": Source(
        lambda source, *_: _compressed_fp8(source.weight_quant, source.static_input_scales),
        {_COMPRESSED: _FP8_FORMATS},
        _FP8_FORMATS,
    ),
}

LINEAR_SOURCES = {
    "UnquantizedLinearMethod": Source(_read_plain, {None: PLAIN_FORMATS.values()}),
    "Fp8LinearMethod": Source(_read_fp8, {"fp8": ["fp8_block", "fp8_tensor"]}),
    "ModelOptLinearMethod": Source(
        _read_modelopt_linear,
        {"modelopt": {scheme.format for scheme in _MODELOPT_LINEAR.values()}, "mxfp8": ["mxfp8"]},
    ),
    "CompressedTensorsW4A4Fp4": Source(
        lambda _, layer, __: _nvfp4(_COMPRESSED_NVFP4, layer.scheme.use_a16), {_COMPRESSED: ["nvfp4"]}
    ),
    "CompressedTensorsW4A4Mxfp4": Source(
        lambda _, layer, __: _compressed_mx("mxfp4", layer, layer.prefix),
        {_COMPRESSED: ["mxfp4"]},
        ["mxfp4", None],
    ),
    "CompressedTensorsW8A8Mxfp8": Source(
        lambda _, layer, __: _compressed_mx("mxfp8", layer, layer.prefix), {_COMPRESSED: ["mxfp8"]}
    ),
    "CompressedTensorsW8A8Fp8": Source(
        lambda _, layer, __: _compressed_fp8(layer.scheme.weight_quant, layer.scheme.is_static_input_scheme),
        {_COMPRESSED: _FP8_FORMATS},
        _FP8_FORMATS,
    ),
    "CompressedTensorsW8A16Fp8": Source(_read_fp8_weights, {_COMPRESSED: _FP8_FORMATS}, [None]),
}


def experts_scheme(source: Any, layer: Any, hf_config: Any) -> Scheme | None:
    """None for one that we do not have."""
    known = EXPERT_SOURCES.get(type(source).__name__)
    return None if known is None else known.read(source, layer, hf_config)


def linear_scheme(source: Any, layer: Any, hf_config: Any) -> Scheme | None:
    """None for one that we do not have."""
    known = LINEAR_SOURCES.get(source_name(source, layer))
    return None if known is None else known.read(source, layer, hf_config)


def source_name(source: Any, layer: Any) -> str:
    """compressed-tensors has one linear method for all formats, and keeps the rest on the layer."""
    name = type(source).__name__
    return type(layer.scheme).__name__ if name == "CompressedTensorsLinearMethod" else name


def _nvfp4(scheme: Scheme, lacks_input_scales: bool) -> Scheme:
    return scheme._replace(input_format=None, input_scale=None) if lacks_input_scales else scheme


def _settings_of(hf_config: Any) -> Fields:
    return Fields(getattr(hf_config, "quantization_config", None) or {}, CONFIG_FILE)


def _compressed_fp8(weights: Any, has_static_inputs: bool) -> Scheme | None:
    if weights.strategy == "block":
        is_ours = list(weights.block_structure) == [FP8_BLOCK, FP8_BLOCK]
        return Scheme("fp8_block", "fp8_block") if is_ours else None
    if weights.strategy not in ("tensor", "channel"):
        return None
    format = "fp8_tensor" if weights.strategy == "tensor" else "fp8_channel"
    return _STATIC_FP8._replace(format=format) if has_static_inputs else Scheme(format, "fp8_channel")


def _compressed_mx(format: str, layer: Any, name: str) -> Scheme:
    rounds_inputs = layer.quant_config.get_scheme_dict(layer, name).get("input_activations") is not None
    data = "weight_packed" if format == "mxfp4" else "weight"
    return Scheme(format, format if rounds_inputs else None, data)
