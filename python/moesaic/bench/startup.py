"""The time from `import moesaic` to a layer's first result, and the memory, in a process of its own."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moesaic._reference import relative_l2
from moesaic._weights.matrices import Matrices
from moesaic.bench.accuracy import error_limit
from moesaic.bench.formats import Formats
from moesaic.bench.peers.peer import Stored
from moesaic.bench.shapes import ExpertShape, Shape
from moesaic.bench.workload import ExpertWorkload, random_workload

# Run as a script, the file would put this folder's modules on the path.
_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


@dataclass(frozen=True)
class Startup:
    """Times are seconds."""

    shape: Shape
    formats: Formats
    num_tokens: int
    import_torch_s: float
    import_s: float  # Of moesaic, after torch.
    build_s: float
    first_call_s: float
    layer_bytes: int
    peak_device_bytes: int | None  # While building and calling, besides the weights that it is built from.
    peak_host_bytes: int | None  # Of the whole process.
    error: float
    error_limit: float

    @property
    def from_build_s(self) -> float:
        return self.build_s + self.first_call_s

    @property
    def from_import_s(self) -> float:
        return self.import_s + self.from_build_s


def measure_startup(
    shape: Shape,
    formats: Formats,
    num_tokens: int,
    device: torch.device,
    engine: str | None,
    batch_invariant: bool = False,
) -> Startup:
    """The process is sent one expert and copies it, so that nothing of ours has run when the clock starts."""
    one = shape
    if isinstance(shape, ExpertShape):
        one = ExpertShape(shape.name, shape.hidden, shape.intermediate, num_experts=1, top_k=1)
    workload = random_workload(one, formats, device)
    call = next(workload.calls(num_tokens))
    options: dict[str, Any] = {
        "input_format": formats.inputs,
        "engine": engine,
        "batch_invariant": batch_invariant,
    }
    case: dict[str, Any] = {"device": str(device), "format": formats.weights, "options": options}
    if isinstance(workload, ExpertWorkload):
        # All experts are alike, so any routing whose weights add up to 1 gives the one expert's answer.
        ids = torch.arange(num_tokens * shape.top_k).view(num_tokens, -1) % shape.num_experts
        routing = [ids, torch.full(ids.shape, 1 / shape.top_k)]
        scales = workload.input_scales
        options["input_scales"] = scales and tuple(scale.cpu().reshape(()) for scale in scales)
        matrices, case["num_experts"] = workload.weights._asdict(), shape.num_experts
    else:
        options["input_scale"] = None if workload.input_scale is None else workload.input_scale.cpu()
        matrices, case["num_experts"], routing = {"weight": workload.weight}, None, []
    case["weights"] = {name: _members(each) for name, each in matrices.items()}
    case["arguments"] = [call.x.cpu(), *routing]

    facts, out = _run(case)
    first = call._replace(x=call.x[:16], routing=tuple(tensor[:16] for tensor in call.routing))
    error = relative_l2(out[:16], workload.expected(first))
    return Startup(shape, formats, num_tokens, **facts, error=error, error_limit=error_limit(shape, formats))


def _members(matrices: Matrices) -> list[torch.Tensor]:
    return [member.cpu() for member in Stored.of(matrices) if member is not None]


def _run(case: dict[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save(case, folder / "case.pt")
        command = [sys.executable, "-c", _RUN_FILE, str(Path(__file__).with_name("first_result.py")), name]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode != 0:
            last_words = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise RuntimeError(f"The process that --startup times has failed: {last_words}")
        return json.loads((folder / "facts.json").read_text()), torch.load(folder / "out.pt")
