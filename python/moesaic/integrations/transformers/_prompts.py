"""From text and messages to tokens."""

import os
from typing import Any

import jinja2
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


def encode_text(tokenizer: Any, text: str) -> list[int]:
    _check_unicode(text)
    return _not_empty(tokenizer(text)["input_ids"], text)


class Chat:
    """The messages so far, which the model's chat template turns into tokens."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        if tokenizer.chat_template is None:
            raise ValueError(
                "The model has no chat template, which a conversation and --system need. "
                "Give only a PROMPT for it to continue, or choose an instruction-tuned model."
            )
        self._tokenizer = tokenizer
        self._messages: list[dict[str, str]] = []
        greeting = _message("user", "Hello")
        self._render([greeting], "Pass --raw and a PROMPT to skip it.")
        if system is not None:
            self._messages.append(_message("system", system))
            remedy = "Leave out --system, and put its text in the first message."
            renderings = {
                self._render([_message("system", system + end), greeting], remedy) for end in ("", ".")
            }
            if len(renderings) == 1:
                raise ValueError(f"The model's chat template ignores a system prompt. {remedy}")

    def ask(self, text: str) -> list[int]:
        """Adds a user's message, and returns the tokens up to where the answer starts."""
        self._messages.append(_message("user", text))
        rendering = self._render(self._messages, "Pass --raw and a PROMPT to skip it.")
        return _not_empty(self._tokenizer(rendering, add_special_tokens=False)["input_ids"], text)

    def add_answer(self, text: str) -> None:
        self._messages.append(_message("assistant", text))

    def _render(self, messages: list[dict[str, str]], remedy: str) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template fails: {error}. {remedy}") from error


def _message(role: str, text: str) -> dict[str, str]:
    _check_unicode(text)
    return {"role": role, "content": text}


def _check_unicode(text: str) -> None:
    """Python keeps bytes that it cannot decode as lone surrogates, which tokenizers do not take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The text has a byte that is not UTF-8 after {error.start} characters. Convert it to UTF-8."
        ) from error


def _not_empty(ids: list[int], text: str) -> list[int]:
    if not ids:
        raise ValueError(f"PROMPT is {text!r}, which makes no tokens. Give some text.")
    return ids
