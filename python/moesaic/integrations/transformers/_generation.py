"""From a prompt's tokens to streamed text."""

import sys
import time
from typing import Any, NamedTuple

import torch
import transformers

from moesaic.integrations.transformers._replay import CACHE, Replay, has_only_full_attention

_DECODING: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class Answer(NamedTuple):
    text: str
    seconds: list[float]  # Until each of its tokens.
    num_cached: int  # The prompt's first tokens, which did not have to be read again.
    has_graph: bool  # Whether a CUDA graph decoded it.


class Generator:
    """Continues one prompt after another, and keeps the keys and values of the tokens that they share."""

    def __init__(self, model: Any, tokenizer: Any, settings: dict[str, Any]) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._cache: Any = None
        self._cached_ids: list[int] = []
        config = model.config.get_text_config(decoder=True)
        self.context_length: int = getattr(config, "max_position_embeddings", None) or sys.maxsize

    def stream(self, ids: list[int], max_tokens: int) -> Answer:
        """Prints the continuation as it comes."""
        num_cached = self._rewind_to(ids)
        resumption = {CACHE: self._cache, "cache_implementation": None} if num_cached else {}
        streamer = _TimedStreamer(self._tokenizer)
        input_ids = torch.tensor([ids], device=self._model.device)
        start = time.perf_counter()
        try:
            with Replay(self._model, max_tokens) as replay:
                output = self._model.generate(
                    input_ids,
                    attention_mask=torch.ones_like(input_ids),
                    max_new_tokens=max_tokens,
                    num_beams=1,
                    num_return_sequences=1,
                    return_dict_in_generate=True,
                    streamer=streamer,
                    **self._settings | resumption,
                )
        except KeyboardInterrupt:
            streamer.end()
            raise
        all_ids = output.sequences[0].tolist()
        self._cache = output[CACHE] if has_only_full_attention(output.get(CACHE)) else None
        self._cached_ids = [] if self._cache is None else all_ids[: self._cache.get_seq_length()]
        seconds = [arrival - start for arrival in streamer.arrivals[1:]]  # The first is the prompt's.
        text = self._tokenizer.decode(all_ids[len(ids) :], **_DECODING)
        return Answer(text, seconds, num_cached, replay.has_replayed)

    def _rewind_to(self, ids: list[int]) -> int:
        """A template may rewrite earlier turns. The last token is always read, for its logits."""
        pairs = list(zip(self._cached_ids, ids[:-1], strict=False))
        num_shared = next((idx for idx, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if num_shared < len(self._cached_ids):
            self._cache.crop(num_shared - len(self._cached_ids))
        return num_shared


class _TimedStreamer:
    def __init__(self, tokenizer: Any) -> None:
        self.arrivals: list[float] = []
        self._printer: Any = transformers.TextStreamer(tokenizer, skip_prompt=True, **_DECODING)

    def put(self, tokens: torch.Tensor) -> None:
        self.arrivals.append(time.perf_counter())  # They are on the host, so the device has finished.
        self._printer.put(tokens)

    def end(self) -> None:
        self._printer.end()
