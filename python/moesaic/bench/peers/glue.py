# mypy: ignore-errors
"""The sort before a library's GEMMs and the sum after them, for a library that leaves those to its caller.

They are Triton kernels, since the same steps in torch take a dozen launches, which would count against the
peer. A pair is one of a token's k choices, and is numbered token * k + slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_FEW_PAIRS = 128
_MAX_SCANNED_PAIRS = 1024  # Up to here each expert's program reads every id itself, which saves two launches.
_COUNT_STRIDE = tl.constexpr(32)  # A line for each count, so that atomics on different experts do not queue.
_CHUNK = tl.constexpr(1024)


class Blocks(NamedTuple):
    """The pairs by expert, each expert's padded to whole blocks with the number of pairs."""

    pairs: torch.Tensor
    experts: torch.Tensor  # Of each block.
    num_rows: torch.Tensor  # One value, padding included.


def sort_into_blocks(ids, expert_map, num_experts, block_sizes, *, overlap):
    """`Blocks` for each of two sizes. Then, with a map, [T, k]: each pair's number, or -1 if it is away."""
    num_pairs = ids.numel()
    capacity = triton.cdiv(num_pairs + min(num_pairs, num_experts) * max(block_sizes), 16) * 16
    pairs, experts = (ids.new_empty(2, capacity) for _ in range(2))
    num_rows = ids.new_empty(2, 4)
    places = None if expert_map is None else torch.empty_like(ids)
    outputs = {"sorted_pairs": pairs, "block_experts": experts, "num_rows": num_rows, "starts": None}
    _sort(ids, expert_map, num_experts, block_sizes, capacity, places, outputs, overlap)
    last = len(set(block_sizes)) - 1
    return [Blocks(pairs[idx], experts[idx], num_rows[idx, :1]) for idx in (0, last)], places


def sort_into_groups(ids, expert_map, num_experts, *, overlap):
    """Each expert's first row and the last one's end, [E + 1]. Then [T, k]: each pair's row, or -1."""
    starts, places = ids.new_empty(num_experts + 1, dtype=torch.int64), torch.empty_like(ids)
    outputs = {"sorted_pairs": None, "block_experts": None, "num_rows": None, "starts": starts}
    _sort(ids, expert_map, num_experts, (1, 1), 0, places, outputs, overlap)
    return starts, places


def sum_pairs(rows, places, weights, out, *, overlap):
    """Each token's weighted sum of its pairs' rows, in FP32. Without `places`, a pair's row is its number."""
    (num_tokens, top_k), width = weights.shape, out.shape[1]
    grid = (num_tokens, triton.cdiv(width, _CHUNK.value))
    _sum_kernel[grid](rows, places, weights, out, width, top_k, overlap, **_launch_options(overlap))


def _sort(ids, expert_map, num_experts, block_sizes, capacity, places, outputs, overlap):
    num_pairs = ids.numel()
    counts = bins = None
    if num_pairs > _MAX_SCANNED_PAIRS:
        counts = ids.new_zeros(num_experts, _COUNT_STRIDE.value)
        bins = ids.new_empty(num_experts, len(ids))  # A token chooses an expert at most once.
        grid = (triton.cdiv(num_pairs, _FEW_PAIRS),)
        _bin_kernel[grid](ids, expert_map, counts, bins, places, num_pairs, len(ids), _FEW_PAIRS)
    _sort_kernel[(num_experts, len(set(block_sizes)))](
        ids,
        expert_map,
        counts,
        bins,
        places,
        **outputs,
        num_pairs=num_pairs,
        num_tokens=len(ids),
        first_block_size=block_sizes[0],
        second_block_size=block_sizes[1],
        capacity=capacity,
        num_experts=num_experts,
        expert_width=max(32, triton.next_power_of_2(num_experts)),
        pair_width=_FEW_PAIRS if num_pairs <= _FEW_PAIRS else _MAX_SCANNED_PAIRS,
        overlap=overlap,
        **_launch_options(overlap),
    )


def _launch_options(overlap):
    return {"launch_pdl": True} if overlap else {}


@triton.jit
def _await_previous_kernel(overlap: tl.constexpr):
    if overlap:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _local_experts(ids, expert_map, pairs, num_pairs):
    experts = tl.load(ids + pairs, mask=pairs < num_pairs, other=-1)
    if expert_map is not None:
        experts = tl.load(expert_map + experts, mask=experts >= 0, other=-1)
    return experts


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])
def _bin_kernel(ids, expert_map, counts, bins, places, num_pairs, num_tokens, width: tl.constexpr):
    pairs = tl.program_id(0) * width + tl.arange(0, width)
    experts = _local_experts(ids, expert_map, pairs, num_pairs)
    ranks = tl.atomic_add(counts + experts * _COUNT_STRIDE, 1, mask=experts >= 0, sem="relaxed")
    tl.store(bins + experts * num_tokens + ranks, pairs, mask=experts >= 0)
    if expert_map is not None:
        tl.store(places + pairs, -1, mask=(experts < 0) & (pairs < num_pairs))


