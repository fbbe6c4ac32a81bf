"""Our layers, built from FlashInfer's tensors. Their global scales are 1 until a call writes its own."""

from typing import Any, NamedTuple

import torch

from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._settings.activation import Activation
from moesaic._weights.quantized import QuantizedTensor, cut_multiple
from moesaic.compat.flashinfer import _layouts
from moesaic.compat.flashinfer._header import Header


class ExpertOptions(NamedTuple):
    format: str
    input_format: str | None
    activation: Activation
    has_expert_input_scales: bool


class Experts:
    """From w1_weight, w1_weight_sf, w2_weight and w2_weight_sf."""

    def __init__(self, options: ExpertOptions, *sources: torch.Tensor) -> None:
        self._options = options
        arguments = self._arguments(*sources)
        self.layer = MoE(**arguments, activation=options.activation, input_format=options.input_format)
        self.header = Header(self.layer.packed, num_gemms=2)
        self.are_values_checked = False

    def reload(self, *sources: torch.Tensor) -> None:
        self.layer.load_weights(**self._arguments(*sources))
        self.header.note_repacking()
        self.are_values_checked = False

    def run(
        self,
        expert_map: torch.Tensor | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        shares: torch.Tensor,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        """The map is the call's own, so one copy of the weights serves under any."""
        return self.layer._layer.run_moe(self.layer.packed, expert_map, x, ids, shares, out, None)

    def _arguments(self, *sources: torch.Tensor) -> dict[str, Any]:
        format, (w1, w1_sf, w2, w2_sf) = self._options.format, sources
        one = torch.ones((), dtype=torch.float32, device=w1.device)
        w1_scales, w2_scales = (
            _layouts.from_mma_layout(sf, codes.shape[1], 2 * codes.shape[2] // cut_multiple(format))
            for codes, sf in ((w1, w1_sf), (w2, w2_sf))
        )
        names = ("up",) if self._options.activation.kind == "relu2" else ("up", "gate")
        parts = zip(names, w1.chunk(len(names), dim=1), w1_scales.chunk(len(names), dim=1), strict=True)
        arguments: dict[str, Any] = {
            name: as_quantized(format, codes, scales, one) for name, codes, scales in parts
        }
        arguments["down"] = as_quantized(format, w2, w2_scales, one)
        if self._options.input_format == "nvfp4":
            first_scale = one.expand(len(w1)) if self._options.has_expert_input_scales else one
            arguments["input_scales"] = first_scale, one
        return arguments


class MatrixOptions(NamedTuple):
    format: str
    is_shuffled: bool
    has_alpha_in_header: bool  # Calls that write none need a header that nobody writes.


class Matrix:
    """From codes [N, K / 2] and their swizzled scales."""

    def __init__(self, options: MatrixOptions, *sources: torch.Tensor) -> None:
        self._options = options
        self.one = torch.ones((), dtype=torch.float32, device=sources[0].device)
        self._input_scale = self.one if options.format == "nvfp4" else None
        self.layer = Linear(
            self._weight(*sources), input_format=options.format, input_scale=self._input_scale
        )
        self.header = Header(self.layer.packed, num_gemms=1)

    def reload(self, *sources: torch.Tensor) -> None:
        self.layer.load_weights(self._weight(*sources), input_scale=self._input_scale)
        self.header.note_repacking()

    def _weight(self, codes: torch.Tensor, swizzled: torch.Tensor) -> QuantizedTensor:
        format = self._options.format
        num_columns = 2 * codes.shape[1] // cut_multiple(format)
        scales = _layouts.unswizzle(swizzled, len(codes), num_columns, _layouts.SfLayout.layout_128x4)
        if self._options.is_shuffled:
            codes, scales = _layouts.unshuffle_rows(codes.view(torch.uint8)), _layouts.unshuffle_rows(scales)
        return as_quantized(format, codes, scales, self.one)


def as_quantized(
    format: str, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor
) -> QuantizedTensor:
    """From unswizzled scale bytes. MXFP4 has no place for the global scale."""
    if format == "nvfp4":
        return QuantizedTensor(format, codes, scales.view(torch.float8_e4m3fn), global_scale)
    return QuantizedTensor(format, codes, scales)
