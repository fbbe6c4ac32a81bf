"""FlashInfer's benchmark lists: how they are read, what is run, and what is written."""

import codecs
import csv
import shlex
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.bench import rotation
from moesaic.compat import flashinfer
from moesaic.compat.flashinfer._testlist import run_testlist
from moesaic.compat.flashinfer._testlist.flags import parse_flags, warnings_of
from moesaic.compat.flashinfer._testlist.reading import read_lines, split_words
from support.paths import DATA

CPU = torch.device("cpu")
EXPERTS = (
    "--routine b12x_fused_moe --num_tokens 3 --hidden_size 128 --intermediate_size 96 --num_experts 4 "
    "--top_k 4 -n 3 -d 1 --refcheck"
)
PRODUCT = "-R mm_fp4 --m 5 --n 48 --k 96 -n 3 -d 1 --refcheck"


class Outcome(NamedTuple):
    has_all_run: bool
    rows: list[dict[str, str]]
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rotation, "MAX_COPIES", 3)

    def run_lines(*lines, device=CPU):
        (testlist := tmp_path / "list.txt").write_text("\n".join(lines))
        has_all_run = run_testlist(testlist, tmp_path / "out.csv", device)
        with (tmp_path / "out.csv").open(newline="") as file:
            return Outcome(has_all_run, list(csv.DictReader(file)), *capsys.readouterr())

    return run_lines


def cells(row, names):
    return [row[name] for name in names.split()]


def assert_counts(row, flops, num_bytes):
    seconds = float(row["median_time"]) / 1e3
    assert seconds > 0
    assert float(row["std_time"]) >= 0
    assert float(row["tflops"]) * 1e12 * seconds == pytest.approx(flops)
    assert float(row["tb_per_sec"]) * 1e12 * seconds == pytest.approx(num_bytes)


def test_experts_are_run_checked_and_counted(run, device, tmp_path):
    outcome = run(
        EXPERTS,
        f"{EXPERTS} --activation-type RELU2 --b12x_quant_mode w4a16 --use_functional_api --case_tag 'a b'",
        f"{EXPERTS} --activation-type GegluTanh --no_cuda_graph --local_num_experts 4 -vv",
        device=device,
    )
    assert (outcome.has_all_run, outcome.err, outcome.out.count(", error ")) == (True, "", 3)
    for row, num_matrices in zip(outcome.rows, (3, 2, 3), strict=True):
        layer_weights = 4 * num_matrices * 128 * 96
        assert_counts(row, 2 * 3 * layer_weights, 2 * 3 * 128 * 2 + 0.5625 * layer_weights)
        assert cells(row, "routine backend input_dtype m") == [
            "b12x_fused_moe",
            "moesaic",
            "torch.bfloat16",
            "",
        ]
        assert cells(row, "num_tokens hidden_size local_num_experts cold_l2_cache") == [
            "3",
            "128",
            "4",
            "False",
        ]
    assert [cells(row, "activation_type fp4_mode no_cuda_graph case_tag") for row in outcome.rows] == [
        ["Swiglu", "nvfp4", "False", ""],
        ["Relu2", "w4a16", "False", "a b"],
        ["GegluTanh", "nvfp4", "True", ""],
    ]
    columns = (DATA / "flashinfer_columns.csv").read_text()
    assert (tmp_path / "out.csv").read_text().startswith(columns)


def test_products_are_run_checked_and_counted(run, device):
    outcome = run(
        f"{PRODUCT} --use_nvfp4 --use_128x4_sf_layout --backends cudnn cutlass trtllm",
        f"{PRODUCT} --use_nvfp4 --out_dtype float16",
        PRODUCT,
        device=device,
    )
    assert (outcome.has_all_run, outcome.err, outcome.out.count(", error ")) == (True, "", 3)
    for row in outcome.rows:
        assert_counts(row, 2 * 5 * 48 * 96, (5 + 48) * 96 / 2 + 5 * 48 * 2)
    assert [cells(row, "m n k use_nvfp4 input_dtype out_dtype") for row in outcome.rows] == [
        ["5", "48", "96", "True", "nvfp4", "torch.bfloat16"],
        ["5", "48", "96", "True", "nvfp4", "torch.float16"],
        ["5", "48", "96", "False", "mxfp4", "torch.bfloat16"],
    ]


