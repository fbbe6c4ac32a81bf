"""What a new process pays for a layer's first result. `startup` runs this file, given a folder to work in.

It is run by its path and imports late, so that the imports are timed too.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any


def main(folder: Path) -> None:
    start = time.perf_counter()
    import torch

    has_torch = time.perf_counter()
    import moesaic

    has_moesaic = time.perf_counter()
    case = torch.load(folder / "case.pt")
    device = torch.device(case["device"])
    on_gpu = device.type == "cuda"

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    # Not timed: it stands for loading a checkpoint, and starts torch's CUDA, but runs nothing of ours.
    def loaded(members: list[torch.Tensor]) -> Any:
        members = [member.to(device) for member in members]
        if case["num_experts"]:
            members = [member.expand(case["num_experts"], *member.shape[1:]).clone() for member in members]
        return members[0] if len(members) == 1 else moesaic.QuantizedTensor(case["format"], *members)

    weights = {name: loaded(members) for name, members in case["weights"].items()}
    arguments = [tensor.to(device) for tensor in case["arguments"]]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    loaded_bytes = torch.cuda.memory_allocated(device) if on_gpu else 0

    has_weights = now()
    layer = (moesaic.MoE if case["num_experts"] else moesaic.Linear)(**weights, **case["options"])
    has_layer = now()
    out = layer(*arguments)
    has_result = now()

    torch.save(out.cpu(), folder / "out.pt")
    facts = {
        "import_torch_s": has_torch - start,
        "import_s": has_moesaic - has_torch,
        "build_s": has_layer - has_weights,
        "first_call_s": has_result - has_layer,
        "layer_bytes": sum(parameter.nbytes for parameter in layer.parameters()),
        "peak_device_bytes": torch.cuda.max_memory_allocated(device) - loaded_bytes if on_gpu else None,
        "peak_host_bytes": _peak_host_bytes(),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def _peak_host_bytes() -> int | None:
    """Not from getrusage, whose peak a process inherits from the one that started it."""
    status = Path("/proc/self/status")
    words = status.read_text().split() if status.exists() else []
    return 1024 * int(words[words.index("VmHWM:") + 1]) if "VmHWM:" in words else None


if __name__ == "__main__":
    main(Path(sys.argv[1]))
