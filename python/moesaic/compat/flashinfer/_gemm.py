"""The dense products."""

import functools
from typing import Any

import torch

from moesaic._calls.layer import Layer
from moesaic._modules.linear import is_aligned
from moesaic._settings.arguments import as_flag, as_integer
from moesaic._settings.config import LinearConfig
from moesaic._weights.matrices import LinearWeights
from moesaic._weights.quantized import cut_multiple
from moesaic.compat.flashinfer import _checks, _layouts
from moesaic.compat.flashinfer._cache import converted, outside_compiler, refuse_under_capture
from moesaic.compat.flashinfer._checks import check_axes, check_shape, check_tensor
from moesaic.compat.flashinfer._header import GemmScales
from moesaic.compat.flashinfer._layouts import SfLayout
from moesaic.compat.flashinfer._weights import Matrix, MatrixOptions, as_quantized

_BACKENDS = ("auto", "cudnn", "cutlass", "cute-dsl", "cutedsl_low_latency", "b12x", "cake", "trtllm")
_OUT_DTYPES = (torch.bfloat16, torch.float16)


@outside_compiler
def mm_fp4(
    a: torch.Tensor,
    b: torch.Tensor,
    a_descale: torch.Tensor,
    b_descale: torch.Tensor,
    alpha: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """alpha a b, of FP4 matrices, as [M, N]. `b` is the weight, and is converted.

    Args:
        a, a_descale: Codes [M, K / 2] and their swizzled scales, as `fp4_quantize` gives them.
        b, b_descale: The same of an [N, K] matrix, both transposed.
        alpha: One value: 1 / the product of the global scales that both were quantised with.
        block_size, use_nvfp4: 16 and True for NVFP4, or 32 and False for MXFP4.
        use_8x4_sf_layout: Of `a_descale` alone.
        backend: With "trtllm", `b` was quantised with `do_shuffle`. The others are hints.
        enable_pdl: A hint, which changes nothing.
        batch_invariant: It always holds on the CPU, and is refused on a GPU.
    """
    format = _format_of(block_size, use_nvfp4)
    is_shuffled = _checks.as_choice("backend", backend, _BACKENDS) == "trtllm"
    a_layout = (
        SfLayout.layout_8x4 if as_flag("use_8x4_sf_layout", use_8x4_sf_layout) else SfLayout.layout_128x4
    )
    check_tensor("a", a, _checks.CODE_DTYPES)
    if as_flag("batch_invariant", batch_invariant) and not a.is_cpu:
        raise ValueError(
            "batch_invariant is True, but on a GPU a row's bits may change with the number of rows. "
            "Leave it out: the same batch still gives the same bits."
        )
    check_tensor("b", b, _checks.CODE_DTYPES, a.device)
    check_axes("a", a, "M", "K / 2")
    check_axes("b", b, "K / 2", "N")
    (m, row_bytes), n = a.shape, b.shape[1]
    check_shape("b", b, (row_bytes, n), "the transpose of the weight's codes, whose rows are as long as a's")
    _checks.check_whole_blocks("a", 2 * row_bytes, format)
    if is_shuffled:
        _layouts.check_shuffled_rows("The weight", n, "use another backend, without do_shuffle")
    num_blocks = 2 * row_bytes // block_size
    a_swizzled = _as_swizzled("a_descale", a_descale, m, num_blocks, a_layout, a.device)
    b_swizzled = _as_swizzled("b_descale", b_descale, n, num_blocks, SfLayout.layout_128x4, a.device)
    if isinstance(alpha, torch.Tensor) and alpha.numel() == m > 1:
        raise ValueError(
            f"alpha has a value for each of the {m} rows, but must hold one value. "
            "Pass one, and multiply the output's rows by the rest."
        )
    gain = None if alpha is None else _checks.as_global_scale("alpha", alpha, a.device)
    out = _as_output(out, out_dtype, (m, n), a.device)

    # NVFP4 tokens bring a global scale of their own, which is a free place for alpha.
    has_alpha_in_header = gain is not None and format != "nvfp4"
    weight = converted(Matrix, MatrixOptions(format, is_shuffled, has_alpha_in_header), b.T, b_swizzled)
    if has_alpha_in_header:
        weight.header.write(GemmScales(gain))
    a_scales = _layouts.unswizzle(a_swizzled, m, num_blocks, a_layout)
    return weight.layer.forward(
        as_quantized(format, a, a_scales, weight.one if gain is None else gain), out=out
    )


@outside_compiler
def tinygemm_bf16(
    input: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    use_pdl: bool = False,
) -> None:
    """out = input weight^T + bias, all in bfloat16. Nothing is converted or kept. `use_pdl` is a hint."""
    check_tensor("input", input, (torch.bfloat16,))
    for name, tensor in {"weight": weight, "out": out, **({} if bias is None else {"bias": bias})}.items():
        check_tensor(name, tensor, (torch.bfloat16,), input.device)
    check_axes("input", input, "M", "K")
    check_axes("weight", weight, "N", "K")
    (m, k), n = input.shape, len(weight)
    check_shape("weight", weight, (n, k), "its rows are as long as those of input")
    check_shape("out", out, (m, n), "a row for each row of input, and a column for each row of weight")
    input, weight, out = input.detach(), weight.detach(), out.detach()

    if bias is not None:  # Our kernel would need a packed copy of it, which could go stale.
        check_shape("bias", bias, (n,), "one for each row of weight")
        torch.addmm(bias.detach(), input, weight.T, out=out)
    elif is_aligned(weight):
        layer, packed = _plain_layer(n, k, input.device)
        layer.run_linear(packed, weight, None, input, out, None)
    else:
        torch.mm(input, weight.T, out=out)


@functools.cache
def _plain_layer(n: int, k: int, device: torch.device) -> tuple[Layer, torch.Tensor]:
    """It reads the weight that each call brings. It is kept for good, since a graph may hold it."""
    refuse_under_capture(device, f"The first product with a weight of {n} x {k} sets a layer up")
    layer = Layer(LinearConfig("bf16", None, in_features=k, out_features=n), device)
    zeros = torch.zeros(k, dtype=torch.bfloat16, device=device).expand(n, k)
    layer.pack(LinearWeights(zeros, None, None), packed := layer.new_packed())
    return layer, packed


def _format_of(block_size: Any, use_nvfp4: Any) -> str:
    format = "nvfp4" if as_flag("use_nvfp4", use_nvfp4) else "mxfp4"
    if as_integer("block_size", block_size) != cut_multiple(format):
        raise ValueError(
            f"block_size is {block_size} with use_nvfp4={use_nvfp4}, which is no format. "
            "Use 16 with True for NVFP4, or 32 with False for MXFP4."
        )
    return format


def _as_swizzled(
    name: str, scales: Any, num_rows: int, num_columns: int, layout: SfLayout, device: torch.device
) -> torch.Tensor:
    """A view whose indices run in the swizzled order. FlashInfer's kernels go by the memory alone."""
    check_tensor(name, scales, _checks.SCALE_DTYPES, device)
    shape = _layouts.padded_shape(num_rows, num_columns, layout)
    if scales.shape in (shape, (shape[0] * shape[1],)) and scales.is_contiguous():
        return torch.detach(scales)
    if scales.shape == shape[::-1] and scales.T.is_contiguous():
        return torch.detach(scales).T
    raise ValueError(
        f"{name} has shape {list(scales.shape)} and strides {list(scales.stride())}, but must be contiguous "
        f"{list(shape)}, or a transposed view of that: {num_rows} x {num_columns} scales in {layout.name}. "
        "Pass what fp4_quantize gave, without copying its transpose."
    )


def _as_output(out: Any, dtype: Any, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """As in FlashInfer, a given `out` decides the type."""
    if dtype not in _OUT_DTYPES:
        raise ValueError(f"out_dtype is {dtype}, but must be torch.bfloat16 or torch.float16.")
    if out is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_tensor("out", out, _OUT_DTYPES, device)
    check_shape("out", out, shape, "a row for each row of a, and a column for each column of b")
    result: torch.Tensor = out
    return result
