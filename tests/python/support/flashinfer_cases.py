"""Tensors as FlashInfer's callers hold them, and its formulas, written without the code under test."""

import torch

import moesaic as ms
from moesaic.compat import flashinfer
from support.cases import Shape, random_batch, seeded

SMALL = Shape(num_experts=4, hidden=160, intermediate=96)  # No whole number of scale tiles.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def code_values(codes):
    codes = codes.cpu().long()
    return E2M1[torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)]


def swizzled(scales, tile_rows=128):
    """Puts each of [R, C] bytes at its offset."""
    num_rows, num_columns = scales.shape
    row_tiles, column_tiles = -(-num_rows // tile_rows), -(-num_columns // 4)
    r, c = torch.meshgrid(torch.arange(num_rows), torch.arange(num_columns), indexing="ij")
    in_tile = r % 32 * 16 + r % 128 // 32 * 4 if tile_rows == 128 else r % 8 * 4
    result = torch.zeros(row_tiles * tile_rows, column_tiles * 4, dtype=torch.uint8)
    offsets = (r // tile_rows * column_tiles + c // 4) * tile_rows * 4 + in_tile + c % 4
    result.view(-1)[offsets] = scales.cpu().view(torch.uint8)
    return result


def unscaled(quantized):
    """Codes times block scales, in FP64."""
    one = 1.0 if quantized.format == "nvfp4" else None
    return ms.QuantizedTensor(quantized.format, quantized.data, quantized.scales, one).dequantize().double()


def as_arguments(name, quantized, device):
    num_experts, num_rows, k = quantized.shape
    stacked = torch.cat([swizzled(scales) for scales in quantized.scales]).to(device)
    block_size = k // quantized.scales.shape[-1]
    return {
        f"{name}_weight": quantized.data.to(device, copy=True),
        f"{name}_weight_sf": flashinfer.convert_sf_to_mma_layout(
            stacked, num_rows, k, num_experts, block_size
        ),
    }


class ExpertCase:
    """`arguments` are those of the wrapper's `run`, and `options` the others."""

    def __init__(self, device, quant_mode="nvfp4", *, seed=0, gain=1, shape=SMALL, **options):
        generator, (num_experts, hidden, intermediate) = seeded(seed), shape
        format = "mxfp4" if quant_mode == "mxfp4" else "nvfp4"
        w1_rows = intermediate * (1 if options.get("activation") == "relu2" else 2)
        self.w1, self.w2 = (
            ms.quantize(torch.randn(num_experts, num_rows, k, generator=generator) * gain / k**0.5, format)
            for num_rows, k in ((w1_rows, hidden), (hidden, intermediate))
        )

        def around(value):
            return (value * (0.5 + torch.rand(num_experts, generator=generator))).to(device)

        x, ids, shares = random_batch(9, shape=shape).to(device)
        self.options = {"num_experts": num_experts, "top_k": 2, "quant_mode": quant_mode, **options}
        self.arguments = {
            "x": x,
            **as_arguments("w1", self.w1, device),
            **as_arguments("w2", self.w2, device),
            "token_selected_experts": ids,
            "token_final_scales": shares,
            "w1_alpha": around(1 / gain if format == "mxfp4" else self.w1.global_scale),
            "w2_alpha": around(1 / gain if format == "mxfp4" else self.w2.global_scale),
        }
        if quant_mode == "nvfp4":
            self.arguments |= {"input_global_scale": around(0.01), "fc2_input_scale": around(0.02)}
            self.arguments["w2_alpha"] *= self.arguments["fc2_input_scale"]

    def run(self, **changes):
        return flashinfer.b12x_fused_moe(**(self.options | self.arguments | changes))

    def expected(self, **changes):
        given = {
            name: value.cpu() if isinstance(value, torch.Tensor) else value
            for name, value in (self.options | self.arguments | changes).items()
        }
        w1, w2, mode = unscaled(self.w1), unscaled(self.w2), given["quant_mode"]

        def of_expert(name, expert_idx):
            return None if given.get(name) is None else given[name].expand(len(w1))[expert_idx].item()

        def rounded(row, scale):
            """About row / scale in nvfp4 mode."""
            if mode == "w4a16":
                return row.double()
            return unscaled(ms.quantize(row[None].float(), mode, scale=scale if mode == "nvfp4" else None))[0]

        out = torch.zeros(given["x"].shape, dtype=torch.float64)
        for token, (row, ids) in enumerate(zip(given["x"], given["token_selected_experts"], strict=True)):
            for e, share in zip(ids.tolist(), given["token_final_scales"][token].tolist(), strict=True):
                first, second = of_expert("w1_alpha", e), of_expert("w2_alpha", e)
                if given.get("source_format") == "compressed_tensors":
                    first, second = 1 / first, 1 / second
                input_scale = of_expert("input_global_scale", e) if mode == "nvfp4" else None
                hidden = first * (input_scale or 1) * (w1[e] @ rounded(row, input_scale or first))
                activated = rounded(activate(hidden, given), of_expert("fc2_input_scale", e))
                out[token] += share * second * (w2[e] @ activated)
        return out


def activate(hidden, given):
    activation, limit = given.get("activation", "silu"), given.get("swiglu_limit") or torch.inf
    if activation == "relu2":
        return hidden.relu().square()
    up, gate = hidden.chunk(2)
    up, gate = up.clamp(-limit, limit), gate.clamp(max=limit)
    if activation == "silu":
        return gate * gate.sigmoid() * up
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    return gate * (given.get("swiglu_alpha", 1.702) * gate).sigmoid() * (up + given.get("swiglu_beta", 1))


class ProductCase:
    def __init__(self, device, format="nvfp4", *, m=5, n=40, k=96, seed=0, gain=1):
        self.a = ms.quantize(torch.randn(m, k, generator=seeded(100)), format)
        self.b = ms.quantize(gain * torch.randn(n, k, generator=seeded(seed)), format)
        alpha = self.a.global_scale * self.b.global_scale if format == "nvfp4" else torch.tensor(0.3 / gain)
        self.arguments = {
            "a": self.a.data.to(device),
            "b": self.b.data.to(device, copy=True).T,
            "a_descale": swizzled(self.a.scales).to(device),
            "b_descale": swizzled(self.b.scales).to(device).T,
            "alpha": alpha.to(device),
            "block_size": 16 if format == "nvfp4" else 32,
            "use_nvfp4": format == "nvfp4",
        }

    def run(self, **changes):
        return flashinfer.mm_fp4(**(self.arguments | changes))

    def expected(self, **changes):
        alpha = (self.arguments | changes)["alpha"]
        return (1 if alpha is None else alpha.item()) * unscaled(self.a) @ unscaled(self.b).T
