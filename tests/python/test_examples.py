"""The examples run as they are written."""

import re
import runpy
from pathlib import Path

from cases import MAX_ERROR


def test_the_python_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "layer.py"))
    assert 0 < float(re.search(r"error (\S+)", capsys.readouterr().out)[1]) < MAX_ERROR
