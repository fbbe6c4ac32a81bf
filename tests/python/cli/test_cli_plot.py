"""`moesaic bench --plot`, of a run and of a saved file."""

import json
import math
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.bench import plot
from support.paths import DATA

matplotlib = pytest.importorskip("matplotlib")

SAVED = DATA / "bench_version_1.json"


@pytest.fixture
def document():
    return json.loads(SAVED.read_text())


def saved(document, folder):
    path = folder / "saved.json"
    path.write_text(json.dumps(document))
    return path


def test_a_run_and_its_json_draw_the_same_picture(moesaic, tmp_path):
    case = ["--shape", "small", "--tokens", "1,4", "--peers", "torch", "--json", tmp_path / "out.json"]
    assert moesaic("bench", *case, "--plot", tmp_path / "run.png").status == 0
    assert moesaic("bench", "--from", tmp_path / "out.json", "--plot", tmp_path / "again.png") == (0, "", "")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "run.png").read_bytes() == (tmp_path / "again.png").read_bytes()


def test_the_first_files_of_version_1_still_open(moesaic, tmp_path):
    assert moesaic("bench", "--from", SAVED, "--plot", tmp_path / "old.PDF").status == 0
    assert (tmp_path / "old.PDF").read_bytes().startswith(b"%PDF")


def test_every_field_of_those_files_is_still_written(moesaic, document):
    def fields(value):
        if isinstance(value, list):
            return {field for each in value for field in fields(each)}
        if isinstance(value, dict):
            return {(name, *rest) for name, each in value.items() for rest in {(), *fields(each)}}
        return set()

    case = ["--shape", "8x128x64-top2,96x64", "--tokens", 1, "--device", "cpu", "--json", "-"]
    assert fields(document) <= fields(json.loads(moesaic("bench", *case).out))


def test_the_lines_are_the_files_times(document):
    cells = document["cells"] = document["cells"][:2]
    cells[0]["peers"] |= {
        "humming": {"us": 4 * cells[0]["us"]},
        "humming-gemms": {"us": cells[0]["us"]},
        "marlin-nvfp4": {"us": 3 * cells[0]["us"], "recorded": True},
        "b12x": {"skipped": "No."},
    }
    cells[1]["peers"]["humming"] = {"us": cells[1]["us"]}
    figure = plot.draw(*plot.read_report(document))
    lines = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert lines["moesaic"] == [[cell["tokens"], cell["us"]] for cell in cells]
    assert lines["Floor"] == [[cell["tokens"], cell["floor"]["us"]] for cell in cells]
    assert lines["torch"][1][1] == min(cells[1]["peers"][name]["us"] for name in ("torch-bf16", "torch-fp32"))
    assert math.isnan(lines["Humming, GEMMs alone"][1][1])
    legend = {text.get_text() for text in figure.subfigs[0].legends[0].get_texts()}
    assert {"Humming: 2.00x", "Humming, GEMMs alone: 1.00x", "Marlin, recorded: 3.00x"} < legend
    assert not any("b12x" in label for label in legend)


@pytest.mark.parametrize("fonts", ["path", "none"])
def test_a_name_stays_text(moesaic, document, tmp_path, fonts):
    name = "_--><script>$\\frac$</script>&\x00"
    document["cells"] = document["cells"][:1]
    cell = document["cells"][0]
    document["device"]["name"] = cell["shape"]["name"] = cell["format"] = name
    cell["peers"] = {name: {"us": 1.0}}
    with matplotlib.rc_context({"svg.fonttype": fonts, "text.usetex": True}):
        outcome = moesaic("bench", "--from", saved(document, tmp_path), "--plot", tmp_path / "out.svg")
    assert outcome.status == 0
    elements = list(ElementTree.parse(tmp_path / "out.svg").iter())
    assert not [element for element in elements if element.tag.endswith("script")]
    if fonts == "none":
        assert sum(name.replace("\x00", "?") in (element.text or "") for element in elements) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not what"),
        ("[1]", "is not what"),
        ('{"version": 1, "cells": [{"us": 1}]}', "is not what"),
        (
            '{"version": 1, "device": {"name": "a"}, "cells": [1]}',
            "cells[0] is 1 in it, but must be an object",
        ),
        ('{"version": 2}', "has version 2, but this release reads 1"),
        ('{"version": 1, "device": {"name": "a"}, "cells": [{"skipped": "b"}]}', "no measured cell"),
    ],
)
def test_a_damaged_file_is_refused_by_name_and_the_old_picture_kept(moesaic, tmp_path, text, message):
    (tmp_path / "in.json").write_text(text)
    (tmp_path / "out.svg").write_text(old := "<?xml?><svg>Matplotlib</svg>")
    status, _, err = moesaic("bench", "--from", tmp_path / "in.json", "--plot", tmp_path / "out.svg")
    assert (status, (tmp_path / "out.svg").read_text()) == (2, old)
    assert message in err
    assert "in.json" in err


@given(
    st.sampled_from(["us", "tokens", "floor", "peers", "shape"]),
    st.sampled_from([None, "1", -1, 0, 10**400, float("nan"), float("inf"), [1], {"us": None}]),
)
def test_a_damaged_cell_is_refused(tmp_path, field, value):
    document = json.loads(SAVED.read_text())
    document["cells"][0][field] = value
    with pytest.raises(ValueError, match=r"saved\.json is not what"):
        plot.plot_file(saved(document, tmp_path), tmp_path / "out.svg", pytest.fail)


def test_without_matplotlib_nothing_is_measured(moesaic, monkeypatch, tmp_path):
    monkeypatch.setattr(plot.util, "find_spec", lambda name: None)
    status, out, err = moesaic("bench", "--plot", tmp_path / "out.png")
    assert (status, out, "pip install matplotlib" in err) == (2, "", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot out.jpg", "must end in one of .png, .svg, .pdf"),
        ("--plot absent/out.png", "--plot is 'absent/out.png', which cannot be written"),
        ("--plot out.svg --json ./out.svg", "the JSON's file too"),
        ("--plot out.svg --ranks 2", "--plot is not for --ranks"),
        ("--plot out.svg --from absent.json", "absent.json"),
        ("--plot out.svg --from in.json --tokens 1", "--tokens is not for --from"),
    ],
)
def test_bad_options_get_one_line(moesaic, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = moesaic("bench", *arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
