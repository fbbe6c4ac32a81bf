"""Where a command's results go: a JSON file, a picture and the terminal."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from moesaic._files.output import FileKind, check_output, write_output
from moesaic.bench import plot

_STDOUT = "-"
_REPORT = FileKind("a JSON report of moesaic's", rb'\{\s*"version": \d+,.*"versions": \{\s*"moesaic": ')


def check_writable(json_path: str | None) -> None:
    """To be called before measuring, so that no result is lost and no other file replaced."""
    if json_path is not None and json_path != _STDOUT:
        check_output(json_path, "--json", _REPORT)


def publish(
    json_path: str | None,
    to_json: Callable[[], dict[str, Any]],
    print_text: Callable[[Console], None],
    plot_path: str | None = None,
    save_plot: Callable[[dict[str, Any], str], None] = plot.save_report,
) -> None:
    """Files come first, since nobody may be reading the terminal's text. A failure costs no other output."""

    def json_text() -> str:
        return json.dumps(to_json(), indent=2, allow_nan=False) + "\n"

    steps: list[Callable[[], object]] = []
    if json_path is not None and json_path != _STDOUT:
        steps.append(lambda: write_output(json_path, json_text().encode()))
    if plot_path is not None:
        steps.append(lambda: save_plot(to_json(), plot_path))
    if json_path == _STDOUT:
        steps.append(lambda: sys.stdout.write(json_text()))
    else:
        steps.append(lambda: print_text(plain_console()))
    _take_each(steps)


def _take_each(steps: list[Callable[[], object]]) -> None:
    failures: list[BaseException] = []
    for step in steps:
        try:
            step()
        except (Exception, SystemExit) as failure:  # rich exits if its pipe is closed.
            failures.append(failure)
    if failures:
        for other in failures[1:]:
            if not isinstance(other, SystemExit | BrokenPipeError):
                print("Error:", other, file=sys.stderr)
        raise failures[0]


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """For a command that prints while it fills a file, and so must go on when nobody reads the text."""
    with (
        contextlib.redirect_stdout(_DroppedIfUnread(sys.stdout)),
        contextlib.redirect_stderr(_DroppedIfUnread(sys.stderr)),
    ):
        yield


class _DroppedIfUnread:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        self._stream.flush()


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
