"""Our linear layer, as the method of one of vLLM's."""

import itertools
from typing import Any

import torch
from vllm.model_executor.kernels.linear.cute_dsl.skinny_gemm_plans import get_skinny_gemm_plan
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from moesaic._config import LinearConfig
from moesaic._experts import STORED_SCALE_FORMATS
from moesaic._linear import Linear
from moesaic._plan import supports
from moesaic._quantized import quantize
from moesaic._weights import Matrices
from moesaic.integrations.vllm._engine import Engine
from moesaic.integrations.vllm._objections import PROJECTIONS, why_linear_is_slower
from moesaic.integrations.vllm._parameters import SourceParameters
from moesaic.integrations.vllm._schemes import FP8_BLOCK, Scheme, linear_scheme, source_name
from moesaic.integrations.vllm._summary import Formats

_LAYER_CLASSES = {
    *("ColumnParallelLinear", "MergedColumnParallelLinear", "QKVParallelLinear"),
    *("RowParallelLinear", "ReplicatedLinear"),
}
_ENCODERS = ("visual", "vision", "audio", "encoder", "projector")
_WHOLE_MATRIX_SCALES = ("nvfp4", "fp8_tensor")  # In these formats, fused matrices stay apart.


def is_projection(layer: Any, is_plain: bool) -> bool:
    """Whether it is one of the language model's, which does nothing with it but call it."""
    class_name = type(layer).__name__
    # That one has a kernel of its own for BF16 weights.
    is_known = class_name in _LAYER_CLASSES or (
        class_name == "DeepSeekV2FusedQkvAProjLinear" and not is_plain
    )
    is_in_encoder = any(word in layer.prefix for word in _ENCODERS)
    return is_known and layer.prefix.rpartition(".")[2] in PROJECTIONS and not is_in_encoder


def can_implement(engine: Engine, layer: Any, source: Any) -> tuple[bool, str | None]:
    """Whether a layer that `source` would load can be ours. If not, the reason."""
    if (scheme := linear_scheme(source, layer, engine.model_config.hf_config)) is None:
        return False, f"we lack the format that {source_name(source, layer)} loads here"
    formats, part_sizes = _formats(engine, scheme), layer.output_partition_sizes
    out_features, in_features = _shape(layer)
    if scheme.format == "fp8_block" and any(size % FP8_BLOCK for size in part_sizes[:-1]):
        return False, f"its parts have {part_sizes} rows, which splits blocks of {FP8_BLOCK}"
    if engine.generation and not formats.is_converted:
        slower = _why_slower(layer, scheme)
        if slower and (reason := engine.slower(slower)):
            return False, reason
    return supports(
        format=formats.format,
        input_format=formats.input_format,
        in_features=in_features,
        out_features=out_features,
        num_tokens=engine.config.scheduler_config.max_num_batched_tokens,
        dtype=layer.params_dtype,
        gpu=engine.gpu,
    )


def new_method(engine: Engine, layer: Any, source: Any) -> "MoesaicLinearMethod | MoesaicPlainLinearMethod":
    """For a layer that `can_implement` accepts."""
    scheme = linear_scheme(source, layer, engine.model_config.hf_config)
    assert scheme is not None
    if scheme.is_plain and not engine.settings.dense_format:
        return MoesaicPlainLinearMethod(Formats(scheme.format, None))
    return MoesaicLinearMethod(engine, source, scheme)


@register_weight_loader_v2_supported_method
class MoesaicLinearMethod(LinearMethodBase):
    """For weights that are quantised, in the checkpoint or on loading."""

    def __init__(self, engine: Engine, source: Any, scheme: Scheme) -> None:
        self.formats = _formats(engine, scheme)
        self._source, self._scheme = source, scheme
        self._parameters = SourceParameters(scheme, engine.has_dummy_weights)
        self._linear: Linear | None = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        formats, (out_features, in_features) = self.formats, _shape(layer)
        num_parts = len(layer.output_partition_sizes) if formats.format in _WHOLE_MATRIX_SCALES else 1
        config = LinearConfig(formats.format, formats.input_format, in_features, out_features, num_parts)
        with self._parameters.creating(layer, config), skip_checkpoint_backend_selection():
            self._source.create_weights(layer, *args, **kwargs)
        layer.requires_unquantized_input = True  # Or a fused norm would round the tokens in vLLM's way.

    def process_weights_after_loading(self, layer: Any) -> None:
        """Also ends each reload, for which vLLM has put the checkpoint's tensors back on the layer."""
        input_format = self.formats.input_format
        with self._parameters.packing(layer, layer.prefix):
            # The parts read the same tokens, so their scales are equal but for accidents of calibration.
            scale = self._scheme.input_scales(layer).max() if input_format in STORED_SCALE_FORMATS else None
            if self._linear is None:
                self._linear = Linear(self._parts(layer), input_format=input_format, input_scale=scale)
            else:
                self._linear.load_weights(self._parts(layer), input_scale=scale)
        layer.register_parameter("moesaic_packed", self._linear.packed)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        assert self._linear is not None
        y: torch.Tensor = self._linear(x)
        return y if bias is None else y + bias  # Each call says whether there is one, so none is packed.

    def _parts(self, layer: Any) -> list[Matrices]:
        if self.formats.format in _WHOLE_MATRIX_SCALES:
            bounds = itertools.pairwise(itertools.accumulate(layer.output_partition_sizes, initial=0))
            parts = [
                self._scheme.matrices(layer, rows=slice(*rows), part=slice(idx, idx + 1))
                for idx, rows in enumerate(bounds)
            ]
        else:
            parts = [self._scheme.matrices(layer)]
        return [quantize(w, self.formats.format) if isinstance(w, torch.Tensor) else w for w in parts]


@register_weight_loader_v2_supported_method
class MoesaicPlainLinearMethod(UnquantizedLinearMethod):
    """For 16-bit weights. They stay where they are, so whatever else reads them is still right."""

    def __init__(self, formats: Formats) -> None:
        super().__init__()
        self.formats = formats
        self._linear: Linear | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._linear is not None:
            self._linear.load_weights(layer.weight.data)
            return
        self._linear = Linear(layer.weight.data)
        if self._linear.weight is not None and self._linear.weight.is_set_to(layer.weight.data):
            self._linear.weight = layer.weight  # The parameter itself, in case vLLM gives it other memory.
        else:
            self._linear = None  # Its rows are not aligned, and a copy would double its bytes.

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if bias is not None or self._linear is None or self._linear.weight is not layer.weight:
            return torch.nn.functional.linear(x, layer.weight, bias)
        y: torch.Tensor = self._linear(x)
        return y


def _formats(engine: Engine, scheme: Scheme) -> Formats:
    if scheme.is_plain and (dense_format := engine.settings.dense_format):
        return Formats(dense_format, engine.input_format(Scheme(dense_format)), is_converted=True)
    return Formats(scheme.format, engine.input_format(scheme))


def _shape(layer: Any) -> tuple[int, int]:
    """Of this rank's weights."""
    return sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)


def _why_slower(layer: Any, scheme: Scheme) -> str | None:
    has_kernel = scheme.is_plain and (layer.has_bias or get_skinny_gemm_plan(*_shape(layer)) is not None)
    return why_linear_is_slower(scheme.format, has_kernel)