def test_the_flags_set_how_many_calls_are_made(run, monkeypatch):
    calls, mm_fp4 = [], flashinfer.mm_fp4
    monkeypatch.setattr(
        flashinfer, "mm_fp4", lambda *given, **named: calls.append(0) or mm_fp4(*given, **named)
    )
    counts = []
    for flags in ("-n 1 -d 0", "-n 2 -d 0", "-n 2 -d 3"):
        calls.clear()
        run(f"{PRODUCT} {flags}")
        counts.append(len(calls))
    assert counts[2] - counts[1] == 3 * (counts[1] - counts[0]) > 0


def test_a_wrong_output_fails_unless_that_is_allowed(run, monkeypatch):
    mm_fp4 = flashinfer.mm_fp4
    monkeypatch.setattr(flashinfer, "mm_fp4", lambda *given, **named: mm_fp4(*given, **named).mul_(1.02))
    outcome = run(PRODUCT, f"{PRODUCT} --allow_output_mismatch")
    assert (outcome.has_all_run, len(outcome.rows)) == (False, 1)
    assert "Line 1 failed: The relative error" in outcome.err
    assert "Line 2, warning: The relative error" in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--routine rmsnorm --batch_size 1", "is skipped: --routine is 'rmsnorm'"),
        ("--m 1", "required: --routine"),
        ("-R mm_fp4 --m 1", "required: --n, --k"),
        (f"{PRODUCT} --case_tag 'open", "No closing quotation"),
        (f"{PRODUCT} --help", "Unrecognized arguments: --help"),
        (f"{PRODUCT} --m 0", "--m: '0' is not an integer from 1"),
        (f"{PRODUCT} --m=--", "'--'"),
        (f"{PRODUCT} --k 100", "multiple of 32"),
        (f"{PRODUCT} --m 2000000000 --k 65536", "GB is needed"),
        (f"{PRODUCT} --out_dtype float32", "--out_dtype: invalid choice"),
        (f"{EXPERTS} --top_k 5", "--top_k is 5"),
        (f"{EXPERTS} --local_num_experts 2", "--local_num_experts is 2"),
        (f"{EXPERTS} --activation-type Identity", "--activation-type: invalid choice"),
    ],
)
def test_a_bad_line_is_named_and_the_run_goes_on(run, line, message):
    outcome = run("# A comment", "", line, PRODUCT)
    assert (outcome.has_all_run, len(outcome.rows)) == (False, 1)
    assert outcome.err.startswith("Line 3 ")
    assert message in outcome.err
    assert outcome.out.endswith("1 of 2 cases ran.\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{EXPERTS} --input_dtype float16", "--input_dtype is 'float16', but the tokens are bfloat16."),
        (f"{EXPERTS} --weight_dtype fp8_e4m3", "--weight_dtype is 'fp8_e4m3', but the weights are nvfp4"),
        (f"{EXPERTS} --activation-type Geglu", "tanh approximation"),
        (f"{EXPERTS} --tp_size 0 --autotune", "--tp_size, --autotune have no effect"),
        (f"{PRODUCT} --input_dtype nvfp4", "--input_dtype is 'nvfp4', but both matrices are mxfp4"),
        (f"{PRODUCT} --use_nvfp4 --mat2_dtype fp8_e4m3", "--mat2_dtype is 'fp8_e4m3'"),
    ],
)
def test_a_flag_that_is_not_followed_brings_a_warning(run, line, message):
    outcome = run(line)
    assert outcome.has_all_run
    assert outcome.err.startswith("Line 1, warning: ")
    assert message in outcome.err
    assert outcome.rows[0]["input_dtype"] in ("torch.bfloat16", "nvfp4", "mxfp4")


@pytest.mark.parametrize("tag", ["=1+1", "+1", "-1", "@A1", " =1", 'a,"b"'])
def test_a_tag_stays_text(run, tag):
    line = f"{PRODUCT} --generate_repro_command {shlex.quote(f'--case_tag={tag}')}"
    (row,) = run(line).rows
    assert row["case_tag"] == (tag if tag.startswith("a") else f"'{tag}")
    assert split_words(shlex.split(row["repro_command"])[1]) == split_words(line)


def test_files_that_cannot_be_used_are_refused_at_once(tmp_path):
    testlist = tmp_path / "list.txt"
    for content, message in ((b"# Nothing\n", "has no cases"), (b"PK\3\4\0\0", "is not text")):
        testlist.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            run_testlist(testlist, None, CPU)
    testlist.write_text(PRODUCT)
    with pytest.raises(ValueError, match="the list itself"):
        run_testlist(testlist, testlist, CPU)
    with pytest.raises(ValueError, match="cannot be written"):
        run_testlist(testlist, tmp_path / "absent" / "out.csv", CPU)
    assert testlist.read_text() == PRODUCT


