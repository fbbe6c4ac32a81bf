"""What each routine calls, on data drawn as FlashInfer's benchmark draws it."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import torch

from moesaic import _reference
from moesaic._calls.plan import Plan, plan
from moesaic._weights.experts import select_expert, stack_experts, stored_bytes
from moesaic._weights.quantized import QuantizedTensor, quantize
from moesaic.bench import formulas
from moesaic.bench.accuracy import error_limit
from moesaic.bench.formats import Formats
from moesaic.bench.memory import require_memory
from moesaic.bench.shapes import ExpertShape, LinearShape, Shape
from moesaic.bench.workload import Call, Gaussian
from moesaic.compat import flashinfer
from moesaic.compat.flashinfer import SfLayout
from moesaic.compat.flashinfer._layouts import swizzle
from moesaic.compat.flashinfer._moe import ACTIVATIONS
from moesaic.compat.flashinfer._testlist.flags import ACTIVATION_TYPES, product_format

_EXPERT_DEVIATION = 0.1  # Of the tokens and of the weights.


class Routine(Protocol):
    shape: Shape
    num_tokens: int
    plan: Plan
    max_error: float
    flops: int
    expert_bytes: int  # What a call reads for each expert that it hits.
    columns: dict[str, Any]  # Those of the CSV that it knows better than the flags do.

    def counted_bytes(self, experts_hit: float) -> float:
        """What FlashInfer's bandwidth is of."""

    def calls(self) -> Iterator[Call]: ...

    def copy_weights(self) -> torch.Tensor:
        """A clone of one tensor of scales. That has all the weights converted into new memory."""

    def run(self, copy: torch.Tensor, call: Call) -> torch.Tensor: ...

    def expected(self, call: Call, rows: list[int]) -> torch.Tensor:
        """Those rows of the output, in FP64."""


class Experts:
    def __init__(self, flags: argparse.Namespace, device: torch.device) -> None:
        hidden, intermediate = flags.hidden_size, flags.intermediate_size
        num_experts, top_k, num_tokens = flags.num_experts, flags.top_k, flags.num_tokens
        if top_k > num_experts:
            raise ValueError(f"--top_k is {top_k}, but must be at most --num_experts, {num_experts}.")
        if flags.local_num_experts not in (None, 0, num_experts):
            raise ValueError(
                f"--local_num_experts is {flags.local_num_experts}, but must equal --num_experts, "
                f"{num_experts}. To time a share of the experts, use `moesaic bench --shape LofExHxI-topK`."
            )
        activation_name, activation = ACTIVATION_TYPES[flags.activation_type]
        self._activation = ACTIVATIONS[activation]
        self._input_format = "nvfp4" if flags.b12x_quant_mode == "nvfp4" else None
        self.shape: Shape = ExpertShape("experts", hidden, intermediate, num_experts, top_k)
        self.num_tokens = num_tokens
        self.plan = plan(
            format="nvfp4",
            input_format=self._input_format,
            activation=self._activation,
            hidden=hidden,
            intermediate=intermediate,
            num_experts=num_experts,
            top_k=top_k,
            num_tokens=num_tokens,
            gpu=device,
        )
        self.max_error = error_limit(self.shape, Formats("nvfp4", self._input_format))
        self._w1_parts = ("up",) if activation == "relu2" else ("up", "gate")
        expert_weights = (len(self._w1_parts) + 1) * hidden * intermediate
        self.flops = 2 * num_tokens * top_k * expert_weights
        self.expert_bytes: int = expert_weights * 9 // 16
        batch_bytes = 8 * num_tokens * (hidden + num_experts)
        require_memory(
            3 * num_experts * self.expert_bytes + batch_bytes, device, "the weights and the tokens"
        )
        self.columns = {
            "local_num_experts": num_experts,
            "input_dtype": torch.bfloat16,
            "weight_dtype": torch.bfloat16,
            "fp4_mode": flags.b12x_quant_mode,
            "activation_type": activation_name,
        }

        options = {
            "num_experts": num_experts,
            "top_k": top_k,
            "activation": activation,
            "quant_mode": flags.b12x_quant_mode,
        }
        wrapper = flashinfer.B12xMoEWrapper(  # Made either way, for its refusals, before any weights are.
            **options,
            hidden_size=hidden,
            intermediate_size=intermediate,
            use_cuda_graph=not flags.no_cuda_graph,
            max_num_tokens=num_tokens,
            device=device,
        )
        self._gaussian = Gaussian(device, flags.random_seed)
        self._x = self._gaussian(num_tokens, hidden, deviation=_EXPERT_DEVIATION).bfloat16()
        function = partial(flashinfer.b12x_fused_moe, **options, output=torch.empty_like(self._x))
        ones = torch.ones(num_experts, device=device)
        self._call = partial(
            function if flags.use_functional_api else wrapper.run,
            w1_alpha=ones,
            w2_alpha=ones,
            fc2_input_scale=ones[:1],
        )
        self._w1, self._w1_sf = self._draw_matrices(len(self._w1_parts) * intermediate, hidden, ones[:1])
        self._w2, self._w2_sf = self._draw_matrices(hidden, intermediate, ones[:1])

    def counted_bytes(self, experts_hit: float) -> float:
        return 2 * self._x.nbytes + experts_hit * self.expert_bytes

    def calls(self) -> Iterator[Call]:
        while True:
            logits, ids = self._gaussian(self.num_tokens, self.shape.num_experts).topk(self.shape.top_k)
            yield Call(self._x, (ids.int(), logits.softmax(-1)))

    def copy_weights(self) -> torch.Tensor:
        return self._w2_sf.clone()

    def run(self, copy: torch.Tensor, call: Call) -> torch.Tensor:
        return self._call(call.x, self._w1.data, self._w1_sf, self._w2.data, copy, *call.routing)

    def expected(self, call: Call, rows: list[int]) -> torch.Tensor:
        ids, shares = (tensor[rows] for tensor in call.routing)
        experts_hit, places = ids.unique(return_inverse=True)  # The reference is slow, so it gets no others.
        w1, down = (
            stack_experts([select_expert(matrices, idx) for idx in experts_hit.tolist()])
            for matrices in (self._w1, self._w2)
        )
        assert isinstance(w1, QuantizedTensor)
        chunks = (member.chunk(len(self._w1_parts), dim=1) for member in (w1.data, w1.scales))
        parts: dict[str, Any] = {
            name: QuantizedTensor("nvfp4", codes, scales, 1.0)
            for name, codes, scales in zip(self._w1_parts, *chunks, strict=True)
        }
        return _reference.moe(
            call.x[rows],
            places,
            shares,
            **parts,
            down=down,
            activation=self._activation,
            input_format=self._input_format,
            input_scales=(1.0, 1.0) if self._input_format else None,
        )

    def _draw_matrices(
        self, num_rows: int, k: int, one: torch.Tensor
    ) -> tuple[QuantizedTensor, torch.Tensor]:
        """With their scales also in FlashInfer's view."""
        num_experts = self.shape.num_experts
        draw = partial(self._gaussian, num_rows, k, deviation=_EXPERT_DEVIATION)
        matrices = stack_experts(
            [quantize(draw().bfloat16(), "nvfp4", scale=one) for _ in range(num_experts)]
        )
        assert isinstance(matrices, QuantizedTensor)
        swizzled = swizzle(matrices.scales.view(torch.uint8), SfLayout.layout_128x4).contiguous()
        return matrices, flashinfer.convert_sf_to_mma_layout(swizzled, num_rows, k, num_experts)


