"""Quantising by FlashInfer's rules, into its layouts."""

from typing import Any

import torch

from moesaic._settings.arguments import as_flag, as_integer, as_real
from moesaic._weights.quantized import quantize
from moesaic.compat.flashinfer import _layouts
from moesaic.compat.flashinfer._checks import (
    as_choice,
    as_global_scale,
    check_tensor,
    check_whole_blocks,
    refuse_given,
)
from moesaic.compat.flashinfer._layouts import SfLayout

_BACKENDS = ("auto", "cuda", "cute-dsl")
_FORMATS = {(16, False): "nvfp4", (32, True): "mxfp4"}  # By sf_vec_size and sf_use_ue8m0.
_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PIECE_VALUES = 1 << 24  # NVFP4 is rounded this many values at a time, which bounds the float32 temporaries.

Quantized = tuple[torch.Tensor, torch.Tensor]


def fp4_quantize(
    input: torch.Tensor,
    global_scale: torch.Tensor | float | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: None = None,
    *,
    batch_invariant: bool = False,
) -> Quantized:
    """The codes, uint8 [..., K / 2], and the scales of all rows as one uint8 matrix.

    Args:
        input: [..., K]. If it is a transposed view, blocks run along its memory, and so do the results.
        global_scale: For NVFP4, what the values are multiplied by: 2688 / their largest magnitude. None is 1.
            MXFP4 has none, and ignores it as FlashInfer does.
        sf_vec_size, sf_use_ue8m0: 16 and False for NVFP4, or 32 and True for MXFP4.
        is_global_scale_inversed: The values are divided by `global_scale` instead.
        enable_pdl, backend: Hints, which change nothing.
        nvfp4_4over6: Only None, which turns that search for block scales off.
        batch_invariant: It holds either way: a row's bits depend on its values and the global scale alone.
    """
    as_choice("backend", backend, _BACKENDS)
    as_flag("batch_invariant", batch_invariant)
    refuse_given(
        "every block is scaled to 6 here. Pass None, and a global scale of 2688 / the largest magnitude",
        nvfp4_4over6=nvfp4_4over6,
    )
    format = _format_of(sf_vec_size, sf_use_ue8m0)
    layout = SfLayout.layout_8x4 if as_flag("is_sf_8x4_layout", is_sf_8x4_layout) else SfLayout.layout_128x4
    if not as_flag("is_sf_swizzled_layout", is_sf_swizzled_layout):
        layout = SfLayout.layout_linear
    check_tensor("input", input, _INPUT_DTYPES)
    if input.dim() < 2:
        raise ValueError(f"input has shape {list(input.shape)}, but must be [..., M, K].")

    is_transposed = input.stride(-2) == 1 and input.stride(-1) != 1
    values = input.detach().mT if is_transposed else input.detach()
    check_whole_blocks("input", values.shape[-1], format)
    if format == "nvfp4":
        gain = _as_gain(global_scale, input.device)
        if as_flag("is_global_scale_inversed", is_global_scale_inversed):
            gain = gain.reciprocal()
        codes, scales = _to_nvfp4(values.flatten(0, -2), gain)
    else:
        quantized = quantize(values.flatten(0, -2), format)
        codes, scales = quantized.data, quantized.scales
    codes, scales = codes.unflatten(0, values.shape[:-1]), _layouts.swizzle(scales, layout)
    return (codes.mT, scales.mT) if is_transposed else (codes, scales)


