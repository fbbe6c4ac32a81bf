"""`moesaic doctor`. Each line is printed as soon as it is known, so that even a hang leaves a report."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Annotated, NamedTuple

import torch
import typer

from moesaic import _native
from moesaic.bench import self_test, shapes
from moesaic.bench.accuracy import error_limit
from moesaic.bench.display import count_text, time_text
from moesaic.bench.formats import Formats
from moesaic.bench.measure import measure_alone
from moesaic.bench.memory import OUT_OF_MEMORY
from moesaic.bench.shapes import Shape
from moesaic.bench.workload import random_workload
from moesaic.cli import environment
from moesaic.cli.options import choose_device

_CPU = torch.device("cpu")
_TIMED_FORMATS = (Formats("nvfp4"), Formats("nvfp4", "nvfp4"))
_TIMED_FP8_FORMATS = (Formats("fp8_block", "fp8_block"),)  # For an engine that takes neither of those.
_LABEL_WIDTH = 14
_PAIRING_WIDTH = 30
# From the root or from a home, but not the slashes of "SM120/121" or of a URL.
_PATH = re.compile(r"(?<![\w/:.~])(?:~\w*|\.{1,2})?/[\w.@+-][^\s'\",:;()]*")


class _SpeedCase(NamedTuple):
    shape: Shape
    decode_tokens: int
    prefill_tokens: int


# By the type of device. Small enough for a slow CPU, and for an engine that is emulated.
_SPEED_CASES = {
    "cpu": _SpeedCase(shapes.find_shape("4x512x256-top2"), decode_tokens=1, prefill_tokens=128),
    "cuda": _SpeedCase(shapes.SHAPES["granite-3.1-1b"], decode_tokens=8, prefill_tokens=1024),
}


def doctor(
    device_name: Annotated[
        str | None,
        typer.Option(
            "--device", metavar="DEVICE", help="Test only cpu, cuda or cuda:N. Default: every device."
        ),
    ] = None,
) -> None:
    """Test every engine on every device, and print a report to paste into a bug."""
    report = _Report()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: report.warn(message)  # Python's own adds a path.
        only_device = None if device_name is None else choose_device(device_name)[0]
        usable_devices = _describe_machine(report)
        for device in usable_devices if only_device is None else [only_device]:
            _test_device(report, device)
    report.finish()


class _Report:
    def __init__(self) -> None:
        self._num_passed = self._num_failed = 0
        self._warnings: list[str] = []

    def write(self, text: str, end: str = "\n") -> None:
        print(_PATH.sub("<path>", text), end=end, flush=True)

    def fact(self, label: str, text: object) -> None:
        self.write(f"{label:{_LABEL_WIDTH}}{text}")

    def warn(self, message: Warning | str) -> None:
        self._warnings.append(" ".join(str(message).split()))

    def verdict(self, error: float, limit: float) -> str:
        if error <= limit:
            self._num_passed += 1
            return f"{error:.1e} ok"
        self._num_failed += 1
        return f"{error:.1e} FAILED (limit {limit:.0e})"

    def fail(self, error: Exception) -> None:
        self._num_failed += 1
        # After a fault, torch adds a paragraph of advice.
        first_line = str(error).partition("\n")[0]
        self.write(f"FAILED: {type(error).__name__}: {first_line}")

    @contextmanager
    def line(self, label: str) -> Iterator[None]:
        """A failure of any kind becomes the rest of the line, and the report goes on."""
        self.write(label, end="")
        try:
            yield
        except Exception as error:
            self.fail(error)

    def finish(self) -> None:
        self.write("")
        for warning in dict.fromkeys(self._warnings):
            self.fact("Warning", warning)
        self.fact("Result", f"{count_text(self._num_passed, 'check')} passed, {self._num_failed} failed")
        if self._num_failed:
            raise RuntimeError(
                f"{count_text(self._num_failed, 'check')} failed. Please report it, with this output."
            )


def _describe_machine(report: _Report) -> list[torch.device]:
    """Returns the devices that can be used."""
    for label, fact in environment.software().items():
        report.fact(label, fact)
    report.fact("Machine", environment.machine())
    report.fact("cpu", _native.DeviceSpec(*_native.lib.device_spec(_native.device_index(_CPU))))
    devices = [_CPU]
    try:
        gpus = environment.installed_gpus()
    except RuntimeError as error:
        report.fact("No GPU", error)
        return devices
    if not gpus:
        report.fact("No GPU", "torch finds none.")
    for device_idx, gpu in enumerate(gpus):
        report.fact(f"cuda:{device_idx}", gpu)
        try:
            devices.append(_native.resolve_device(device_idx))
        except RuntimeError as error:
            report.fact("", f"Not tested: {error}")
    return devices


def _test_device(report: _Report, device: torch.device) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Where graphs are captured.
        for engine in self_test.ENGINES[device.type]:
            report.write(f"\nEngine {engine} on {device}")
            _test_engine(report, device, engine)
    except Exception as error:
        report.write(f"{device} cannot be used, so the rest of its checks are left out. ", end="")
        report.fail(error)


def _test_engine(report: _Report, device: torch.device, engine: str) -> None:
    reasons = {}
    for formats in self_test.CANDIDATES:
        try:
            reasons[formats] = self_test.why_not_served(device, engine, formats)
        except RuntimeError as error:  # As when the instructions fail their known-answer test.
            report.write(_label(formats), end="")
            report.fail(error)
        else:
            if reasons[formats] is not None:
                continue
            with report.line(_label(formats)):
                _test_pairing(report, device, engine, formats)
        _raise_any_fault(device)

    served = [formats for formats, reason in reasons.items() if reason is None]
    if not served and (reason := reasons.get(_TIMED_FORMATS[-1])):
        report.write(f"  Not available: {reason}")
    wanted = _TIMED_FORMATS if reasons.get(_TIMED_FORMATS[-1]) is None else _TIMED_FP8_FORMATS
    if timed := [formats for formats in served if formats in wanted]:
        _time_engine(report, device, engine, timed)


def _test_pairing(report: _Report, device: torch.device, engine: str, formats: Formats) -> None:
    for shape in self_test.SHAPES:
        report.write(f"{shape.name} ", end="")
        verdict = report.verdict(
            self_test.worst_error(shape, formats, device, engine), error_limit(shape, formats)
        )
        report.write(verdict, end="\n" if shape is self_test.SHAPES[-1] else "   ")


def _time_engine(report: _Report, device: torch.device, engine: str, timed: list[Formats]) -> None:
    shape, decode_tokens, prefill_tokens = _SPEED_CASES[device.type]
    report.write(f"  Speed of {shape}")
    for formats, num_tokens in product(timed, (decode_tokens, prefill_tokens)):
        with report.line(_label(formats) + f"{count_text(num_tokens, 'token'):13}"):
            try:
                workload = random_workload(shape, formats, device, engine)
                # On a CPU, cold caches would take thousands of calls.
                is_cold = device.type == "cuda" and num_tokens == decode_tokens
                measured = measure_alone(workload, num_tokens, is_cold=is_cold)
            except OUT_OF_MEMORY:  # A server may be holding the rest, which is no fault of the engine's.
                report.write("skipped: it does not fit in the free memory")
                continue
            tile = "x".join(map(str, workload.plan(num_tokens).tile))
            verdict = report.verdict(measured.error, error_limit(shape, formats))
            report.write(f"{time_text(measured.timing.median_us):>9}   tile {tile:13}{verdict}")
        _raise_any_fault(device)


def _label(formats: Formats) -> str:
    return f"  {formats.option:{_PAIRING_WIDTH}}"


def _raise_any_fault(device: torch.device) -> None:
    """After a fault every use of the GPU fails, which would bury the one check that is to blame."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
