"""FlashInfer 0.7.8's FP4 calls, with its argument order, scale layouts and conventions.

    import moesaic.compat.flashinfer as flashinfer

Weights are converted on their first use, and again whenever they have been written to. The converted copy
is as large as they are, and is freed with them. Global scales are read in every call.
"""

from moesaic.compat.flashinfer._cache import refresh_weights
from moesaic.compat.flashinfer._gemm import mm_fp4, tinygemm_bf16
from moesaic.compat.flashinfer._layouts import SfLayout, convert_sf_to_mma_layout
from moesaic.compat.flashinfer._moe import B12xMoEWrapper, b12x_fused_moe
from moesaic.compat.flashinfer._quantize import fp4_quantize, nvfp4_quantize

__all__ = [
    "B12xMoEWrapper",
    "SfLayout",
    "b12x_fused_moe",
    "convert_sf_to_mma_layout",
    "fp4_quantize",
    "mm_fp4",
    "nvfp4_quantize",
    "refresh_weights",
    "tinygemm_bf16",
]
