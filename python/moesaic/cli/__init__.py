"""The `moesaic` command."""

import sys
from typing import Annotated

import typer

from moesaic import __version__
from moesaic.cli import doctor, generate, inspect, measure, plan, tune

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)

for command in (
    measure.run,
    measure.bench,
    plan.plan,
    tune.tune,
    inspect.inspect,
    generate.generate,
    doctor.doctor,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("moesaic", __version__)
        raise typer.Exit


@app.callback()
def moesaic(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Quantised expert and linear layers in one GPU launch."""


def main() -> None:
    try:
        app(prog_name="moesaic")
    except (RuntimeError, MemoryError, TimeoutError) as error:
        _exit(EXIT_FAILED, error)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        _exit(EXIT_BAD_INPUT, error)


def _exit(status: int, error: BaseException) -> None:
    print("Error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
    sys.exit(status)
