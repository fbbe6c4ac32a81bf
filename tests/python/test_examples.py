"""The examples run as they are written."""

import re
import runpy
from pathlib import Path

import pytest

from cases import MAX_ERROR, MAX_LINEAR_ERROR


@pytest.mark.parametrize(("name", "max_error"), [("layer.py", MAX_ERROR), ("linear.py", MAX_LINEAR_ERROR)])
def test_a_python_example(capsys, name, max_error):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))
    assert 0 < float(re.search(r"error (\S+)", capsys.readouterr().out)[1]) < max_error
