"""Under torch.compile and torch.export, a call is one operator, with the eager call's bits."""

import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moesaic as ms
from support.cases import Backend, assert_same_bits, seeded
from support.pairings import Pairing, for_both_layers, for_pairings, linear_case, moe_case, quantized_tokens

SOME = [Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("fp16")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@for_both_layers
@for_pairings(SOME)
def test_one_graph_serves_every_batch(device, make_case, pairing):
    layer = make_case(pairing, 3, biases=True).build(Backend(device, None))
    compiled = traced(layer, dynamic=True)
    for num_tokens in (3, 17, 70):
        inputs = make_case(pairing, num_tokens, biases=True).inputs_on(device)
        with torch.compiler.set_stance("default" if num_tokens == 3 else "fail_on_recompile"):
            assert_same_bits(compiled(*inputs), layer(*inputs))


@for_both_layers
def test_quantized_tokens_an_output_and_a_workspace_are_traced(device, make_case):
    case = make_case(Pairing("nvfp4", "nvfp4"), 5)
    layer, (x, *routing) = case.build(Backend(device, None)), case.inputs_on(device)
    x = quantized_tokens(x, "nvfp4")
    expected = layer(x, *routing)
    assert_same_bits(traced(layer)(x, *routing), expected)

    out = torch.zeros_like(expected)
    workspace = torch.empty(case.workspace_bytes(layer), dtype=torch.uint8, device=device)
    traced(layer)(x, *routing, out=out, workspace=workspace)
    assert_same_bits(out, expected)
    with pytest.raises(ValueError, match="workspace has 8 bytes"):
        traced(layer)(x, *routing, workspace=workspace[:8])


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        case = moe_case(Pairing("nvfp4"), 1).but(activation=ms.Activation("swiglu_oai", limit=3))
        self.experts = case.build(Backend(device, None))
        self.router = ms.Linear(
            torch.randn(5, self.experts.hidden, generator=seeded(0)).bfloat16().to(device)
        )

    def forward(self, x):
        x = 2 * x
        return -self.experts(x, *ms.route(self.router(x), 2, renormalize=True))


def block_and_tokens(device, seed=0):
    block = Block(device)
    return block, torch.randn(2, 3, block.experts.hidden, generator=seeded(seed)).to(device, torch.bfloat16)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")  # torch 2.11 captures one for its pool.
def test_a_block_compiles_with_inductor(device, monkeypatch):
    # Inductor would spend most of the time on trying out vector instructions, for its own C++.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    block, x = block_and_tokens(device)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)
    for scale in range(1, 5):  # A CUDA graph is captured at the second call, and replayed at the third.
        assert_same_bits(compiled(scale * x), block(scale * x))


def test_tokens_that_need_a_gradient_give_an_output_that_does_not(device):
    block, x = block_and_tokens(device)
    assert not traced(block)(x.requires_grad_()).requires_grad


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # Of torch 2.11's own loader.
def test_an_exported_block_outlives_its_layers(device):
    block, x = block_and_tokens(device)
    expected, file = block(x), io.BytesIO()
    torch.export.save(torch.export.export(block, (x,), strict=True), file)
    del block
    file.seek(0)
    assert_same_bits(torch.export.load(file).module()(x), expected)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "moesaic":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def test_the_operators_pass_opcheck(device, monkeypatch):
    block, x = block_and_tokens(device)
    case = linear_case(Pairing("mxfp4"), 4)
    linear = case.build(Backend(device, None))
    for module in (ms._modules.linear, ms._modules.moe, ms._calls.route):
        monkeypatch.setattr(module, "is_compiling", lambda: True)
    with Recorder() as recorder:
        block(x)
        linear(*case.inputs_on(device))
    assert len({operator for operator, _ in recorder.calls}) == 3
    for operator, arguments in recorder.calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
