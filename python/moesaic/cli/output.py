"""Where a command's results go: the terminal, a JSON file, or both."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_STDOUT = "-"


def publish(
    json_path: str | None, to_json: Callable[[], dict[str, Any]], print_text: Callable[[Console], None]
) -> None:
    if json_path != _STDOUT:
        print_text(plain_console())
    if json_path is not None:
        text = json.dumps(to_json(), indent=2, allow_nan=False) + "\n"
        if json_path == _STDOUT:
            sys.stdout.write(text)
        else:
            Path(json_path).write_text(text, encoding="utf-8")


def check_writable(name: str | None, option: str = "--json") -> None:
    """Before measuring, so that no result is lost."""
    if name in (None, _STDOUT):
        return
    path = Path(name or "")
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise ValueError(f"{option} is {name!r}, which cannot be written. Name a file in a writable folder.")


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is: a path may look like markup, and should not be broken across lines."""
    return Console(stderr=stderr, soft_wrap=True, markup=False, emoji=False, highlight=False)


def progress_bar() -> Progress:
    """It is redrawn only between cells: a thread of its own would disturb the timing."""
    console = plain_console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )


def check_errors(errors: list[tuple[float, float]]) -> None:
    """Decides the exit status, from each measured cell's error and its limit."""
    if not errors:
        raise MemoryError("No cell fits in memory. Choose a smaller --shape or fewer --tokens.")
    if wrong := [(error, limit) for error, limit in errors if not error <= limit]:
        error, limit = max(wrong)
        raise RuntimeError(
            f"The relative error reaches {error:.1e}, over the limit of {limit:.0e}. "
            "Please report it, with this output."
        )
