"""The examples and the manual's blocks run as they are written, and the manual's links lead somewhere."""

import dataclasses
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
import typer.main

from moesaic import cli
from moesaic.bench.shapes import SHAPES
from support.cases import MAX_ERROR, MAX_LINEAR_ERROR
from support.paths import ROOT
from support.tiny_models import family, save

HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEEDS_GPU = "# Needs a GPU."
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
HEREDOC = re.compile(r"cat > (\S+) <<END\n(.*?)END\n", re.DOTALL)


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


class Block(NamedTuple):
    language: str
    code: str  # On the lines that it has in the page, so that a traceback points there.


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(block[1], "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]))
        for block in re.finditer(r"^ *```(python|sh)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    ]


def runs_of_pages():
    for page in PAGES:
        blocks = blocks_of(page)
        on_cpu = [block for block in blocks if block.language == "sh" or NEEDS_GPU not in block.code]
        if on_cpu:
            yield pytest.param(page, on_cpu, id=page.name)
        if on_cpu != blocks:
            yield pytest.param(page, blocks, id=f"{page.name}-cuda", marks=pytest.mark.gpu)


def run_commands(code, moesaic):
    """Ours are run, or else parsed. Of those that build and install, the names are checked."""
    for name, text in re.findall(HEREDOC, code):
        Path(name).write_text(text)
    for line in re.sub(HEREDOC, "", code).replace("\\\n", "").splitlines():
        match list(itertools.dropwhile(re.compile(r"\w+=").match, shlex.split(line, comments=True))):
            case ["moesaic", command, *arguments] if NEEDS_GPU in code or "--serve" in arguments:
                typer.main.get_command(cli.app).commands[command].make_context(command, arguments)
            case ["moesaic", *arguments]:
                status, _, err = moesaic(*arguments)
                assert status == 0, f"{line}\n{err}"
            case ["make", target, *_]:
                assert re.search(rf"^\.PHONY:.* {target}( |$)", (ROOT / "Makefile").read_text(), re.MULTILINE)
            case ["pip", "install", requirement] if requirement.startswith(".["):
                for extra in requirement.strip(".[]").split(","):
                    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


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


@pytest.fixture
def small_shapes(monkeypatch):
    for name, shape in SHAPES.items():
        monkeypatch.setitem(SHAPES, name, dataclasses.replace(shape, hidden=128, intermediate=128))
    monkeypatch.setattr(
        cli.options, "is_installed", lambda library: library == "torch"
    )  # The others compile.


@pytest.mark.usefixtures("small_shapes")
@pytest.mark.parametrize(("page", "blocks"), list(runs_of_pages()))
def test_the_blocks_of_a_page_run_in_order_and_make_finite_tensors(
    page, blocks, stand_ins, moesaic, monkeypatch, request
):
    monkeypatch.chdir(stand_ins)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if any("torch.distributed" in block.code for block in blocks):
        request.getfixturevalue("one_rank")
    names = {}
    for language, code in blocks:
        if language == "sh":
            run_commands(code, moesaic)
            continue
        exec(compile(code, str(page), "exec"), names)
        floats = {
            name: value
            for name, value in names.items()
            if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float32)
        }
        assert [name for name, tensor in floats.items() if not tensor.isfinite().all()] == []


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert list(filter(is_broken, links)) == []
