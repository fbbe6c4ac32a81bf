"""What vLLM's own quantisation methods load.

Such a method is a layer's `source`. It makes the parameters and vLLM fills them, shard by shard. We read them
before it could merge any scales. Sources are known by their exact class, since a subclass may mean anything.

Importing this needs no vLLM, so that `moesaic inspect` can read its tables.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from moesaic.integrations.core import conventions
from moesaic.integrations.core.conventions import COMPRESSED, PLAIN_NAMES, Convention

# Asking one of these for a layer's method a second time does no harm.
KNOWN_CONFIGS = (
    "NoneType",
    "AutoAWQConfig",
    "AutoGPTQConfig",
    "CompressedTensorsConfig",
    "DeepseekV4FP8Config",
    "Fp8Config",
    "GptOssMxfp4Config",
    "INCConfig",
    "ModelOptFp8Config",
    "ModelOptMixedPrecisionConfig",
    "ModelOptMxFp8Config",
    "ModelOptNvFp4Config",
    "Mxfp4Config",
)

# ModelOpt's algorithms, by vLLM's keys for the weights and the inputs.
_MODELOPT_LINEAR = {
    ("kNvfp4Static", "kNvfp4Dynamic"): "nvfp4",
    ("kNvfp4Static", None): "w4a16_nvfp4",
    ("kFp8StaticTensorSym", "kFp8StaticTensorSym"): "fp8",
    ("kFp8StaticChannelSym", "kFp8DynamicTokenSym"): "fp8_per_channel_per_token",
    ("kFp8StaticTokenSym", "kFp8DynamicTokenSym"): "fp8_per_channel_per_token",  # In 0.35.
    ("kFp8Static128BlockSym", "kFp8Dynamic128Sym"): "fp8_block_scales",
    ("kMxfp8Static", "kMxfp8Dynamic"): "mxfp8",
}


@functools.cache
def modelopt_linear_conventions() -> dict[tuple[Any, Any], Convention | None]:
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    return {
        (getattr(keys, weights), inputs and getattr(keys, inputs)): conventions.modelopt(algorithm)
        for (weights, inputs), algorithm in _MODELOPT_LINEAR.items()
    }


class Source(NamedTuple):
    """One of vLLM's methods that we read."""

    read: Callable[[Any, Any, Any], Convention | None]  # Takes the method, the layer and the model's config.
    # The formats that vLLM gives it and `read` accepts, by the checkpoint's producer. None is any.
    formats: dict[str | None, Collection[str]]
    input_formats: Collection[str | None] | None = None  # Where vLLM chooses by them too.
    has_biases: bool = False  # These two are whether we read such experts from it.
    interleaves: bool = False


def _read_plain(source: Any, layer: Any, hf_config: Any) -> Convention | None:
    return conventions.plain(layer.params_dtype)


def _read_fp8(source: Any, layer: Any, hf_config: Any) -> Convention | None:
    return conventions.fp8(source.quant_config, hf_config)


def _read_mxfp4(source: Any, layer: Any, hf_config: Any) -> Convention:
    return conventions.mxfp4(hf_config)


def _read_modelopt_nvfp4(source: Any, *_: Any) -> Convention | None:
    if source.quant_config.group_size != 16:
        return None
    return conventions.modelopt("w4a16_nvfp4" if source.use_a16 or source.per_token_activation else "nvfp4")


def _read_modelopt_fp8(source: Any, *_: Any) -> Convention | None:
    return conventions.modelopt("fp8") if source.quant_config.quant_method == "FP8" else None


def _read_modelopt_linear(source: Any, *_: Any) -> Convention | None:
    if source.ctx.group_size not in (None, 16):
        return None
    return modelopt_linear_conventions().get((source.spec.weight, source.spec.activation))


def _read_compressed_nvfp4(source: Any, *_: Any) -> Convention:
    return Convention(COMPRESSED, "nvfp4", None if source.use_a16 or source.per_token_activation else "nvfp4")


def _read_compressed(source: Any, layer: Any, hf_config: Any) -> Convention | None:
    return conventions.compressed(layer.quant_config.get_scheme_dict(layer, stored_name(layer)))


MODELOPT_MIXED = "modelopt by layer"
_FP8_FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block")

