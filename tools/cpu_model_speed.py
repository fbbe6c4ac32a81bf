"""Times loading, a prompt and decoding on the CPU: transformers in BF16, and with our experts.

python tools/cpu_model_speed.py MODEL [--format nvfp4]
"""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

import moesaic as ms
from moesaic import _native

PROMPT_TOKENS, NUM_STEPS, NUM_ROUNDS = 512, 8, 3


def time_round(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """The seconds for the prompt, and for a step after it."""
    cache, seconds = transformers.DynamicCache(config=model.config), []
    for _ in range(1 + NUM_STEPS):
        start = time.perf_counter()
        ids = model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--format", default="nvfp4")
    arguments = parser.parse_args()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    ids = torch.randint(
        theirs.config.vocab_size, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)
    )
    theirs(ids[:, :8])  # The imports are done by now.

    start = time.process_time()
    ours = ms.from_pretrained(arguments.model, arguments.format)
    print(
        f"{_native.describe(ours.device)}: loaded in {time.process_time() - start:.1f} CPU-seconds.",
        flush=True,
    )
    for _ in range(NUM_ROUNDS):  # In turn, so that a busy machine slows both alike.
        (their_prompt, their_step), (prompt, step) = time_round(theirs, ids), time_round(ours, ids)
        print(
            f"Prompt: {prompt:.2f} s against {their_prompt:.2f}, {their_prompt / prompt:.2f} x. "
            f"Step: {1e3 * step:.0f} ms against {1e3 * their_step:.0f}, {their_step / step:.2f} x.",
            flush=True,
        )


if __name__ == "__main__":
    main()