@triton.jit
def _fill(first, count, value, lanes):
    done = 0
    while done < count:  # Triton's interpreter, which the tests use, cannot take a range of a tensor.
        tl.store(first + done + lanes, value, mask=done + lanes < count)
        done += lanes.shape[0]


@triton.jit
def _place(pairs, rows, mask, places, sorted_pairs):
    if sorted_pairs is None:
        tl.store(places + pairs, rows, mask=mask)
    else:
        tl.store(sorted_pairs + rows, pairs, mask=mask)
        if places is not None:
            tl.store(places + pairs, pairs, mask=mask)


@triton.jit(
    do_not_specialize=["num_pairs", "num_tokens", "first_block_size", "second_block_size", "capacity"]
)
def _sort_kernel(
    ids,
    expert_map,
    counts,
    bins,
    places,
    sorted_pairs,
    block_experts,
    num_rows,
    starts,
    num_pairs,
    num_tokens,
    first_block_size,
    second_block_size,
    capacity,
    num_experts: tl.constexpr,
    expert_width: tl.constexpr,
    pair_width: tl.constexpr,
    overlap: tl.constexpr,
):
    """A program for each expert and block size. The first expert's also writes what belongs to none."""
    _await_previous_kernel(overlap)
    expert, layout = tl.program_id(0), tl.program_id(1)
    block_size = tl.where(layout == 0, first_block_size, second_block_size)
    lanes, all_experts = tl.arange(0, pair_width), tl.arange(0, expert_width)
    if bins is None:
        experts = _local_experts(ids, expert_map, lanes, num_pairs)
        is_mine = experts == expert
        count = tl.sum(is_mine.to(tl.int32))
    else:
        count = tl.load(counts + expert * _COUNT_STRIDE)
    if (count > 0) | (expert == 0):
        if bins is None:
            all_counts = tl.histogram(tl.maximum(experts, 0), expert_width, mask=experts >= 0)
        else:
            all_counts = tl.load(
                counts + all_experts * _COUNT_STRIDE, mask=all_experts < num_experts, other=0
            )
        sizes = tl.cdiv(all_counts, block_size) * block_size
        start = tl.sum(tl.where(all_experts < expert, sizes, 0))
        first_row = layout * capacity + start

        if bins is None:
            _place(lanes, first_row + tl.cumsum(is_mine.to(tl.int32), 0) - 1, is_mine, places, sorted_pairs)
            if expert_map is not None:
                # Triton 3.9's interpreter cannot put a scalar condition in a mask, here and in the sum.
                num_marked = tl.where(expert == 0, num_pairs, 0)
                tl.store(places + lanes, -1, mask=(experts < 0) & (lanes < num_marked))
        else:
            done = 0
            while done < count:
                ranks = done + lanes
                pairs = tl.load(bins + expert * num_tokens + ranks, mask=ranks < count, other=0)
                _place(pairs, first_row + ranks, ranks < count, places, sorted_pairs)
                done += pair_width

        if sorted_pairs is None:
            if expert == 0:
                tl.store(starts, 0)
                tl.store(starts + 1 + all_experts, tl.cumsum(sizes, 0), mask=all_experts < num_experts)
        else:
            num_blocks = tl.cdiv(count, block_size)
            _fill(sorted_pairs + first_row + count, num_blocks * block_size - count, num_pairs, lanes)
            _fill(block_experts + layout * capacity + start // block_size, num_blocks, expert, lanes)
            if expert == 0:
                tl.store(num_rows + 4 * layout, tl.sum(sizes))


@triton.jit
def _sum_kernel(rows, places, weights, out, width, top_k: tl.constexpr, overlap: tl.constexpr):
    _await_previous_kernel(overlap)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    total = tl.zeros([_CHUNK], tl.float32)
    for slot in tl.static_range(top_k):
        pair = token * top_k + slot
        row = pair if places is None else tl.load(places + pair).to(tl.int64)
        values = tl.load(rows + row * width + columns, mask=columns < tl.where(row >= 0, width, 0), other=0)
        total += values.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(out + token * width + columns, total, mask=columns < width)
