"""Integer weights, from the tensors of AWQ, GPTQ, compressed-tensors and w4afp8, and back to the third's."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from moesaic._weights.quantized import GROUP_SIZES, QuantizedTensor

Tensors = Mapping[
    str, torch.Tensor
]  # A module's, by their names within it. Each may have an axis of experts.
Members = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # Our data, scales and zeros.

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight outputs lies in its word.


class Integers(NamedTuple):
    """How a checkpoint stores them."""

    convention: str  # A key of CONVENTIONS.
    bits: int = 4
    group_size: int | None = 128  # Any multiple of 32. None is a whole row.
    is_symmetric: bool = True
    may_reorder: bool = False  # Whether the config says that g_idx is not in order.

    @property
    def format(self) -> str:
        return f"int{self.bits}"

    @property
    def names(self) -> "Convention":
        return CONVENTIONS[self.convention]

    def shape_of(self, tensors: Tensors, k: int | None = None) -> torch.Size | None:
        """[..., N, K], or None if the tensors are not of this kind. `k` tells where a last word ends."""
        names = self.names
        if not {names.codes, names.scales} <= tensors.keys():
            return None
        codes, scales, zeros = tensors[names.codes], tensors[names.scales], tensors.get(names.zeros)
        if codes.dtype != names.dtype or codes.dim() not in (2, 3) or scales.dim() != codes.dim():
            return None
        if names.is_transposed:
            codes, scales, zeros = codes.mT, scales.mT, None if zeros is None else zeros.mT
        *experts, num_rows, num_groups = scales.shape
        per_word = 1 if self.convention == "signed" else 8 * codes.dtype.itemsize // self.bits
        rows_per_word, columns_per_word = (per_word, 1) if self.convention == "awq" else (1, per_word)
        k = codes.shape[-1] * columns_per_word if k is None else k
        fits = (
            codes.shape == (*experts, -(-num_rows // rows_per_word), -(-k // columns_per_word))
            and num_groups == -(-k // (self.group_size or max(k, 1)))
            and k * self.bits % 8 == 0
        )
        if zeros is None:
            fits &= self.is_symmetric and not names.is_transposed
        else:
            zeros_shape = (*experts, -(-num_rows // per_word), num_groups)
            fits &= zeros.dtype == codes.dtype and zeros.shape == zeros_shape
        return torch.Size((*experts, num_rows, k)) if fits else None

    def unpack(self, tensors: Tensors, k: int | None = None) -> QuantizedTensor:
        """On the tensors' device, and as views of them where that can be. It does not look at g_idx."""
        if (shape := self.shape_of(tensors, k)) is None:
            raise ValueError(f"{describe(tensors)} are not {self}.")
        *_, num_rows, k = shape
        names = self.names
        data, scales, zeros = names.unpack(
            self, tensors[names.codes], tensors[names.scales], tensors.get(names.zeros)
        )
        if self.group_size not in (None, *GROUP_SIZES) and scales.shape[-1] > 1:
            assert self.group_size is not None
            groups = torch.arange(0, k, math.gcd(self.group_size, GROUP_SIZES[-1]), device=data.device)
            groups //= self.group_size
            scales, zeros = scales[..., groups], None if zeros is None else zeros[..., groups]
        zeros = None if zeros is None else zeros[..., :num_rows, :]
        return QuantizedTensor(self.format, data[..., :num_rows, : k * self.bits // 8], scales, zeros=zeros)

    def input_order(self, g_idx: torch.Tensor) -> torch.Tensor | None:
        """The order of the inputs that puts each group's together, or None if they are so already."""
        g_idx = g_idx.long()
        k = g_idx.shape[-1]
        natural = torch.arange(k, device=g_idx.device) // (self.group_size or k)
        if (g_idx == natural).all() or (g_idx == -1).all():  # compressed-tensors starts with the second.
            return None
        groups, order = g_idx.sort(stable=True)
        if not (groups == natural).all():
            raise ValueError(f"g_idx does not give each group {self.group_size or k} inputs.")
        return order

    def __str__(self) -> str:
        groups = f"in groups of {self.group_size}" if self.group_size else "with a scale for each row"
        return f"{self.convention} {self.format} {groups}, with{'out' * self.is_symmetric} zero points"


def describe(tensors: Tensors) -> str:
    return ", ".join(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items())


def reorder_columns(matrix: QuantizedTensor, order: torch.Tensor) -> QuantizedTensor:
    """Moves the codes alone, as `input_order` asks. The scales are in the order of their groups already."""
    codes = _codes(matrix.data, _bits(matrix))[..., order.to(matrix.device)]
    return QuantizedTensor(matrix.format, _bytes(codes, _bits(matrix)), matrix.scales, zeros=matrix.zeros)


def needs_half_groups(matrix: QuantizedTensor) -> bool:
    return matrix.shape[-1] == 64 or (matrix.shape[-1] % 128 == 64 and matrix.group_size == 128)


def with_half_groups(matrix: QuantizedTensor) -> QuantizedTensor:
    """The same weights, with each group of 128 as two of 64."""
    if (matrix.group_size or matrix.shape[-1]) != 128:
        return matrix
    groups = torch.arange(0, matrix.shape[-1], 64, device=matrix.device) // 128
    zeros = None if matrix.zeros is None else matrix.zeros[..., groups]
    return QuantizedTensor(matrix.format, matrix.data, matrix.scales[..., groups], zeros=zeros)


def as_packed(matrix: QuantizedTensor) -> tuple[Integers, dict[str, torch.Tensor]]:
    """As compressed-tensors stores one matrix, which is in whole groups."""
    matrix = with_half_groups(matrix) if needs_half_groups(matrix) else matrix
    bits, (num_rows, k), scales, zeros = _bits(matrix), matrix.shape, matrix.scales, matrix.zeros
    group_size = matrix.group_size or (k if k in GROUP_SIZES else None)
    if group_size and k % group_size != 0:
        raise ValueError(f"compressed-tensors has no rows of {k} in groups of {group_size}")

    def words(data: torch.Tensor) -> torch.Tensor:
        return _viewed(torch.nn.functional.pad(data, (0, -data.shape[-1] % 4)), torch.int32)

    tensors = {
        "weight_packed": words(matrix.data),
        "weight_scale": scales.contiguous(),
        "weight_shape": torch.tensor([num_rows, k], device=matrix.device),
    }
    if zeros is not None:
        whole_bytes = torch.nn.functional.pad(zeros.mT, (0, num_rows % 2))
        tensors["weight_zero_point"] = words(_bytes(whole_bytes, bits)).mT.contiguous()
    return Integers("packed", bits, group_size, is_symmetric=zeros is None), tensors


class StoredIntegers(QuantizedTensor):
    """Unpacked only once a member is asked for, so that a survey or a check reads no weight."""

    def __init__(
        self,
        integers: Integers,
        tensors: Tensors,
        k: int,
        rows: slice | torch.Tensor = slice(None),
        order: torch.Tensor | None = None,
    ) -> None:
        """It is these `rows` of the stored matrices, with their columns in this `order`."""
        self.format, self.order = integers.format, order
        self._integers, self._tensors, self._k, self._rows = integers, tensors, k, rows

    def with_rows(self, order: torch.Tensor) -> "StoredIntegers":
        rows = torch.arange(self._stored_shape[-2], device="cpu")[self._rows][order]
        return StoredIntegers(self._integers, self._tensors, self._k, rows, self.order)

    @property
    def shape(self) -> torch.Size:
        *experts, num_rows, k = self._stored_shape
        rows = range(num_rows)[self._rows] if isinstance(self._rows, slice) else self._rows
        return torch.Size((*experts, len(rows), k))

    @property
    def device(self) -> torch.device:
        return self._tensors[self._integers.names.codes].device

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "StoredIntegers":
        tensors = {name: change(tensor) for name, tensor in self._tensors.items()}
        return StoredIntegers(self._integers, tensors, self._k, self._rows, self.order)

    @cached_property
    def _stored_shape(self) -> torch.Size:
        shape = self._integers.shape_of(self._tensors, self._k)
        assert shape is not None
        return shape

    @cached_property
    def _unpacked(self) -> QuantizedTensor:
        matrix = self._integers.unpack(self._tensors, self._k)._map(lambda member: member[..., self._rows, :])
        return matrix if self.order is None else reorder_columns(matrix, self.order)

    data = cached_property(lambda self: self._unpacked.data)
    scales = cached_property(lambda self: self._unpacked.scales)
    zeros = cached_property(lambda self: self._unpacked.zeros)


def _bits(matrix: QuantizedTensor) -> int:
    return int(matrix.format.removeprefix("int"))


def _viewed(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """By way of one axis, since `contiguous` leaves those of size 1 any stride, and `view` minds."""
    flat: torch.Tensor = rows.contiguous().as_strided([rows.numel()], [1])
    return flat.view(dtype).view(*rows.shape[:-1], -1)


def _codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """One to a byte, the lowest first."""
    data = _viewed(words, torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def _bytes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return codes if bits == 8 else torch.bitwise_or(codes[..., ::2], codes[..., 1::2] << 4)


def _unpack_awq(_: Integers, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Members:
    def in_order(values: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(values.mT, -2, (-1, 8))[..., _AWQ_NIBBLES, :].flatten(-3, -2)

    # A byte of ours has two inputs of one output, and a stored byte has two outputs of one input.
    stored = _codes(codes, 8)
    even, odd = stored[..., ::2, :], stored[..., 1::2, :]
    data = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=-1).flatten(-2)
    return in_order(data), scales.mT, in_order(_codes(zeros, 4))


def _unpack_gptq(kind: Integers, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> Members:
    data, middle = _codes(codes.mT, 8), 1 << kind.bits - 1
    # Some symmetric files name the wrong version. Most readers never look at their zero points.
    if kind.is_symmetric and any((_codes(zeros, kind.bits) == each).all() for each in (middle - 1, middle)):
        return data, scales.mT, None
    if kind.convention == "gptq":  # One was taken from each, and a zero borrowed from its neighbour.
        zeros = zeros + (0x11111111 if kind.bits == 4 else 0x01010101)
    return data, scales.mT, _codes(zeros, kind.bits).mT


def _unpack_packed(
    kind: Integers, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> Members:
    return _codes(codes, 8), scales, None if zeros is None else _codes(zeros.mT, kind.bits).mT


def _unpack_signed(
    kind: Integers, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> Members:
    def unsigned(values: torch.Tensor) -> torch.Tensor:
        result = values.view(torch.uint8) + (1 << kind.bits - 1)
        if kind.bits == 4 and (result > 15).any():
            raise ValueError(
                "Four-bit codes must be from -8 to 7. Use the config that came with these weights."
            )
        return result

    return _bytes(unsigned(codes), kind.bits), scales, None if zeros is None else unsigned(zeros)


def _unpack_w4afp8(_: Integers, codes: torch.Tensor, scales: torch.Tensor, zeros: None) -> Members:
    return codes.view(torch.uint8) ^ 0x88, scales, None


class Convention(NamedTuple):
    """What it calls a module's tensors, and how they become ours."""

    codes: str
    scales: str
    zeros: str
    g_idx: str
    dtype: torch.dtype  # Of codes and zeros.
    unpack: Callable[..., Members]
    is_transposed: bool = False  # K comes before N.


_GPTQ = Convention("qweight", "scales", "qzeros", "g_idx", torch.int32, _unpack_gptq, is_transposed=True)
_CT_NAMES = "weight_scale", "weight_zero_point", "weight_g_idx"
CONVENTIONS = {
    "awq": _GPTQ._replace(unpack=_unpack_awq),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "packed": Convention("weight_packed", *_CT_NAMES, torch.int32, _unpack_packed),  # compressed-tensors'.
    "signed": Convention("weight", *_CT_NAMES, torch.int8, _unpack_signed),  # Its others: a code to a byte.
    "w4afp8": Convention("weight", "weight_scale_inv", "", "", torch.int8, _unpack_w4afp8),
}
TENSOR_NAMES = sorted({name for each in CONVENTIONS.values() for name in each[:4] if name})
