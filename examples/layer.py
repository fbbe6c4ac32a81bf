"""Quantises an expert layer to NVFP4, runs it on a GPU if one can be used, and checks it with plain torch."""

import torch

import moesaic as ms

num_tokens, top_k, num_experts, hidden, intermediate = 8, 2, 16, 512, 256
on_gpu, reason = ms.supports(
    format="nvfp4",
    hidden=hidden,
    intermediate=intermediate,
    num_experts=num_experts,
    top_k=top_k,
    num_tokens=num_tokens,
    gpu=torch.device("cuda"),
)
if not on_gpu:
    print(f"Using the CPU: {reason}")
device = "cuda" if on_gpu else "cpu"

torch.manual_seed(0)
gate = ms.quantize(torch.randn(num_experts, intermediate, hidden, device=device) / hidden**0.5, "nvfp4")
up = ms.quantize(torch.randn(num_experts, intermediate, hidden, device=device) / hidden**0.5, "nvfp4")
down = ms.quantize(torch.randn(num_experts, hidden, intermediate, device=device) / intermediate**0.5, "nvfp4")
moe = ms.MoE(gate=gate, up=up, down=down)

x = torch.randn(num_tokens, hidden, dtype=torch.bfloat16, device=device)
topk_weights, topk_ids = torch.randn(num_tokens, num_experts, device=device).softmax(-1).topk(top_k)
y = moe(x, topk_ids, topk_weights)

g, u = (torch.einsum("tkih,th->tki", q.dequantize()[topk_ids], x.float()) for q in (gate, up))
expected = torch.einsum(
    "tk,tki,tkhi->th", topk_weights, torch.nn.functional.silu(g) * u, down.dequantize()[topk_ids]
)
print(moe.plan(num_tokens, top_k))
print(f"relative error {(y - expected).norm() / expected.norm():.1e}")
