"""Runs vLLM's engine on a tiny checkpoint, and compares its answers."""

import contextlib
import gc
import os
from unittest import mock

import torch

from engine_answers import NUM_NEW_TOKENS, PROMPT, VOCABULARY, assert_agree

# With these, every device serves the layers that the CPU does, and computes the same.
_SETTINGS = {"input_format": "none", "even_if_slower": "1"}


def device():
    """Asks nothing of CUDA, which would spoil it for a forked engine."""
    return os.environ["VLLM_TARGET_DEVICE"]


def engine_options(**changes):
    options = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 64,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 64,
        "max_logprobs": VOCABULARY,
        "kv_cache_memory_bytes": 1 << 25,
        "enable_prefix_caching": False,
        "kernel_config": {"enable_jit_warmup": False},
    }
    if device() == "cpu":
        options |= {"worker_cls": "torch_worker.TorchWorker", "compilation_config": {"custom_ops": ["none"]}}
    else:
        options["gpu_memory_utilization"] = 0.02  # Only what must be free, since the cache's size is given.
    return options | changes


@contextlib.contextmanager
def running(checkpoint, switch="strict", settings=None, **options):
    """An engine in this process. `settings` are the plugin's variables, without MOESAIC_VLLM_."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    settings = _SETTINGS | (settings or {})
    variables = {f"MOESAIC_VLLM_{name.upper()}": value for name, value in settings.items()}
    with (
        mock.patch.dict(os.environ, variables, MOESAIC_VLLM=switch),  # vLLM sets variables of its own too.
        # These two would take nine tenths of the time: importing vLLM afresh, and walking all its objects.
        mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
        mock.patch.object(gc, "collect", return_value=0),
        mock.patch("vllm.plugins.plugins_loaded", False),  # Or it would look for them once in a process.
        # Or vLLM would compile some small functions of an eager model too.
        torch.compiler.set_stance("force_eager" if options.get("enforce_eager", True) else "default"),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(checkpoint.folder), **engine_options(**options))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def model_of(llm):
    return llm.apply_model(lambda model: model)[0]


def expert_layers(model):
    return [
        module
        for module in model.modules()
        if hasattr(module, "get_expert_weights") and hasattr(module, "quant_method")
    ]


def methods_of_ours(llm):
    """Of the layers that are no routers."""
    methods = (getattr(module, "quant_method", None) for module in model_of(llm).modules())
    ours = (method for method in methods if type(method).__module__.startswith("moesaic"))
    return [method for method in ours if type(method).__name__ != "_KeptAsLoaded"]


def call_experts(layer, x, weights, ids):
    """The arguments and the answer are on the CPU."""
    return layer.forward_modular(*(tensor.to(device()) for tensor in (x, weights, ids))).to("cpu", copy=True)


def generate_batch(llm, prompts, num_new_tokens=NUM_NEW_TOKENS):
    """For each prompt: all its tokens, and the log-probabilities that each but the first was drawn from."""
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=num_new_tokens, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY
    )
    answers = []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False):
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        rows = [[step[token].logprob for token in range(VOCABULARY)] for step in steps]
        answers.append(([*result.prompt_token_ids, *result.outputs[0].token_ids], torch.tensor(rows)))
    return answers


def generate(llm, prompt=PROMPT, num_new_tokens=NUM_NEW_TOKENS):
    return generate_batch(llm, [prompt], num_new_tokens)[0]


def assert_generates_like(llm, checkpoint):
    tokens, log_probabilities = generate(llm)
    assert_agree(log_probabilities, checkpoint.log_probabilities(tokens))
