"""Goes through a list. A case that fails costs none of the others."""

import argparse
import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moesaic._native import describe, resolve_device
from moesaic.compat.flashinfer._testlist.flags import EXPERTS, OtherRoutine, parse_flags, warnings_of
from moesaic.compat.flashinfer._testlist.measuring import measure
from moesaic.compat.flashinfer._testlist.reading import read_lines, split_words
from moesaic.compat.flashinfer._testlist.routines import Experts, Product, Routine
from moesaic.compat.flashinfer._testlist.table import Table


class _Outcome(NamedTuple):
    row: dict[str, Any]
    text: str


def run_testlist(testlist: Path, output_path: Path | None, device: torch.device) -> bool:
    """Prints each case's time, and writes FlashInfer's CSV if there is a path. True if every case ran.

    Raises ValueError or OSError, before anything is measured, if either file cannot be used.
    """
    device = resolve_device(device)
    if not (lines := read_lines(testlist)):
        raise ValueError(f"{testlist} has no cases. Give each a line of flags, starting with --routine.")
    if output_path is not None and output_path.is_file() and output_path.samefile(testlist):
        raise ValueError(f"--output_path is {output_path}, which is the list itself. Name another file.")

    num_run = 0
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(contextlib.closing(Table(output_path or Path(os.devnull))))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        print(describe(device), flush=True)
        for number, line in lines:
            if (outcome := _try_case(f"Line {number}", line, device)) is not None:
                table.add(outcome.row)
                print(outcome.text, flush=True)
                num_run += 1
    print(f"{num_run} of {len(lines)} cases ran.")
    return num_run == len(lines)


def _try_case(place: str, line: str, device: torch.device) -> _Outcome | None:
    try:
        return _run_case(place, split_words(line), device)
    except OtherRoutine as error:
        _tell(f"{place} is skipped", error)
    except torch.OutOfMemoryError:  # Whose own message is a paragraph.
        _tell(f"{place} failed", "It does not fit in the GPU's free memory.")
    except (ValueError, RuntimeError, MemoryError) as error:
        _tell(f"{place} failed", error)
    return None


def _run_case(place: str, words: list[str], device: torch.device) -> _Outcome:
    flags = parse_flags(words)
    for warning in warnings_of(flags):
        _tell(f"{place}, warning", warning)
    routine: Routine = Experts(flags, device) if flags.routine == EXPERTS else Product(flags, device)
    measured = measure(routine, flags, device)
    if measured.error is not None and not measured.error <= routine.max_error:
        mismatch = f"The relative error is {measured.error:.1e}, over the limit of {routine.max_error:.0e}."
        if not flags.allow_output_mismatch:
            raise RuntimeError(f"{mismatch} Please report it, with the line.")
        _tell(f"{place}, warning", mismatch)

    tag = "" if flags.case_tag is None else f" {flags.case_tag!r}"
    error = "" if measured.error is None else f", error {measured.error:.1e}"
    text = (
        f"{place}: {flags.routine}{tag}: median {measured.median_ms:.4g} ms, "
        f"std {measured.deviation_ms:.2g} ms, {measured.tflops:.4g} TFLOP/s, "
        f"{measured.tb_per_sec:.4g} TB/s{error}"
    )
    if flags.verbose:
        text += f"\n  {routine.plan}"
    row = {
        **vars(flags),
        **routine.columns,
        "median_time": measured.median_ms,
        "std_time": measured.deviation_ms,
        "tflops": measured.tflops,
        "tb_per_sec": measured.tb_per_sec,
        "backend": "moesaic",
        "resolved_backend": routine.plan.engine,
        "cold_l2_cache": measured.is_cold,
        "use_cupti": False,
        "repro_command": _repro_command(flags, words),
    }
    return _Outcome(row, text)


def _repro_command(flags: argparse.Namespace, words: list[str]) -> str | None:
    if not flags.generate_repro_command:
        return None
    return f"echo {shlex.quote(shlex.join(words))} | moesaic bench --testlist /dev/stdin"


def _tell(heading: str, message: object) -> None:
    print(f"{heading}: {' '.join(str(message).split())}", file=sys.stderr, flush=True)