class Product:
    def __init__(self, flags: argparse.Namespace, device: torch.device) -> None:
        m, n, k, format = flags.m, flags.n, flags.k, product_format(flags)
        dtype = getattr(torch, flags.out_dtype)
        self.shape: Shape = LinearShape("product", out_features=n, in_features=k)
        self.num_tokens = m
        self.plan = plan(
            format=format, input_format=format, in_features=k, out_features=n, num_tokens=m, gpu=device
        )
        self.max_error = error_limit(self.shape, Formats(format))  # The tokens are rounded beforehand.
        self.flops = 2 * m * n * k
        require_memory(12 * (m + n) * k + 2 * m * n, device, "the matrices")
        self.columns = {"input_dtype": format, "out_dtype": dtype}

        gaussian = Gaussian(device, flags.random_seed)
        self._a, self._b = (quantize(gaussian(num_rows, k).bfloat16(), format) for num_rows in (m, n))
        self.expert_bytes = stored_bytes(self._b)
        # FlashInfer's benchmark lays MXFP4's scales out in 128 x 4 whatever the flag.
        is_8x4 = flags.use_nvfp4 and not flags.use_128x4_sf_layout
        a_layout = SfLayout.layout_8x4 if is_8x4 else SfLayout.layout_128x4
        self._a_sf = swizzle(self._a.scales.view(torch.uint8), a_layout).contiguous()
        self._b_sf = swizzle(self._b.scales.view(torch.uint8), SfLayout.layout_128x4).contiguous()
        a_scale, b_scale = self._a.global_scale, self._b.global_scale
        self._out = torch.empty(m, n, dtype=dtype, device=device)
        self._call = partial(
            flashinfer.mm_fp4,
            alpha=None if a_scale is None or b_scale is None else a_scale * b_scale,
            out_dtype=dtype,
            out=self._out,
            block_size=16 if flags.use_nvfp4 else 32,
            use_8x4_sf_layout=is_8x4,
            use_nvfp4=flags.use_nvfp4,
        )

    def counted_bytes(self, experts_hit: float) -> float:
        return self._a.data.nbytes + self._b.data.nbytes + self._out.nbytes

    def calls(self) -> Iterator[Call]:
        return itertools.repeat(Call(self._a.data))

    def copy_weights(self) -> torch.Tensor:
        return self._b_sf.clone()

    def run(self, copy: torch.Tensor, call: Call) -> torch.Tensor:
        return self._call(call.x, self._b.data.T, self._a_sf, copy.T)

    def expected(self, call: Call, rows: list[int]) -> torch.Tensor:
        return formulas.product(self._a.dequantize()[rows], self._b)
