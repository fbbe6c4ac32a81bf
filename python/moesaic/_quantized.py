"""Quantised matrices, as checkpoints hold them."""

import math

import torch

from moesaic._arguments import as_name, check_tensors
from moesaic._native import lib

_BLOCK_WEIGHTS = 16
_FLOATING_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class QuantizedTensor:
    """One [N, K] matrix, or E of them with a leading axis on each member. The members may be any views.

    Args:
        format: "nvfp4".
        data: uint8 [N, K / 2]. Weight 2j is the low nibble of byte j.
        scales: float8_e4m3fn [N, K / 16], not swizzled.
        global_scale: One value, or one for each matrix, that multiplies on decoding.
    """

    def __init__(
        self,
        format: str,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | float | None = None,
    ) -> None:
        _check_format(format)
        check_tensors(data=data, scales=scales)
        if data.dtype not in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
            raise TypeError(
                f"data has dtype {data.dtype}, but must be torch.uint8, with two codes in a byte."
            )
        if scales.dtype != torch.float8_e4m3fn:
            raise TypeError(
                f"scales has dtype {scales.dtype}, but must be torch.float8_e4m3fn. "
                "If it holds such bytes, pass scales.view(torch.float8_e4m3fn)."
            )
        self.format = format
        self.data = data.detach().view(torch.uint8)
        self.scales = scales.detach()

        if data.dim() not in (2, 3):
            raise ValueError(f"data has shape {list(data.shape)}, but must be [N, K / 2] or [E, N, K / 2].")
        num_blocks = _count_blocks("data", self.shape)
        if scales.shape != num_blocks:
            raise ValueError(
                f"scales has shape {list(scales.shape)}, but data of shape {list(data.shape)} needs "
                f"{list(num_blocks)}: one for every {_BLOCK_WEIGHTS} weights of a row, not swizzled."
            )
        if scales.device != data.device:
            raise ValueError(f"scales is on {scales.device}, but data is on {data.device}. Move it there.")
        self.global_scale = _one_per_matrix(global_scale, data)

    @property
    def shape(self) -> torch.Size:
        """Counting weights, not bytes."""
        return torch.Size((*self.data.shape[:-1], 2 * self.data.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same matrices on a device, copied only if they are elsewhere."""
        device = torch.device(device)
        return QuantizedTensor(
            self.format, self.data.to(device), self.scales.to(device), self.global_scale.to(device)
        )

    def dequantize(self) -> torch.Tensor:
        """The weights in float32: code x (scale x global_scale)."""
        out = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        lib.dequantize_weights(as_fields(self), out)
        return out

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def quantize(w: torch.Tensor, format: str) -> QuantizedTensor:
    """Quantises floating-point [N, K] or [E, N, K] weights on their device, bit for bit as ModelOpt does.

    Each matrix gets its own global scale. One that holds NaN or infinity is refused, except during CUDA graph
    capture, when nothing can be read back: there it gets a global scale that is not finite.
    """
    _check_format(format)
    check_tensors(w=w)
    if w.dtype not in _FLOATING_DTYPES:
        raise TypeError(
            f"w has dtype {w.dtype}, but must be bfloat16, float16, float32 or float64. Convert it."
        )
    if w.dim() not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, but must be [N, K] or [E, N, K].")
    num_blocks = _count_blocks("w", w.shape)

    result = QuantizedTensor(
        format,
        data=w.new_empty((*w.shape[:-1], w.shape[-1] // 2), dtype=torch.uint8),
        scales=w.new_empty(num_blocks, dtype=torch.float8_e4m3fn),
        global_scale=w.new_empty(w.shape[:-2], dtype=torch.float32),
    )
    lib.quantize_weights(w.detach().resolve_neg(), as_fields(result))
    if not (w.is_cuda and torch.cuda.is_current_stream_capturing()):
        _check_finite(w, result.global_scale)
    return result


def as_fields(tensor: QuantizedTensor) -> tuple[str, torch.Tensor, torch.Tensor, torch.Tensor]:
    """How the library takes one."""
    return tensor.format, tensor.data, tensor.scales, tensor.global_scale


def _check_format(format: str) -> None:
    if as_name("format", format) != "nvfp4":
        raise ValueError(f"format is {format!r}, which is not supported. Use nvfp4.")


def _count_blocks(name: str, shape: torch.Size) -> torch.Size:
    *rows, k = shape
    if k % _BLOCK_WEIGHTS != 0:
        raise ValueError(
            f"{name} has {k} weights in a row, but nvfp4 needs a multiple of {_BLOCK_WEIGHTS}, "
            f"its scale block. Pad the rows with zeros to {k + -k % _BLOCK_WEIGHTS}."
        )
    return torch.Size((*rows, k // _BLOCK_WEIGHTS))


def _one_per_matrix(global_scale: torch.Tensor | float | None, data: torch.Tensor) -> torch.Tensor:
    """As float32 [] or [E], on the device of `data`."""
    if global_scale is None:
        raise ValueError("global_scale is None, but nvfp4 needs one. ModelOpt calls it weight_scale_2.")
    if isinstance(global_scale, int | float):
        global_scale = torch.tensor(global_scale, dtype=torch.float32, device=data.device)
    check_tensors(global_scale=global_scale)
    if global_scale.dtype not in _FLOATING_DTYPES:
        raise TypeError(
            f"global_scale has dtype {global_scale.dtype}, but must be torch.float32. Convert it."
        )
    if global_scale.device != data.device:
        raise ValueError(
            f"global_scale is on {global_scale.device}, but data is on {data.device}. Move it there."
        )

    shape, values = data.shape[:-2], global_scale.detach().float().squeeze()
    if values.dim() != 0 and values.shape != shape:
        raise ValueError(
            f"global_scale has shape {list(global_scale.shape)}, but must be {list(shape)}: "
            "one for each matrix."
        )
    return values.expand(shape)


def _check_finite(w: torch.Tensor, global_scales: torch.Tensor) -> None:
    for matrix_idx, global_scale in enumerate(global_scales.reshape(-1).tolist()):
        if not math.isfinite(global_scale):
            stack_index = [matrix_idx] if w.dim() == 3 else []
            index = stack_index + (~w[tuple(stack_index)].float().isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"w{index} is {w[tuple(index)].item()}, but weights must be finite in float32. Repair it."
            )
