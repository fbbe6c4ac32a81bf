"""vLLM and SGLang behind one interface. Each is made in a process of its own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from moesaic.bench.serving.models import Seeded

Prompts = list[list[int]]


class Start(NamedTuple):
    """What an engine is started with."""

    model: str  # A folder, or a name on the hub.
    seeded: Seeded | None  # If so, the folder holds only a config.
    max_sequences: int
    max_length: int
    max_batch_tokens: int
    options: dict[str, Any]  # The user's, for the engine's constructor.


class Engine(Protocol):
    vocabulary: int

    def generate(self, prompts: Prompts, num_new_tokens: int) -> None:
        """Greedily, and whatever the tokens are."""

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        """Of each of its tokens but the first."""

    def close(self) -> None: ...


class Vllm:
    def __init__(self, start: Start) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import DefaultModelLoader

        if start.seeded is not None:
            DefaultModelLoader.get_all_weights = _giving(start.seeded)
        options = {
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_num_seqs": start.max_sequences,
            "max_model_len": start.max_length,
            "max_num_batched_tokens": max(start.max_batch_tokens, start.max_length),
        }
        self.llm = LLM(start.model, **options | start.options)
        self.vocabulary = int(self.llm.llm_engine.model_config.get_vocab_size())

    def generate(self, prompts: Prompts, num_new_tokens: int) -> None:
        self._generate(prompts, max_tokens=num_new_tokens)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        (result,) = self._generate([prompt], max_tokens=1, prompt_logprobs=0)
        return [
            step[token].logprob for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        ]

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def _generate(self, prompts: Prompts, **sampling: int) -> Any:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


class Sglang:
    def __init__(self, start: Start) -> None:
        from sglang.srt.entrypoints.engine import Engine

        if start.seeded is not None:
            Engine.run_scheduler_process_func = staticmethod(functools.partial(_run_scheduler, start.seeded))
        options = {
            "skip_tokenizer_init": True,
            "disable_radix_cache": True,
            "max_running_requests": start.max_sequences,
            "context_length": start.max_length + 8,  # It keeps a few positions to itself.
            "log_level": "info",
        }
        self.engine = Engine(model_path=start.model, **options | start.options)
        self.vocabulary = int(self.engine.tokenizer_manager.model_config.vocab_size)

    def generate(self, prompts: Prompts, num_new_tokens: int) -> None:
        greedy = {"temperature": 0, "ignore_eos": True, "max_new_tokens": num_new_tokens}
        self.engine.generate(input_ids=prompts, sampling_params=greedy)

    def log_probabilities(self, prompt: list[int]) -> list[float]:
        answer = self.engine.generate(
            input_ids=prompt, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
        )
        return [step[0] for step in answer["meta_info"]["input_token_logprobs"][1:]]

    def close(self) -> None:
        self.engine.shutdown()


ENGINES: dict[str, Callable[[Start], Engine]] = {"vllm": Vllm, "sglang": Sglang}
LABELS = {"vllm": "vLLM", "sglang": "SGLang"}


def _giving(seeded: Seeded) -> Callable[..., Any]:
    """In place of the method with which either engine's loader reads a checkpoint."""

    def tensors(loader: Any, model_config: Any, model: torch.nn.Module) -> Any:
        return seeded.tensors(next(model.parameters()).device)

    return tensors


def _run_scheduler(seeded: Seeded, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader._get_all_weights = _giving(seeded)
    run_scheduler_process(*args, **kwargs)
