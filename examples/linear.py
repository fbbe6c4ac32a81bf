"""Fuses three FP8 projections into one linear layer with FP8 inputs, and checks it with plain torch."""

import torch

import moesaic as ms

num_tokens, hidden, part_rows = 8, 512, (512, 128, 128)
problem = {"format": "fp8_tensor", "input_format": "fp8_channel", "num_tokens": num_tokens}
on_gpu, _ = ms.supports(**problem, in_features=hidden, out_features=sum(part_rows), gpu=torch.device("cuda"))
device = "cuda" if on_gpu else "cpu"

# Q, K and V are quantised apart, as in a checkpoint, and each keeps its own scale.
torch.manual_seed(0)
parts = [ms.quantize(torch.randn(rows, hidden, device=device) / rows, "fp8_tensor") for rows in part_rows]
bias = torch.randn(sum(part_rows), device=device) / 10
qkv = ms.Linear(parts, bias=bias, input_format="fp8_channel")

x = torch.randn(num_tokens, hidden, dtype=torch.bfloat16, device=device)
y = qkv(x)  # Rounds each token to FP8 in the same launch.

rounded_x = ms.quantize(x, "fp8_channel").dequantize()
expected = rounded_x @ torch.cat([part.dequantize() for part in parts]).T + bias
print(qkv.plan(num_tokens))
print(f"relative error {(y - expected).norm() / expected.norm():.1e}")
