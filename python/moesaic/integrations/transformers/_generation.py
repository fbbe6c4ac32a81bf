"""From a prompt to streamed text."""

import os
import time
from typing import Any

import jinja2
import torch
import transformers

from moesaic.checkpoints.files import Checkpoint
from moesaic.integrations.transformers._skeleton import model_config

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(name: str, revision: str | None) -> Any:
    checkpoint = Checkpoint(name, revision)
    if not any(map(checkpoint.has_file, _TOKENIZER_FILES)):  # transformers would make up an empty one.
        raise FileNotFoundError(
            f"{name} has no {' or '.join(_TOKENIZER_FILES)}. Copy the tokenizer's files beside the weights."
        )
    config, folder_or_hub_id = model_config(checkpoint), os.path.expanduser(name)  # noqa: PTH111
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder_or_hub_id, config=config, revision=revision, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise ValueError(f"Cannot read the tokenizer of {name}: {error}. Fetch its files again.") from error


def encode_prompt(tokenizer: Any, prompt: str, is_raw: bool) -> torch.Tensor:
    """As a user's message, if the model has a chat template."""
    if is_raw or tokenizer.chat_template is None:
        ids = tokenizer(prompt)["input_ids"]
    else:
        messages = [{"role": "user", "content": prompt}]
        try:
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template fails: {error}. Pass --raw to skip it.") from error
    if not ids:
        raise ValueError(f"PROMPT is {prompt!r}, which makes no tokens. Give some text.")
    return torch.tensor([ids])


def stream_text(model: Any, tokenizer: Any, input_ids: torch.Tensor, max_tokens: int) -> list[float]:
    """Prints the likeliest continuation as it comes, and returns the seconds until each of its tokens."""
    streamer = _TimedStreamer(tokenizer)
    input_ids = input_ids.to(model.device)
    start = time.perf_counter()
    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )
    return [arrival - start for arrival in streamer.arrivals[1:]]  # The first is the prompt's.


class _TimedStreamer:
    def __init__(self, tokenizer: Any) -> None:
        self.arrivals: list[float] = []
        self._printer: Any = transformers.TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def put(self, tokens: torch.Tensor) -> None:
        self.arrivals.append(time.perf_counter())  # They are on the host, so the device has finished.
        self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()
