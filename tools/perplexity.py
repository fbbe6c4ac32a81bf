"""A model's perplexity in several formats, on Newton's Opticks (1730) or a text file.

    python tools/perplexity.py MODEL transformers bf16 nvfp4 fp8_block:fp8_block nvfp4+fp8_block

Each variant is FORMAT[:INPUT_FORMAT][+DENSE_FORMAT], or "transformers" for its own BF16 layers.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers
import tvm_ffi

import moesaic as ms

# In the public domain. tvm-ffi's wheel has Project Gutenberg's edition, among libbacktrace's test data.
OPTICKS = Path(tvm_ffi.__file__).parent / "3rdparty/libbacktrace/Isaac.Newton-Opticks.txt"
WINDOW_TOKENS = 512


def load(name: str, variant: str, device: str) -> Any:
    if variant == "transformers":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    formats, _, dense_format = variant.partition("+")
    format, _, input_format = formats.partition(":")
    options = {"input_format": input_format or None, "dense_format": dense_format or None}
    return ms.from_pretrained(name, format, device=device, **options)


def spread_windows(name: str, text: str, count: int) -> torch.Tensor:
    """Evenly through the text, whose lines are joined within each paragraph."""
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n") if paragraph.strip())
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
    spacing = len(ids) // (count + 1)
    if spacing < WINDOW_TOKENS:
        raise ValueError(f"The text has {len(ids)} tokens, too few for {count} windows. Ask for fewer.")
    return torch.stack([ids[idx * spacing :][:WINDOW_TOKENS] for idx in range(1, count + 1)])


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(ids, labels=ids).loss.item() for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--text", type=Path, default=OPTICKS)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    windows = spread_windows(arguments.model, arguments.text.read_text("utf-8-sig"), arguments.windows)
    for variant in arguments.variants:
        value = perplexity(load(arguments.model, variant, arguments.device), windows)
        print(f"{variant:24} {value:.2f}", flush=True)


if __name__ == "__main__":
    main()
