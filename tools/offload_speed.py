"""Times a model that does not fit the GPU: with our experts in host memory, and as transformers offloads it.

    python tools/offload_speed.py [--layers N] [--gigabytes G] [cpu] [auto] [transformers]

The model has Qwen3-30B-A3B's shape. To save time, every layer holds a copy of the same seeded weights.
"""

import argparse
import copy
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import torch
import transformers
from safetensors.torch import save_file

import moesaic as ms
from moesaic import _native
from moesaic.bench.serving.models import SHAPES, Seeded
from moesaic.integrations.transformers._replay import Replay

GPU, SHAPE = torch.device("cuda", 0), SHAPES["qwen3-30b-a3b"]
FIRST_LAYER = "model.layers.0."
CONTEXT_BYTES = 1e9  # For what torch's allocator does not count.


def write_checkpoint(folder: Path, num_layers: int) -> None:
    """In NVFP4. A layer's file is the first one's with other names in its header."""
    Seeded(SHAPE, "nvfp4", num_layers).write_config(folder)
    tensors = {key: tensor.to("cpu", copy=True) for key, tensor in Seeded(SHAPE, "nvfp4", 1).tensors(GPU)}
    layer = {key: tensors.pop(key) for key in list(tensors) if key.startswith(FIRST_LAYER)}
    save_file(tensors, folder / "rest.safetensors")
    save_file(layer, folder / "0.safetensors")

    def write_layer(idx: int) -> None:
        with (
            (folder / "0.safetensors").open("rb") as first,
            (folder / f"{idx}.safetensors").open("wb") as file,
        ):
            header = first.read(int.from_bytes(first.read(8), "little"))
            header = header.replace(FIRST_LAYER.encode(), f"model.layers.{idx}.".encode())
            header += b" " * (-len(header) % 8)
            file.write(len(header).to_bytes(8, "little") + header)
            shutil.copyfileobj(first, file, 1 << 22)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_layer, range(1, num_layers)))
    files = dict.fromkeys(tensors, "rest.safetensors")
    for idx in range(num_layers):
        files |= {key.replace(FIRST_LAYER, f"model.layers.{idx}."): f"{idx}.safetensors" for key in layer}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def offloaded_by_transformers(num_layers: int, room: int) -> Any:
    """In BF16, since it has no NVFP4. `device_map="auto"` makes these two calls of accelerate."""
    config = transformers.AutoConfig.for_model(**SHAPE.config | {"num_hidden_layers": 1})
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    layers, model.config.num_hidden_layers = model.cpu().model.layers, num_layers
    for idx in range(1, num_layers):
        shared = {
            id(parameter): torch.nn.Parameter(parameter.clone()) for parameter in layers[0].parameters()
        }
        layers.append(copy.deepcopy(layers[0], shared | {id(model.config): model.config}))
        layers[idx].self_attn.layer_idx = idx
    # As transformers does, this leaves a tenth of the GPU for activations.
    limits = {GPU.index: room * 9 // 10, "cpu": 1 << 40}
    places = accelerate.infer_auto_device_map(
        model, limits, no_split_module_classes=[type(layers[0]).__name__]
    )
    return accelerate.dispatch_model(model, places)


def seconds(function: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Arrivals(list[float]):
    """A streamer: when generate took the prompt, and when it gave each token."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, num_prompt_tokens: int, num_tokens: int) -> Arrivals:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, num_prompt_tokens), generator=generator).to(GPU)
    settings = {"max_new_tokens": num_tokens, "min_new_tokens": num_tokens, "streamer": (times := Arrivals())}
    model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return times


def report_speed(name: str, model: Any, num_prompt_tokens: int, num_tokens: int) -> None:
    """The first two steps of decoding are given apart, since they capture any graphs."""
    start, first, *rest = generate(model, num_prompt_tokens, num_tokens)
    report = f"{name}: {num_prompt_tokens} tokens of prompt in {first - start:.3f} s"
    if rest:
        rate = (len(rest) - 2) / (rest[-1] - rest[1])
        report += f", two more in {rest[1] - first:.3f} s, then {rate:.2f} tokens a second"
    print(report, flush=True)


def report_reading(model: Any) -> None:
    """The CPU's calls while the model decodes, beside a plain read of whole layers."""
    layers = [module for module in model.modules() if isinstance(module, ms.MoE) and module.packed.is_cpu]
    top_k, found = model.config.num_experts_per_tok, torch.zeros(1, dtype=torch.int32)
    forward, calls = ms.MoE.forward, []

    def timed(layer: Any, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = forward(layer, *arguments, **options)
        if layer.packed.is_cpu:
            calls.append(time.perf_counter() - start)
        return result

    with mock.patch.object(ms.MoE, "forward", timed), Replay(model, 16):
        generate(model, 1, 16)
    read = statistics.median(
        seconds(partial(_native.lib.read_memory, each.packed.flatten(), found)) for each in layers
    )
    ours, plain = (
        top_k * layers[0].packed[0].nbytes / statistics.median(calls),
        layers[0].packed.nbytes / read,
    )
    print(
        f"Experts are read at {ours / 1e9:.1f} GB/s, {ours / plain:.0%} of a plain read's {plain / 1e9:.1f}."
    )


def time_ours(name: str, model: Any) -> None:
    generate(model, 4096, 2)  # Warms up.
    report_speed(name, model, 4096, 1)
    report_speed(name, model, 128, 16)
    with Replay(model, 128):
        report_speed(f"{name}, as `moesaic generate` runs it", model, 128, 128)
    report_reading(model)
    print(f"torch reserved at most {torch.cuda.max_memory_reserved() / 1e9:.2f} GB.", flush=True)


def time_transformers(model: Any) -> None:
    report_speed("transformers", model, 128, 5)  # A token takes seconds, so nothing is warmed up.


def limit_gpu(gigabytes: float) -> int:
    room = int(gigabytes * 1e9 - CONTEXT_BYTES)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    return room


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=["cpu", "auto", "transformers"])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--gigabytes", type=float, default=8, help="Of the GPU.")
    arguments = parser.parse_args()
    room = limit_gpu(arguments.gigabytes)
    print(f"{torch.cuda.get_device_name()}; {_native.describe(torch.device('cpu'))}")
    for way in arguments.ways:
        torch.cuda.empty_cache()
        if way == "transformers":
            time_transformers(offloaded_by_transformers(arguments.layers, room))
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), arguments.layers)
            time_ours(way, ms.from_pretrained(folder, device=GPU, experts_device=way))


if __name__ == "__main__":
    main()
