"""The examples, and the Python blocks of the manual, run as they are written."""

import os
import re
import runpy
import subprocess
import sys
import textwrap

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

from support.cases import MAX_ERROR, MAX_LINEAR_ERROR
from support.paths import ROOT
from support.tiny_models import family, save

HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEEDS_GPU = "# Needs a GPU."


@pytest.mark.parametrize(("name", "max_error"), [("layer.py", MAX_ERROR), ("linear.py", MAX_LINEAR_ERROR)])
def test_a_python_example(capsys, name, max_error):
    runpy.run_path(str(ROOT / "examples" / name))
    assert 0 < float(re.search(r"error (\S+)", capsys.readouterr().out)[1]) < max_error


def test_the_example_that_torchrun_starts():
    example = ROOT / "examples/expert_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", example],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    errors = [float(error) for error in re.findall(r"error (\S+)", process.stdout)]
    assert (process.returncode, len(errors)) == (0, 2), process.stderr
    assert all(0 < error < MAX_ERROR for error in errors)


def blocks_of(page):
    """Each is on the lines that it has in the page, so that a traceback points there."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^ *```python\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in blocks]


def runs_of_pages():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        blocks = blocks_of(page)
        on_cpu = [block for block in blocks if NEEDS_GPU not in block]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != blocks:
            yield pytest.param(page, blocks, id=f"{page.name}-cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder comes before the hub's model of its name. This has the sizes that examples spell out."""
    root = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 8, "intermediate_size": 64}
    folder = save(
        family("granitemoe", **sizes, num_hidden_layers=1, initializer_range=1 / 32), root / HUB_MODEL
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(idx): idx for idx in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return root


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("page", "blocks"), list(runs_of_pages()))
def test_the_blocks_of_a_page_run_in_order_and_make_finite_tensors(
    page, blocks, stand_ins, monkeypatch, request
):
    monkeypatch.chdir(stand_ins)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if any("torch.distributed" in block for block in blocks):
        request.getfixturevalue("one_rank")
    names = {}
    for block in blocks:
        exec(compile(block, str(page), "exec"), names)
        tensors = {name: value for name, value in names.items() if isinstance(value, torch.Tensor)}
        floats = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.dtype in (torch.bfloat16, torch.float32)
        }
        assert [name for name, tensor in floats.items() if not tensor.isfinite().all()] == []