def test_no_file_is_written_without_a_path(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rotation, "MAX_COPIES", 2)
    monkeypatch.chdir(tmp_path)
    (testlist := tmp_path / "list.txt").write_bytes(b"# caf\xe9\n" + PRODUCT.encode())
    assert run_testlist(testlist, None, CPU)
    assert "Line 2: mm_fp4: median" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [testlist]


@pytest.mark.parametrize(("other_line", "status"), [("", 0), ("-R rmsnorm", 1)])
def test_the_command_runs_a_list(moesaic, tmp_path, other_line, status):
    testlist, output = tmp_path / "list.txt", tmp_path / "out.csv"
    testlist.write_text(f"{PRODUCT}\r\n{other_line}", encoding="utf-8-sig")
    outcome = moesaic("bench", "--testlist", testlist, "--output_path", output, "--device", "cpu")
    (row,) = csv.DictReader(output.read_text().splitlines())
    assert (outcome.status, cells(row, "routine m resolved_backend")) == (status, ["mm_fp4", "5", "cpu"])


SPACES = st.text(" \t\xa0\u3000\u200b\x0c", min_size=1, max_size=3)
ENCODINGS = [
    (b"", "utf-8"),
    (b"", "utf-16-le"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
]


@given(data=st.data(), newline=st.sampled_from(["\n", "\r\n", "\r"]), encoding=st.sampled_from(ENCODINGS))
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, data, newline, encoding):
    cases = [[*EXPERTS.split(), "--case_tag", "é  #1"], PRODUCT.split()]
    lines = []
    for words in cases:
        lines.append(data.draw(st.sampled_from(["", " \t", "  # it's a comment"])))
        spaced = "".join(shlex.quote(word) + data.draw(SPACES) for word in words)
        lines.append(data.draw(st.just("") | SPACES) + spaced)
    (testlist := tmp_path / "list.txt").write_bytes(encoding[0] + newline.join(lines).encode(encoding[1]))
    assert [(number, split_words(line)) for number, line in read_lines(testlist)] == [
        (2, cases[0]),
        (4, cases[1]),
    ]


@settings(max_examples=200)
@given(
    encoding=st.sampled_from(ENCODINGS),
    edits=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=4)), max_size=4),
)
def test_a_damaged_file_is_read_or_refused(tmp_path, encoding, edits):
    data = bytearray(encoding[0] + f"# One\r\n{PRODUCT}\n{EXPERTS}".encode(encoding[1]))
    for start, length, replacement in edits:
        data[start : start + length] = replacement
    (testlist := tmp_path / "list.txt").write_bytes(data)
    try:
        numbers, lines = zip(*read_lines(testlist), (len(data), "end"), strict=True)
    except ValueError as error:
        assert str(error).startswith(f"{testlist} is not text")  # noqa: PT017
        return
    assert list(numbers) == sorted(set(numbers))
    for line in lines:
        assert line.encode()  # Not empty, and with no lone surrogate, which could not be printed.
        assert line == line.strip()
        assert not line.startswith("#")


@pytest.mark.parametrize("size", [2**31 - 1, 2**31, 2**40, 2**63 - 1])
def test_no_size_is_too_large_to_be_refused(run, size):
    lines = [f"{PRODUCT} --m 99999 --n 99999 --k 65536 --{name} {size}" for name in "mnk"]
    names = "num_tokens hidden_size intermediate_size num_experts top_k local_num_experts"
    lines += [f"{EXPERTS} --hidden_size 4096 --{name} {size}" for name in names.split()]
    outcome = run(*lines)
    assert (outcome.rows, outcome.err.count(" failed: ")) == ([], len(lines))


PIECES = st.sampled_from(
    [
        *f"{EXPERTS} {PRODUCT} --backends --activation-type --case_tag --input_dtype -v -h".split(),
        *"-=\"'\\%",
        "--",
    ]
)


@settings(max_examples=300)
@given(
    start=st.sampled_from(["", EXPERTS, PRODUCT]),
    pieces=st.lists(st.tuples(st.sampled_from([" ", "", "="]), PIECES | st.text(max_size=3)), max_size=5),
)
def test_any_line_is_parsed_or_refused(start, pieces):
    try:
        flags = parse_flags(split_words(start + "".join(map("".join, pieces))))
    except ValueError:
        return
    sizes = ("m", "n", "k") if flags.routine == "mm_fp4" else ("num_tokens", "hidden_size", "top_k")
    assert all(getattr(flags, name) >= 1 for name in (*sizes, "num_iters"))
    assert all(warning.endswith(".") for warning in warnings_of(flags))
