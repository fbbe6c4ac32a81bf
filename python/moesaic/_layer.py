"""The library's expert layer: a configuration bound to a device. It owns no tensors."""

import functools
import weakref
import zlib

import torch

from moesaic._native import device_index, lib
from moesaic._plan import Config, Plan, from_fields
from moesaic._quantized import QuantizedTensor, as_fields
from moesaic._workspace import default_workspace


class Layer:
    def __init__(self, config: Config, device: torch.device, engine: str | None, max_sms: int | None) -> None:
        handle = lib.moe_create(tuple(config), device_index(device), engine, max_sms)
        weakref.finalize(self, lib.moe_destroy, handle).atexit = False  # Other threads may still be calling.
        self.device = device
        self.packed_shape = (config.num_experts, lib.moe_expert_bytes(handle))
        self._handle = handle
        # Every call asks, and a look-up here is quicker than planning.
        self._workspace_bytes = functools.lru_cache(maxsize=1024)(
            lambda num_tokens, top_k: from_fields(lib.moe_plan(handle, num_tokens, top_k)).workspace_bytes
        )

    def plan(self, num_tokens: int, top_k: int) -> Plan:
        return from_fields(lib.moe_plan(self._handle, num_tokens, top_k))

    def pack(
        self, gate: QuantizedTensor, up: QuantizedTensor, down: QuantizedTensor, packed: torch.Tensor
    ) -> None:
        weights = [matrices.to(self.device) for matrices in (gate, up, down)]
        lib.moe_pack(self._handle, *map(as_fields, weights), packed)

    def run(
        self,
        packed: torch.Tensor,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        out: torch.Tensor,
        workspace: torch.Tensor | None,
    ) -> None:
        if workspace is None:
            workspace = default_workspace(self.device, self._workspace_bytes(*topk_ids.shape))
        lib.moe_run(self._handle, packed, x, topk_ids, topk_weights, out, workspace)


@functools.cache
def layout_fingerprint() -> int:
    """A checksum of what a small fixed layer packs to, which changes when the packed layout does."""
    num_experts, size = 2, 144

    def matrices(seed: int) -> QuantizedTensor:
        values = (torch.arange(num_experts * size * size // 2, device="cpu") + seed) ** 2 % 251
        data = values.to(torch.uint8).view(num_experts, size, size // 2)
        return QuantizedTensor("nvfp4", data, (data[..., ::8] // 2).view(torch.float8_e4m3fn), float(seed))

    layer = Layer(Config("nvfp4", size, size, num_experts, "swiglu"), torch.device("cpu"), None, None)
    packed = torch.empty(layer.packed_shape, dtype=torch.uint8, device="cpu")
    layer.pack(matrices(1), matrices(2), matrices(3), packed)
    return zlib.crc32(packed.numpy().tobytes())
