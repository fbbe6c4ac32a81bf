"""Adds gpt-oss's sinks to SGLang's attention in plain torch."""

import functools
from unittest import mock

import torch
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS


def _attend(sinks, q, k, v, *, attn_mask=None, scale, is_causal, **_):
    """A sink takes its share of the softmax, and has no value."""
    k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q.float() @ k.mT * scale
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., :-1] @ v).to(q.dtype)


class _Backend(torch_native_backend.TorchNativeAttnBackend):
    def forward(self, *args, sinks=None, **kwargs):
        if sinks is None:
            return super().forward(*args, **kwargs)
        attend = functools.partial(_attend, sinks)
        with mock.patch.object(torch_native_backend, "scaled_dot_product_attention", attend):
            return super().forward(*args, **kwargs)


def register():
    """SGLang allows that model only the second, and without AMX takes the first for it."""
    ATTENTION_BACKENDS.update(torch_native=_Backend, intel_amx=_Backend)