def nvfp4_quantize(
    a: torch.Tensor,
    a_global_sf: torch.Tensor | float,
    sfLayout: SfLayout | int = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: torch.Tensor | None = None,
    out_scale: torch.Tensor | None = None,
    nvfp4_4over6: None = None,
    *,
    batch_invariant: bool = False,
) -> Quantized:
    """`fp4_quantize` to NVFP4. With `do_shuffle`, the rows are ordered for mm_fp4(backend="trtllm")."""
    refuse_given(
        "no call here takes a global scale for each token. Leave it out, and pass one scale as a_global_sf",
        per_token_activation=as_flag("per_token_activation", per_token_activation) or None,
        expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx,
        out_scale=out_scale,
    )
    if as_integer("sfLayout", sfLayout) not in list(SfLayout):
        raise ValueError(f"sfLayout is {sfLayout}, but must be 0 (128 x 4), 1 (8 x 4) or 2 (linear).")
    layout = SfLayout(sfLayout)
    if as_flag("do_shuffle", do_shuffle):
        check_tensor("a", a, _INPUT_DTYPES)
        if layout != SfLayout.layout_128x4 or a.dim() != 2:
            raise ValueError(
                f"do_shuffle is given with {layout.name} and shape {list(a.shape)}, but needs layout_128x4 "
                "and one matrix."
            )
        _layouts.check_shuffled_rows("a", len(a), "leave out do_shuffle")
        a = _layouts.shuffle_rows(a).contiguous()
    return fp4_quantize(
        a,
        a_global_sf,
        sf_vec_size,
        is_sf_swizzled_layout=layout != SfLayout.layout_linear,
        is_sf_8x4_layout=layout == SfLayout.layout_8x4,
        backend=backend,
        nvfp4_4over6=nvfp4_4over6,
        batch_invariant=batch_invariant,
    )


def _format_of(sf_vec_size: Any, sf_use_ue8m0: Any) -> str:
    format = _FORMATS.get((as_integer("sf_vec_size", sf_vec_size), as_flag("sf_use_ue8m0", sf_use_ue8m0)))
    if format is None:
        raise ValueError(
            f"sf_vec_size is {sf_vec_size} with sf_use_ue8m0={sf_use_ue8m0}, which is no format. "
            "Use 16 with False for NVFP4, or 32 with True for MXFP4."
        )
    return format


def _as_gain(global_scale: Any, device: torch.device) -> torch.Tensor:
    """Only a scale on the host is checked, since a call does not wait for a GPU."""
    if isinstance(global_scale, torch.Tensor):
        gain = as_global_scale("global_scale", global_scale, global_scale.device)
        if not gain.is_cpu:
            return gain.to(device)
        global_scale = gain.item()
    value = 1.0 if global_scale is None else as_real("global_scale", global_scale)
    if not 0 < value <= torch.finfo(torch.float32).max:
        raise ValueError(f"global_scale is {value}, but must be positive and finite. Calibrate it again.")
    return torch.full((1,), value, dtype=torch.float32, device=device)


def _to_nvfp4(rows: torch.Tensor, gain: torch.Tensor) -> Quantized:
    """`quantize` would differ in the last bit near ties, and gives no block a scale of zero."""
    num_rows, k = rows.shape
    codes, scales = (rows.new_empty(num_rows, k // size, dtype=torch.uint8) for size in (2, 16))
    piece_rows = max(_PIECE_VALUES // max(k, 1), 1)
    for piece, piece_codes, piece_scales in zip(
        *(matrix.split(piece_rows) for matrix in (rows, codes, scales)), strict=True
    ):
        blocks = piece.unflatten(1, (k // 16, 16))
        magnitudes = blocks.abs().float()
        # Older releases of torch turn what overflows E4M3 into NaN.
        rounded = (gain * (magnitudes.amax(-1) * (1 / 6))).clamp_(max=448).to(torch.float8_e4m3fn)
        piece_scales.copy_(rounded.view(torch.uint8))
        units = rounded.float() * gain.reciprocal()
        magnitudes *= torch.where(units == 0, 0, units.reciprocal())[..., None]
        nibbles = _e2m1_codes(magnitudes).add_(blocks.signbit(), alpha=8).flatten(1)
        torch.add(nibbles[:, 0::2], nibbles[:, 1::2], alpha=16, out=piece_codes)
    return codes, scales


def _e2m1_codes(magnitudes: torch.Tensor) -> torch.Tensor:
    """The code rises by 2 for each unit up to 2, by 1 up to 4, and then by a half: the least of three lines.

    Each line's offset is even, so a tie goes to the even code. NaN becomes 6, under a scale of NaN.
    """
    codes = magnitudes.mul(2).round_()
    torch.minimum(codes, magnitudes.round().add_(2), out=codes)
    torch.minimum(codes, magnitudes.mul(0.5).round_().add_(4), out=codes)
    return codes.clamp_(max=7).nan_to_num_(7).to(torch.uint8)
