"""How far memory rises, while a model loads, above what stays. For Linux.

    python tools/loading_peak.py MODEL [--format FORMAT] [--device DEVICE]

The host's figures are the resident set's, so they count the pages of mapped files too.
"""

import argparse
import re
from pathlib import Path

import torch
import transformers

import moesaic as ms


def host_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--format")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    # Imports and the GPU's context are no part of the model.
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    with torch.device("meta"):
        transformers.AutoModelForCausalLM.from_config(config)
    torch.empty(1, device=arguments.device)
    before = host_bytes("VmRSS")

    model = ms.from_pretrained(arguments.model, arguments.format, device=arguments.device)
    weights = {tensor.data_ptr(): tensor.nbytes for tensor in model.parameters()}
    figures = {
        "weights": sum(weights.values()),
        "host, stays": host_bytes("VmRSS") - before,
        "host, peak": host_bytes("VmHWM") - before,
    }
    if model.device.type == "cuda":
        figures["device, stays"] = torch.cuda.memory_allocated(model.device)
        figures["device, peak"] = torch.cuda.max_memory_allocated(model.device)
        figures["reserved, peak"] = torch.cuda.max_memory_reserved(model.device)
        torch.cuda.empty_cache()
        figures["reserved, stays"] = torch.cuda.memory_reserved(model.device)
    for name, num_bytes in figures.items():
        print(f"{name:15} {num_bytes / 1e6:6.0f} MB")


if __name__ == "__main__":
    main()
