"""Where the checkout's own files are."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/data"
TESTS = ROOT / "tests/python"
