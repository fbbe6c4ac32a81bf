"""The transport for ranks that cannot write to each other's memory: collectives around the local layer."""

import dataclasses
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moesaic._calls.layer import Tokens
from moesaic._calls.plan import Plan
from moesaic._modules.moe import MoE
from moesaic._native import device_index, lib
from moesaic._parallel.ranks import ProcessRanks
from moesaic._parallel.roll_call import RollCall
from moesaic._parallel.transport import Batch, Limits, Spread, stored_input_scale
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.quantized import STORED_SCALE_FORMATS, QuantizedTensor, quantize_tokens


class AllToAllTransport:
    name = "all_to_all"

    def __init__(self, ranks: ProcessRanks, limits: Limits, device: torch.device) -> None:
        self.ranks, self.limits = ranks, limits
        has_nccl = "nccl" in dist.get_backend_config(ranks.group)
        self._wire_device = device if device.type == "cuda" and has_nccl else torch.device("cpu")
        self.reset()

    def route(self, experts: MoE, spread: Spread) -> "AllToAllRoute":
        return AllToAllRoute(self, spread)

    def check(self) -> None:
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)

    def reset(self) -> None:
        self._roll_call = RollCall(self.ranks, self.limits.timeout)
        self._failure: Exception | None = None

    def fail(self, error: Exception) -> None:
        self._failure = type(error)(*error.args)  # Without the traceback, which holds tensors.

    def trade_counts(self, counts: list[int], tag: list[int]) -> list[int]:
        """Of the rows that go to each rank, for those of the rows that come from each."""
        messages = torch.tensor([[count, *tag] for count in counts], device="cpu")
        replies: list[list[int]] = self._roll_call.trade(messages).tolist()
        if others := [rank for rank, (_, *theirs) in enumerate(replies) if theirs != tag]:
            raise RuntimeError(
                f"A call found rank {others[0]} out of step: in another layer, or with another type of "
                "token or stored input scale. That call's output is NaN, and later ones are refused until "
                "every rank calls reset()."
            )
        return [count for count, *_ in replies]

    def trade_rows(
        self, fields: Sequence[torch.Tensor], counts: list[int], arrivals: list[int]
    ) -> list[torch.Tensor]:
        """Each field has a row for each row sent. They travel side by side, as bytes."""
        widths = [field.shape[1] * field.itemsize for field in fields]
        sent = torch.cat([_retyped(field, torch.uint8) for field in fields], dim=1).to(self._wire_device)
        received = sent.new_empty(sum(arrivals), sum(widths))
        deadline = time.monotonic() + self.limits.timeout
        try:
            work: Any = dist.all_to_all_single(
                received, sent, arrivals, counts, self.ranks.group, async_op=True
            )
            work.wait(timedelta(seconds=self.limits.timeout))
        except RuntimeError:
            self._roll_call.find_missing(deadline)
            raise
        parts = received.to(fields[0].device).split(widths, dim=1)
        return [_retyped(part, field.dtype) for part, field in zip(parts, fields, strict=True)]


