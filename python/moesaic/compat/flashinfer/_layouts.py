"""The orders in which FlashInfer keeps block scales, and the rows of its `trtllm` weights.

A swizzled matrix of scales is padded with zeros to whole tiles of 128 or 8 rows by 4 columns, which follow
one another along the rows. Within a tile:

    128 x 4   (r, c) is at byte  r % 32 x 16 + r / 32 x 4 + c
      8 x 4   (r, c) is at byte  r x 4 + c
"""

import enum

import torch
from torch.nn.functional import pad

from moesaic._settings.arguments import as_integer, check_tensors

_TILE_COLUMNS = 4
_SHUFFLED_ROWS = 32


class SfLayout(enum.IntEnum):
    """How block scales are ordered."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


# A tile's rows, as runs and the rows in a run. The runs are interleaved.
_TILE_ROWS = {SfLayout.layout_128x4: (4, 32), SfLayout.layout_8x4: (1, 8)}


def convert_sf_to_mma_layout(
    sf: torch.Tensor, m: int, k: int, num_groups: int = 1, sf_vec_size: int = 16
) -> torch.Tensor:
    """A view [32, 4, row tiles, 4, column tiles, num_groups] of scales that are swizzled already.

    Args:
        sf: Contiguous, in the 128 x 4 layout, with each group padded by itself.
        m, k: The shape of one group's matrix, in weights.
    """
    check_tensors(sf=sf)
    sizes = {"m": m, "k": k, "num_groups": num_groups, "sf_vec_size": sf_vec_size}
    for name, size in sizes.items():
        if as_integer(name, size) < 1:
            raise ValueError(f"{name} is {size}, but must be at least 1.")
    num_columns = -(-k // sf_vec_size)
    padded_rows, padded_columns = padded_shape(m, num_columns, SfLayout.layout_128x4)
    if sf.numel() != (expected := num_groups * padded_rows * padded_columns):
        raise ValueError(
            f"sf has {sf.numel()} scales, but {num_groups} matrices of {m} x {k} have {expected}, with each "
            f"padded to {padded_rows} x {padded_columns}. Quantise each by itself, swizzled, and stack them."
        )
    if not sf.is_contiguous():
        raise ValueError(f"sf has strides {list(sf.stride())}, but must be contiguous, as it was made.")
    return _as_tiles(sf, num_groups, m, num_columns, SfLayout.layout_128x4).permute(3, 4, 1, 5, 2, 0)


def padded_shape(num_rows: int, num_columns: int, layout: SfLayout) -> tuple[int, int]:
    num_runs, run_rows = _TILE_ROWS[layout]
    return num_rows + -num_rows % (num_runs * run_rows), num_columns + -num_columns % _TILE_COLUMNS


def mma_shape(num_groups: int, num_rows: int, num_columns: int) -> tuple[int, ...]:
    """Of what `convert_sf_to_mma_layout` gives."""
    return 32, 4, -(-num_rows // 128), _TILE_COLUMNS, -(-num_columns // _TILE_COLUMNS), num_groups


def swizzle(scales: torch.Tensor, layout: SfLayout) -> torch.Tensor:
    """From uint8 [..., R, C] to the padded shape."""
    if layout == SfLayout.layout_linear:
        return scales
    *groups, num_rows, num_columns = scales.shape
    padded_rows, padded_columns = padded_shape(num_rows, num_columns, layout)
    padded = pad(scales, (0, padded_columns - num_columns, 0, padded_rows - num_rows))
    tiles = torch.unflatten(padded.unflatten(-1, (-1, _TILE_COLUMNS)), -3, (-1, *_TILE_ROWS[layout]))
    return tiles.transpose(-4, -2).reshape(*groups, padded_rows, padded_columns)


def unswizzle(swizzled: torch.Tensor, num_rows: int, num_columns: int, layout: SfLayout) -> torch.Tensor:
    """One matrix's scales, as uint8 [R, C]."""
    return _as_rows(_as_tiles(swizzled, 1, num_rows, num_columns, layout), num_rows, num_columns)[0]


def from_mma_layout(scales: torch.Tensor, num_rows: int, num_columns: int) -> torch.Tensor:
    """As uint8 [groups, R, C]. It goes by the indices, so a copy of the view serves as well."""
    return _as_rows(scales.permute(5, 2, 4, 0, 1, 3), num_rows, num_columns)


def shuffle_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Of each 32 rows, row i becomes row i % 4 x 8 + i / 4."""
    return torch.unflatten(matrix, 0, (-1, _SHUFFLED_ROWS // 4, 4)).transpose(1, 2).flatten(0, 2)


def unshuffle_rows(matrix: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(matrix, 0, (-1, 4, _SHUFFLED_ROWS // 4)).transpose(1, 2).flatten(0, 2)


def check_shuffled_rows(name: str, num_rows: int, remedy: str) -> None:
    if num_rows % _SHUFFLED_ROWS != 0:
        raise ValueError(
            f"{name} has {num_rows} rows, but they are shuffled {_SHUFFLED_ROWS} at a time. "
            f"Pad it with zeros, or {remedy}."
        )


def _as_tiles(
    swizzled: torch.Tensor, num_groups: int, num_rows: int, num_columns: int, layout: SfLayout
) -> torch.Tensor:
    """[group, row tile, column tile, row of the run, run, column]"""
    num_runs, run_rows = _TILE_ROWS[layout]
    row_tiles, column_tiles = -(-num_rows // (num_runs * run_rows)), -(-num_columns // _TILE_COLUMNS)
    return swizzled.reshape(num_groups, row_tiles, column_tiles, run_rows, num_runs, _TILE_COLUMNS)


def _as_rows(tiles: torch.Tensor, num_rows: int, num_columns: int) -> torch.Tensor:
    rows = tiles.view(torch.uint8).transpose(2, 4).flatten(1, 3).flatten(2)
    return rows[:, :num_rows, :num_columns]
