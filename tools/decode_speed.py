"""Times decoding under a CUDA graph: transformers with its own BF16 layers, and with ours.

    python tools/decode_speed.py [--layers N]

The model has Qwen3-30B-A3B's layers, with seeded weights. To save time and disk it has only some of the 48,
and the same share of the vocabulary, so that the output head weighs as it does in the whole model.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import moesaic as ms
from moesaic.bench.timing import time_launches

ALL_LAYERS, VOCABULARY = 48, 151_936
PROMPT_TOKENS, CACHE_TOKENS = 128, 512
STEPS_PER_GRAPH = 16  # Each replay goes on from the last, so all of them must fit in the cache.


def build_model(num_layers: int, device: torch.device) -> Any:
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY * num_layers // ALL_LAYERS // 16 * 16,
        num_hidden_layers=num_layers,
        hidden_size=2048,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def greedy_step(model: Any) -> Callable[[], torch.Tensor]:
    """Runs a prompt, and returns what decodes one more token without the host, and gives its logits."""
    generator = torch.Generator().manual_seed(1)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), generator=generator).to(model.device)
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_TOKENS)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    position = torch.full_like(token, PROMPT_TOKENS)
    slots = torch.arange(CACHE_TOKENS, device=model.device).view(1, 1, 1, -1)

    def step() -> torch.Tensor:
        inputs = {"position_ids": position, "attention_mask": slots <= position, "past_key_values": cache}
        logits = model(token, **inputs).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    return step


def time_token_us(model: Any) -> float:
    step, last = greedy_step(model), {}
    timing = time_launches([lambda: last.update(logits=step())] * STEPS_PER_GRAPH, model.device)
    if not last["logits"].isfinite().all():
        raise RuntimeError("The logits of the last timed token are not finite.")
    return timing.median_us


def contenders(num_layers: int, device: torch.device) -> Iterator[tuple[str, Any]]:
    model = build_model(num_layers, device)
    # "eager" waits for the host, so it cannot be captured. The others fetch kernels from the hub.
    for name in ("grouped_mm", "batched_mm", "moesaic"):
        model.set_experts_implementation(name)
        yield f"BF16, experts_implementation={name}", model
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        del model
        for dense_format in (None, "nvfp4"):
            name = f"from_pretrained, format=nvfp4, dense_format={dense_format}"
            yield name, ms.from_pretrained(folder, "nvfp4", dense_format=dense_format, device=device)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    num_layers, device = parser.parse_args().layers, torch.device("cuda")
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    times_us: list[float] = []
    for name, model in contenders(num_layers, device):
        times_us.append(time_token_us(model))
        speed_up = f"{min(times_us[:2]) / times_us[-1]:5.2f} x" if len(times_us) > 2 else ""
        print(f"{name:55} {times_us[-1]:7.0f} us a token {speed_up}", flush=True)


if __name__ == "__main__":
    main()