class AllToAllRoute:
    def __init__(self, transport: AllToAllTransport, spread: Spread) -> None:
        self._transport, self._spread = transport, spread
        self._limits = transport.limits

    def plan(self, experts: MoE, num_tokens: int) -> Plan:
        plan = experts.plan(self._limits.num_ranks * num_tokens, self._limits.top_k)
        return dataclasses.replace(plan, workspace_bytes=self.workspace_bytes(experts))

    def workspace_bytes(self, experts: MoE) -> int:
        return experts.workspace_bytes(self._limits.num_ranks * self._limits.max_tokens, self._limits.top_k)

    def run(self, experts: MoE, batch: Batch, workspace: torch.Tensor | None) -> None:
        self._transport.check()
        if batch.x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "The all_to_all transport waits for the GPU, so it cannot be captured in a graph."
            )
        device_idx = device_index(experts.packed.device)
        lib.spread_check_call(self._limits, device_idx, *batch, workspace, self.workspace_bytes(experts))
        try:
            batch.out.copy_(self._exchange(experts, batch, workspace))
        except (RuntimeError, TimeoutError) as error:
            batch.out.fill_(torch.nan)
            self._transport.fail(error)
            raise

    def _exchange(self, experts: MoE, batch: Batch, workspace: torch.Tensor | None) -> torch.Tensor:
        x, ids, weights, _ = batch
        transport, spread = self._transport, self._spread
        firsts = torch.tensor([0, *spread.expert_counts], device=x.device).cumsum(0)[:, None, None]
        is_sent = ((firsts[:-1] <= ids) & (ids < firsts[1:])).any(-1)  # [rank, token]
        tokens, counts = is_sent.nonzero()[:, 1], is_sent.sum(1).tolist()
        ids = ids.long().clamp(-1, sum(spread.expert_counts)).int()

        token_format = experts.input_format if spread.rounds_before_sending else None
        scale = stored_input_scale(experts) if token_format in STORED_SCALE_FORMATS else None
        scale_bits = 0 if scale is None else int(scale.view(torch.int32))
        arrivals = transport.trade_counts(
            counts, [spread.layer_id, list(PLAIN_FORMATS).index(x.dtype), scale_bits]
        )
        fields = [ids[tokens], weights.float()[tokens], *_encode_tokens(x[tokens], token_format, scale)]
        ids, weights, *rows = transport.trade_rows(fields, counts, arrivals)

        if experts.expert_map is None:
            ids = ids - sum(spread.expert_counts[: transport.ranks.rank])
        results = x.new_empty(len(ids), x.shape[1])
        experts(_decode_tokens(rows, token_format, scale), ids, weights, out=results, workspace=workspace)

        returned = transport.trade_rows(_encode_results(results, spread.combine_format), arrivals, counts)
        terms = _decode_results(returned, spread.combine_format)
        sums = torch.zeros_like(x, dtype=torch.float32)
        for rank_tokens, rank_terms in zip(tokens.split(counts), terms.split(counts), strict=True):
            sums[rank_tokens] += rank_terms
        return sums


def _retyped(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes in each row, whatever its strides and alignment."""
    result = rows.new_empty(len(rows), rows.shape[1] * rows.itemsize // dtype.itemsize, dtype=dtype)
    result.view(rows.dtype).copy_(rows)
    return result


def _encode_tokens(x: torch.Tensor, format: str | None, scale: torch.Tensor | None) -> list[torch.Tensor]:
    if format is None:
        return [x]
    rounded = quantize_tokens(x, format, scale)
    return [rounded.data] if format == "fp8_tensor" else [rounded.data, rounded.scales]


def _decode_tokens(fields: list[torch.Tensor], format: str | None, scale: torch.Tensor | None) -> Tokens:
    if format is None:
        return fields[0]
    members = fields if scale is None else [*fields, scale]
    return QuantizedTensor(format.removesuffix("_ue8m0"), *members)


def _encode_results(rows: torch.Tensor, format: str | None) -> list[torch.Tensor]:
    """In NVFP4, each row has a second scale of its own."""
    if format is None:
        return [rows]
    if format == "mxfp8":
        return _encode_tokens(rows, format, None)
    row_scales = (rows.abs().amax(1, keepdim=True).float() / (6 * 448)).clamp(min=2.0**-100)
    return [*_encode_tokens(rows / row_scales, format, rows.new_ones((), dtype=torch.float32)), row_scales]


def _decode_results(fields: list[torch.Tensor], format: str | None) -> torch.Tensor:
    if format is None:
        return fields[0]
    if format == "mxfp8":
        return QuantizedTensor(format, *fields).dequantize()
    data, scales, row_scales = fields
    return QuantizedTensor(format, data, scales, 1.0).dequantize() * row_scales
