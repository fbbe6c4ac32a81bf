"""Runs SGLang's engine on a tiny checkpoint, and compares its answers."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

from engine_answers import NUM_NEW_TOKENS, PROMPT, VOCABULARY, assert_agree

CPU_OPTIONS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
}
_OPTIONS = {
    "skip_tokenizer_init": True,
    "disable_radix_cache": True,
    "max_total_tokens": 256,
    "log_level": "info",
}
_INVARIANT_BACKENDS = "DETERMINISTIC_ATTENTION_BACKEND_CHOICES"


def _as_on_a_gpu(stack, fuses_shared_experts):
    """SGLang keeps some options from a CPU, for want of kernels that are not ours."""
    stack.enter_context(mock.patch("sglang.srt.layers.quantization.auto_round._is_cpu_amx_available", True))
    stack.enter_context(mock.patch("sglang.srt.batch_invariant_ops.enable_batch_invariant_mode"))
    if fuses_shared_experts:
        gate = "sglang.srt.models.glm4_moe.Glm4MoeForCausalLM.shared_experts_fusion_disable_reason"
        stack.enter_context(mock.patch(gate, return_value=None))
        # SGLang's own quantised linear layers, which would serve this model's attention, need a GPU.
        stack.enter_context(
            mock.patch.dict("moesaic.integrations.sglang._engine._MODELS", linear=["glm4_moe"])
        )


def _run_scheduler(variables, log, fuses_shared_experts, *args, **kwargs):
    import attention_with_sinks
    from sglang.srt.managers.scheduler import run_scheduler_process

    attention_with_sinks.register()
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    with contextlib.ExitStack() as stack:
        # On a failure it would end its parent, the fork server.
        stack.enter_context(mock.patch("psutil.Process.send_signal"))
        _as_on_a_gpu(stack, fuses_shared_experts)
        run_scheduler_process(*args, **kwargs)


def _end_children(*_, **__):
    """SGLang's own would end the fork server too."""
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


@contextlib.contextmanager
def running(checkpoint, switch="strict", settings=None, fuses_shared_experts=False, **options):
    """`settings` are the plugin's variables, without MOESAIC_SGLANG_. Its `log` is the schedulers'."""
    import zmq
    from sglang.srt.entrypoints.engine import Engine

    zmq.Context.__del__ = lambda _: None  # It would wait for ever to send to an engine that has ended.
    # Its processes would each import SGLang afresh, which takes nine tenths of the time.
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(
        ["sglang.srt.entrypoints.engine", "sglang.srt.models.registry", "moesaic"]
    )
    variables = {f"MOESAIC_SGLANG_{name.upper()}": value for name, value in (settings or {}).items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(multiprocessing, "set_start_method"),
        mock.patch("sglang.srt.entrypoints.engine.kill_process_tree", _end_children),
        mock.patch(f"sglang.srt.arg_groups.choices.{_INVARIANT_BACKENDS}", ["torch_native", "triton"]),
    ):
        variables["MOESAIC_SGLANG"] = switch
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"  # It opens no port.
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0"  # Or each rank would need a NUMA node of its own.
        variables["SGLANG_NCCL_SO_PATH"] = f"{folder}/none"  # Or two ranks would try NCCL.
        if '"awq"' in (checkpoint.folder / "config.json").read_text():
            options["dtype"] = "float16"  # On a CPU, SGLang allows it no other.
        if checkpoint.reference.config.model_type == "gpt_oss":
            options["attention_backend"] = "intel_amx"
        log = Path(folder, "log")
        run = staticmethod(functools.partial(_run_scheduler, variables, log, fuses_shared_experts))
        try:
            with mock.patch.object(Engine, "run_scheduler_process_func", run), mock.patch("atexit.register"):
                engine = Engine(model_path=str(checkpoint.folder), **CPU_OPTIONS | _OPTIONS | options)
        except Exception as error:
            _end_children()
            raise RuntimeError(log.read_text() if log.exists() else "No scheduler started.") from error
        engine.log = log.read_text
        try:
            yield engine
        finally:
            print(log.read_text())
            engine.shutdown()


def generate_batch(engine, prompts):
    """For each prompt: all its tokens, and the log-probabilities that each but the first was drawn from."""
    results = engine.generate(
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": NUM_NEW_TOKENS},
        return_logprob=True,
        logprob_start_len=0,
        token_ids_logprob=list(range(VOCABULARY)),
    )
    answers = []
    for prompt, result in zip(prompts, results, strict=True):
        known = result["meta_info"]
        steps = [*known["input_token_ids_logprobs"][1:], *known["output_token_ids_logprobs"]]
        rows = [[each[0] for each in step] for step in steps]
        answers.append(([*prompt, *result["output_ids"]], torch.tensor(rows)))
    return answers


def generate(engine):
    return generate_batch(engine, [PROMPT])[0]


def assert_generates_like(engine, checkpoint):
    tokens, log_probabilities = generate(engine)
    assert_agree(log_probabilities, checkpoint.log_probabilities(tokens))