_INTEGERS = Source(
    lambda source, *_: source.convention,
    dict.fromkeys(("awq", "gptq", "auto-round", COMPRESSED), ("int4", "int8")),
)

EXPERT_SOURCES = {
    "IntegerExpertsSource": _INTEGERS,
    "UnquantizedFusedMoEMethod": Source(_read_plain, {None: PLAIN_NAMES}, has_biases=True, interleaves=True),
    "Fp8MoEMethod": Source(
        _read_fp8, {"fp8": ["fp8_block", "fp8_tensor"], MODELOPT_MIXED: ["fp8_block"]}, has_biases=True
    ),
    "GptOssMxfp4MoEMethod": Source(_read_mxfp4, {"mxfp4": ["mxfp4"]}, has_biases=True, interleaves=True),
    "Mxfp4MoEMethod": Source(_read_mxfp4, {"fp8": ["mxfp4"]}, has_biases=True),
    "ModelOptNvFp4FusedMoE": Source(_read_modelopt_nvfp4, {"modelopt": ["nvfp4"], "fp8": ["nvfp4"]}),
    "ModelOptFp8MoEMethod": Source(_read_modelopt_fp8, {"modelopt": ["fp8_tensor"]}),
    "ModelOptMxFp8FusedMoE": Source(
        lambda *_: conventions.modelopt("mxfp8"), {"modelopt": ["mxfp8"], "mxfp8": ["mxfp8"]}
    ),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Source(_read_compressed_nvfp4, {COMPRESSED: ["nvfp4"]}),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Source(_read_compressed, {COMPRESSED: ["mxfp4"]}, ["mxfp4"]),
    "PackedMxfp4MoEMethod": Source(_read_compressed, {COMPRESSED: ["mxfp4"]}, [None]),
    "CompressedTensorsW8A8Mxfp8MoEMethod": Source(_read_compressed, {COMPRESSED: ["mxfp8"]}),
    "CompressedTensorsW8A8Fp8MoEMethod": Source(_read_compressed, {COMPRESSED: _FP8_FORMATS}, _FP8_FORMATS),
}

LINEAR_SOURCES = {
    "IntegerLinearSource": _INTEGERS,
    "UnquantizedLinearMethod": Source(_read_plain, {None: PLAIN_NAMES}),
    "Fp8LinearMethod": Source(_read_fp8, {"fp8": ["fp8_block", "fp8_tensor"]}),
    "ModelOptLinearMethod": Source(
        _read_modelopt_linear, {"modelopt": ["nvfp4", "mxfp8", *_FP8_FORMATS], "mxfp8": ["mxfp8"]}
    ),
    "CompressedTensorsW4A4Fp4": Source(_read_compressed, {COMPRESSED: ["nvfp4"]}),
    "CompressedTensorsW4A4Mxfp4": Source(_read_compressed, {COMPRESSED: ["mxfp4"]}, ["mxfp4", None]),
    "CompressedTensorsW8A8Mxfp8": Source(_read_compressed, {COMPRESSED: ["mxfp8"]}),
    "CompressedTensorsW8A8Fp8": Source(_read_compressed, {COMPRESSED: _FP8_FORMATS}, _FP8_FORMATS),
    "CompressedTensorsW8A16Fp8": Source(_read_compressed, {COMPRESSED: _FP8_FORMATS}, [None]),
}


def experts_convention(source: Any, layer: Any, hf_config: Any) -> Convention | None:
    """None for one that we do not have."""
    known = EXPERT_SOURCES.get(type(source).__name__)
    return None if known is None else known.read(source, layer, hf_config)


def linear_convention(source: Any, layer: Any, hf_config: Any) -> Convention | None:
    """None for one that we do not have."""
    known = LINEAR_SOURCES.get(source_name(source, layer))
    return None if known is None else known.read(source, layer, hf_config)


def source_name(source: Any, layer: Any) -> str:
    """compressed-tensors has one linear method for all formats, and keeps the rest on the layer."""
    name = type(source).__name__
    return type(layer.scheme).__name__ if name == "CompressedTensorsLinearMethod" else name


def stored_name(layer: Any) -> str:
    """Of a linear layer, or of one of an expert layer's matrices."""
    return (
        f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}" if hasattr(layer, "moe_config") else layer.prefix
    )
