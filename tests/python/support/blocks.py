"""Seeded whole blocks, with their references."""

import dataclasses
import functools

import pytest
import torch

import moesaic as ms
from moesaic import _reference
from moesaic._weights.experts import select_expert
from support.cases import seeded
from support.pairings import STORED_SCALES, Case, Pairing, Size, random_matrices, uneven_values

SIZE = Size(416, 128)

# The settings of each router in docs/routers.md. A bias stands for a random one.
ROUTERS = {
    "olmoe": {"renormalize": False},
    "qwen": {"renormalize": True},
    "gpt_oss": {"renormalize": True, "bias": torch.bfloat16},
    "minimax": {"renormalize": True, "scoring": "sigmoid", "selection_bias": torch.float32},
    "deepseek_v3": {
        "renormalize": True,
        "scoring": "sigmoid",
        "selection_bias": torch.float32,
        "num_groups": 4,
        "top_groups": 2,
        "scale": 2.5,
    },
    "deepseek_v4": {
        "renormalize": True,
        "scoring": "sqrtsoftplus",
        "selection_bias": torch.bfloat16,
        "scale": 1.5,
    },
}
_TENSORS = ("weight", "bias", "selection_bias")


@dataclasses.dataclass(frozen=True)
class BlockCase:
    router: dict
    experts: dict
    shared: dict | None  # As one expert.
    weigher: torch.Tensor | None
    x: torch.Tensor

    def but(self, **members):
        return dataclasses.replace(self, **members)

    @property
    def inputs(self):
        return (self.x,)

    @property
    def dtype(self):
        return self.x.dtype

    @property
    def shared_weights(self):
        """What `load_weights` takes."""
        matrices = {
            name: select_expert(self.shared[name], 0)
            for name in ("gate", "up", "down")
            if name in self.shared
        }
        biases = {name: bias[0] for name, bias in self.shared.items() if name.endswith("_bias")}
        return matrices | biases | {"input_scales": self.shared.get("input_scales")}

    def build(self, backend, batch_invariant=False, **options):
        device = backend.device
        router = {
            name: value.to(device, copy=True) if name in _TENSORS else value
            for name, value in self.router.items()
        }
        experts = backend.make(ms.MoE, **self.experts, batch_invariant=batch_invariant, **options)
        shared = self.shared and ms.SharedExperts(
            **self.shared_weights,
            activation=self.shared["activation"],
            input_format=self.shared["input_format"],
            weigher=None if self.weigher is None else self.weigher.to(device, copy=True),
            device=device,
            batch_invariant=batch_invariant,
        )
        return ms.MoEBlock(ms.Router(**router), experts, shared)

    @functools.cached_property
    def routing(self):
        settings = {name: value for name, value in self.router.items() if name not in ("weight", "bias")}
        logits = self.x.double() @ self.router["weight"].double().T + self.router.get("bias", 0)
        return ms.route(logits.float(), **settings)

    @functools.cached_property
    def expected_shared(self):
        ones = torch.ones(len(self.x), 1)
        gates = (
            ones if self.weigher is None else (self.x.double() @ self.weigher.double().T).sigmoid().float()
        )
        return _reference.moe(self.x, (0 * ones).int(), gates, **self.shared)

    @functools.cached_property
    def expected(self):
        routed = _reference.moe(self.x, *self.routing, **self.experts)
        return routed if self.shared is None else routed + self.expected_shared

    def check(self, actual, expected=None):
        Case(ms.MoE, self.experts, (), self.dtype).check(
            actual, self.expected if expected is None else expected
        )

    def check_on(self, backend, **options):
        """With outputs and a workspace that hold anything. Returns the block."""
        block, device = self.build(backend, **options), backend.device
        workspace = torch.full([block.workspace_bytes(len(self.x))], 0xFF, dtype=torch.uint8, device=device)
        ids, weights = (torch.full_like(each, -7, device=device) for each in self.routing)
        out = torch.full_like(self.x, torch.nan, device=device)
        assert (
            block(self.x.to(device), out=out, workspace=workspace, topk_ids=ids, topk_weights=weights) is out
        )
        assert ids.tolist() == self.routing[0].tolist()
        # A logit's error is a few FP32 roundings of its terms, and a weight's relative error is about that.
        torch.testing.assert_close(weights.cpu(), self.routing[1], rtol=1e-4, atol=1e-9)
        self.check(out.cpu())
        return block


def _experts(pairing, num_experts, size, activation, biases, seed):
    hidden, intermediate = size
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    arguments, generator = {"input_format": pairing.input_format, "activation": activation}, seeded(seed)
    for idx, (name, shape) in enumerate(shapes.items()):
        if name == "gate" and activation == "relu2":
            continue
        arguments[name] = random_matrices(pairing.format, (num_experts, *shape), 3 * seed + idx)
        if biases:
            arguments[f"{name}_bias"] = torch.randn(num_experts, shape[0], generator=generator) / 2
    if scale := STORED_SCALES.get(pairing.input_format):
        arguments["input_scales"] = tuple(scale * (1 + torch.rand(2, generator=generator)))
    return arguments


@functools.cache
def block_case(
    pairing,
    num_tokens,
    size=SIZE,
    *,
    router="qwen",
    router_dtype=None,
    num_experts=12,
    top_k=3,
    shared=1.0,
    shared_pairing=None,
    gated=True,
    activation="swiglu",
    biases=False,
    dtype=None,
    seed=0,
):
    """`shared` is the shared experts' intermediate size over the routed ones', or 0."""
    dtype, generator = dtype or pairing.dtype, seeded(200 + seed)

    def rows(count):
        return (torch.randn(count, size.k, generator=generator) / size.k**0.5).to(router_dtype or dtype)

    settings = {
        name: (torch.randn(num_experts, generator=generator) / 4).to(value) if name in _TENSORS else value
        for name, value in ROUTERS[router].items()
    }
    shared_size = Size(size.k, int(size.n * shared))
    return BlockCase(
        router={"weight": rows(num_experts), "top_k": top_k, **settings},
        experts=_experts(pairing, num_experts, size, activation, biases, seed),
        shared=_experts(shared_pairing or pairing, 1, shared_size, activation, biases, seed + 50)
        if shared
        else None,
        weigher=rows(1) if shared and gated else None,
        x=uneven_values(generator, num_tokens, size.k).to(dtype),
    )


NVFP4, FP8, BF16 = Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("bf16")

# One token, a batch that the launch routes, one that it does not, and one that cuBLAS multiplies.
for_each_route = pytest.mark.parametrize("num_tokens", [1, 11, 40, 300], ids="t{}".format)
