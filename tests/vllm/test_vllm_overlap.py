"""The kernels that Inductor writes between ours start early, and still read nothing too soon.

Inductor is imported late, since it imports Triton, which reads the environment then.
"""

import re
from types import SimpleNamespace

import pytest
import torch

import moesaic as ms
from moesaic.integrations.vllm import _overlap
from vllm_engines import running


@pytest.fixture(autouse=True)
def inductor_config():
    from torch._inductor import config

    with config.patch({"triton.enable_pdl": False}):
        yield config


@pytest.mark.parametrize(
    ("layers", "switch", "is_on"), [("linear", "1", True), ("linear", "0", False), ("experts", "1", False)]
)
def test_it_is_on_for_a_model_that_we_serve(checkpoint, monkeypatch, inductor_config, layers, switch, is_on):
    monkeypatch.setenv(_overlap.SWITCH, switch)
    with running(checkpoint("qwen3", "bf16"), settings={"layers": layers}):
        assert inductor_config.triton.enable_pdl == is_on


def test_it_stays_off_under_a_torch_that_has_changed(monkeypatch, inductor_config):
    monkeypatch.delattr("torch._inductor.codegen.triton.TritonKernel._filter_pdl")
    _overlap.overlap_compiled_kernels()
    assert not inductor_config.triton.enable_pdl


def test_a_kernel_waits_before_its_first_load():
    from torch._inductor.codegen.triton import TritonKernel
    from torch._inductor.utils import IndentedBuffer

    _overlap.overlap_compiled_kernels()
    wait, launch, code = TritonKernel.GDC_WAIT, TritonKernel.GDC_LAUNCH, IndentedBuffer()
    older, loop, last = "a = load(older)", "for _ in rows:", "    b = load(last)"
    code.writelines([older, loop, f"    {wait}", last, wait, launch])
    kernel = SimpleNamespace(GDC_WAIT=wait, GDC_LAUNCH=launch, _enable_pdl_codegen=lambda: True)
    TritonKernel._filter_pdl(kernel, code)
    assert code.getvalue().splitlines() == [wait, launch, older, loop, last]


@pytest.mark.gpu
def test_a_chain_of_norms_and_layers_gives_the_same_bits():
    from torch._inductor.utils import run_and_get_code

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("Dependent launch came with Hopper.")
    torch.manual_seed(0)
    layer = ms.Linear(ms.quantize(torch.randn(512, 512, device="cuda") / 23, "nvfp4"))
    x = torch.randn(4, 512, device="cuda", dtype=torch.bfloat16)

    def chain(x):
        for _ in range(4):
            x = x + layer(x * x.square().mean(-1, keepdim=True).rsqrt())
        return x

    def compiled():
        torch.compiler.reset()
        return torch.compile(chain, fullgraph=True, options={"deterministic": True})

    expected = compiled()(x)
    _overlap.overlap_compiled_kernels()
    _, sources = run_and_get_code(overlapped := compiled(), x)
    kernels = "".join(sources).split("@triton.jit")[1:]
    assert {re.search(r"tl\.load|tl\.store|gdc_\w+", each)[0] for each in kernels} == {"gdc_wait"}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = overlapped(x)
    for _ in range(100):
        graph.replay()
        assert torch.equal(actual, expected)
