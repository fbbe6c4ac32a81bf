"""Files of results: no failure and no mistaken name loses one, or any other file."""

import contextlib
import errno
import io
import itertools
import json
import os
import resource
import shutil
import stat
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic._files.output import write_output
from moesaic.bench import report, tuner
from moesaic.cli import tune
from moesaic.compat.flashinfer._testlist import running
from support.paths import DATA

BENCH = ("bench", "--shape", "small", "--tokens", 1, "--peers", "none", "--device", "cpu")
PLAN = ("plan", "--gpu", "h100", "--shape", "small", "--tokens", 1)
LIST = ("bench", "--testlist", "list.txt", "--device", "cpu")
CASE = "-R mm_fp4 --m 5 --n 48 --k 96 -n 1 -d 0\n"
TUNE = ("tune", "--shape", "small", "--tokens", 1)
WRITERS = [
    pytest.param((*BENCH, "--json"), "out.json", id="bench"),
    pytest.param(("run", "--shape", "small", "--device", "cpu", "--json"), "out.json", id="run"),
    pytest.param((*PLAN, "--json"), "out.json", id="plan"),
    pytest.param(("inspect", DATA / "checkpoints/ct_nvfp4", "--json"), "out.json", id="inspect"),
    pytest.param((*BENCH, "--plot"), "out.svg", id="svg"),
    pytest.param((*BENCH, "--plot"), "out.png", id="png"),
    pytest.param((*BENCH, "--plot"), "out.pdf", id="pdf"),
    pytest.param((*LIST, "--output_path"), "out.csv", id="csv"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("list.txt").write_text(CASE)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@contextlib.contextmanager
def files_of_at_most(num_bytes):
    """As `ulimit -f` does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def reader_that_leaves_at(word):
    """Both standard streams become one pipe, which is closed when that word is about to be printed."""
    read_end, write_end = os.pipe()

    class Pipe(io.TextIOWrapper):
        def write(self, text):
            if word in text:
                reader.close()
            return super().write(text)

    with (
        os.fdopen(read_end) as reader,
        Pipe(io.FileIO(write_end, "w"), write_through=True) as pipe,
        contextlib.redirect_stdout(pipe),
        contextlib.redirect_stderr(pipe),
    ):
        yield


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_a_write_that_fails_leaves_the_earlier_file_and_names_it(moesaic, command, name):
    assert moesaic(*command, name).status == 0
    before = contents()
    with files_of_at_most(100):
        status, _, err = moesaic(*command, name)
    assert (status, err) == (2, f"Error: Cannot write {name}: File too large.\n")
    assert contents() == before


@pytest.mark.parametrize(("command", "name"), WRITERS)
def test_another_kind_of_file_is_refused_before_anything_is_measured(moesaic, command, name):
    shutil.copy(DATA / "tuning_v1.json", name)
    before = contents()
    status, out, err = moesaic(*command, name)
    assert (status, out, contents()) == (2, "", before)
    assert f"is '{name}', which exists and is not" in err


def test_a_models_config_is_not_replaced(moesaic):
    config = Path(shutil.copytree(DATA / "checkpoints/ct_nvfp4", "model"), "config.json")
    before = config.read_bytes()
    assert (moesaic("inspect", "model", "--json", config).status, config.read_bytes()) == (2, before)


@pytest.mark.parametrize("earlier", [b"", (DATA / "bench_version_1.json").read_bytes()], ids=["empty", "old"])
def test_an_empty_file_or_an_old_report_is_replaced(moesaic, earlier):
    Path("out.json").write_bytes(earlier)
    assert moesaic(*BENCH, "--json", "out.json").status == 0
    assert len(json.loads(Path("out.json").read_text())["cells"]) == 1


def test_files_are_written_although_nobody_reads_the_text(moesaic):
    with reader_that_leaves_at(""):
        moesaic(*BENCH, "--json", "out.json", "--plot", "out.svg")
    assert len(json.loads(Path("out.json").read_text())["cells"]) == 1
    assert Path("out.svg").read_text().endswith("</svg>\n")


@pytest.mark.parametrize("word", ["", "median", "skipped"])
def test_every_case_is_saved_although_the_reader_leaves(moesaic, word):
    Path("list.txt").write_text(CASE + "-R rmsnorm\n" + CASE)
    with reader_that_leaves_at(word):
        moesaic(*LIST, "--output_path", "out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("word", ["", "by default"])
def test_every_winner_is_saved_although_the_reader_leaves(moesaic, monkeypatch, word):
    class CpuAsGpu(str):
        type = "cuda"

    def on_the_cpu(function):
        return lambda *given: function(*given[:-1], torch.device(given[-1]))

    monkeypatch.setattr(tune, "choose_device", lambda name: (CpuAsGpu("cpu"), None))
    monkeypatch.setattr(tuner, "tune", lambda workload, num_tokens: tuner.Tuned({}, 1.0, 1.0, 1))
    for name in ("check_supported", "device_spec", "random_workload"):
        monkeypatch.setattr(tune, name, on_the_cpu(getattr(tune, name)))
    with reader_that_leaves_at(word):
        status = moesaic(*TUNE, "--tokens", 2, "--output", "out.json").status
    assert (status, len(json.loads(Path("out.json").read_text())["entries"])) == (0, 2)


def test_one_failed_file_costs_no_other_output(moesaic):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w"):
        status, out, err = moesaic(*BENCH, "--json", f"/dev/fd/{write_end}", "--plot", "out.svg")
    assert (status, err) == (2, f"Error: Cannot write /dev/fd/{write_end}: Broken pipe.\n")
    assert "small" in out
    assert Path("out.svg").read_text().endswith("</svg>\n")


def test_every_failed_file_is_named(moesaic):
    with files_of_at_most(100):
        status, out, err = moesaic(*BENCH, "--json", "out.json", "--plot", "out.svg")
    assert (status, "small" in out, list(contents())) == (2, True, ["list.txt"])
    assert "Cannot write out.json" in err
    assert "Cannot write out.svg" in err


def test_cells_are_saved_although_the_device_has_failed(moesaic, monkeypatch):
    def fail(device, dtype):
        raise RuntimeError("The device failed.")

    monkeypatch.setattr(report, "matmul_flops_per_second", fail)
    moesaic(*BENCH, "--json", "out.json")
    document = json.loads(Path("out.json").read_text())
    assert (len(document["cells"]), document["device"]["matmul_tflops"]) == (1, None)


def test_an_earlier_csv_stays_until_a_case_has_run_and_then_has_each_row_at_once(moesaic, monkeypatch):
    shutil.copy(DATA / "flashinfer_columns.csv", "out.csv")
    with Path("out.csv").open("a") as file:
        file.write("earlier\n" * 5)
    Path("list.txt").write_text("-R rmsnorm\n" + CASE * 2)
    num_rows, try_case = [], running._try_case

    def count_rows(*arguments):
        num_rows.append(len(Path("out.csv").read_text().splitlines()) - 1)
        return try_case(*arguments)

    monkeypatch.setattr(running, "_try_case", count_rows)
    moesaic(*LIST, "--output_path", "out.csv")
    assert num_rows == [5, 5, 1]


def test_a_named_pipe_gets_each_row_once(moesaic):
    Path("list.txt").write_text(CASE * 2)
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert moesaic(*LIST, "--output_path", "pipe").status == 0
        assert [line.split(",")[0] for line in reader] == ["routine", "mm_fp4", "mm_fp4"]
    assert Path("pipe").is_fifo()


def test_a_descriptor_is_added_to_where_it_stands(moesaic):
    """/dev/stdout is such a link."""
    with Path("log").open("w") as log, contextlib.redirect_stdout(log):
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        print("before")
        assert moesaic(*PLAN, "--json", "stdout").status == 0
    first, _, rest = Path("log").read_text().partition("\n")
    document, end = json.JSONDecoder().raw_decode(rest)
    assert (first, len(document["cells"]), "Experts in nvfp4" in rest[end:]) == ("before", 1, True)


def test_a_tuning_file_cannot_be_a_pipe(moesaic):
    assert "a tuning file is read and added to" in moesaic(*TUNE, "--output", os.devnull).err


@pytest.mark.parametrize("target", ["absent/out.json", "link"])
def test_a_link_that_leads_nowhere_is_refused_at_once(moesaic, target):
    Path("link").symlink_to(target)
    status, out, err = moesaic(*PLAN, "--json", "link")
    assert (status, out, "cannot be written" in err) == (2, "", True)


@given(
    name=st.sampled_from(["a", ".a b", "é" * 127]),
    mode=st.sampled_from([None, 0o600, 0o664]),
    num_links=st.integers(0, 2),
    data=st.binary(),
)
def test_links_and_permissions_stay_and_no_draft_does(tmp_path_factory, name, mode, num_links, data):
    folder = tmp_path_factory.mktemp("outputs")
    paths = [folder / name, *(folder / f"link{idx}" for idx in range(num_links))]
    for target, link in itertools.pairwise(paths):
        link.symlink_to(target.name)
    if mode is not None:
        paths[0].touch()
        paths[0].chmod(mode)
    write_output(paths[-1], data)
    assert (paths[0].read_bytes(), set(folder.iterdir())) == (data, set(paths))
    assert all(link.is_symlink() for link in paths[1:])
    assert stat.S_IMODE(paths[0].stat().st_mode) == (mode or stat.S_IMODE(Path("list.txt").stat().st_mode))


@pytest.mark.parametrize("code", [errno.EBUSY, errno.EPERM])
def test_a_file_that_cannot_be_renamed_over_is_written_in_place(monkeypatch, code):
    def refuse(draft, path):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "replace", refuse)
    write_output("list.txt", b"new")
    assert contents() == {"list.txt": b"new"}
