"""vLLM as a user starts it: in a new program, with its own choice of compiling, graphs and processes."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import moesaic  # noqa: F401  A user may import it before vLLM.
from engine_answers import PROMPT, VOCABULARY, assert_agree, errors
from vllm_engines import engine_options, expert_layers, generate, generate_batch, model_of, running

pytestmark = pytest.mark.gpu

TIMEOUT = 400  # Seconds.
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}

# The lengths of prompts: alone, padded to a graph's size, and too many tokens for any graph.
BATCHES = ([20], [3, 9, 5], [40, 33, 17, 64, 29])


@pytest.fixture
def in_new_processes(tmp_path):
    """Takes functions, runs them side by side, and returns what they return."""
    processes = []

    def run(*functions):
        files = [tmp_path / f"result{idx}" for idx in range(len(functions))]
        for arguments in zip(functions, files, strict=True):
            processes.append(multiprocessing.get_context("spawn").Process(target=save_result, args=arguments))
            processes[-1].start()
        for process in processes:
            process.join(TIMEOUT)
        assert [process.exitcode for process in processes] == [0] * len(processes)
        return [pickle.loads(file.read_bytes()) for file in files]

    yield run
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def save_result(function, file):
    os.setsid()  # So that its engine ends with it.
    file.write_bytes(pickle.dumps(function()))


def in_a_fork(function):
    receiver, sender = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=lambda: sender.send(function())).start()
    sender.close()
    return receiver.recv()


def answers_of_default_engine(folder, switch, options):
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    # Stock vLLM runs the same values in BF16, so neither rounds its inputs.
    os.environ.update(MOESAIC_VLLM=switch, MOESAIC_VLLM_INPUT_FORMAT="none")
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = in_a_fork  # Or it would import vLLM once more.
    sizes = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    llm = LLM(
        str(folder), **engine_options(enforce_eager=False, kv_cache_memory_bytes=1 << 27, **sizes, **options)
    )
    answers = []
    for lengths in BATCHES:
        prompts = [[(37 * idx + 11 * length) % VOCABULARY for idx in range(length)] for length in lengths]
        answers += generate_batch(llm, prompts, num_new_tokens=8)
    llm.llm_engine.engine_core.shutdown()
    return answers


@pytest.mark.parametrize(
    ("family", "convention", "options"),
    [
        ("qwen3_5_moe_text", "modelopt:nvfp4", MTP),
        ("deepseek_v3", "modelopt:nvfp4", {}),
        ("gpt_oss", "gpt_oss", {}),
        ("qwen3_moe", "modelopt:nvfp4", {}),
        ("qwen3_moe", "modelopt_experts:nvfp4", {}),
    ],
)
def test_we_are_as_close_to_transformers_as_vllm_is(
    checkpoint, in_new_processes, tmp_path, capfd, family, convention, options
):
    """vLLM is given the decoded weights, which BF16 holds exactly. Its own NVFP4 would merge their scales."""
    model = checkpoint(family, convention)
    both = in_new_processes(
        partial(answers_of_default_engine, model.folder, "strict", options),
        partial(answers_of_default_engine, model.in_bf16(tmp_path / "bf16").folder, "0", options),
    )
    log = capfd.readouterr().out
    print(log)
    assert "moesaic serves" in log

    # This shows the positions at which any rounding counts for much.
    rounding = replace(model, reference=copy.deepcopy(model.reference).bfloat16())
    in_bf16 = [(tokens, rounding.log_probabilities(tokens)) for tokens, _ in both[0]]
    ours, stock, rounded = (
        torch.cat([errors(actual, model.log_probabilities(tokens)) for tokens, actual in answers])
        for answers in (*both, in_bf16)
    )
    for name, each in (("With the plugin", ours), ("Without", stock), ("In transformers' BF16", rounded)):
        worst, position = each.max(0)
        print(
            f"{name}, logits differ by {each.median():.4f} in the median, and by {worst:.4f} at {position}."
        )
    assert ours.median() <= 1.1 * stock.median()
    assert ours.max() <= 1.5 * stock.max()


def peak_over_experts(folder):
    sizes = {"num_experts": 128, "hidden_size": 1024, "moe_intermediate_size": 512}
    with running(
        mock.Mock(folder=folder), enable_sleep_mode=True, load_format="dummy", hf_overrides=sizes
    ) as llm:
        packed_bytes = sum(layer.moesaic_packed.nbytes for layer in expert_layers(model_of(llm)))
        return torch.cuda.max_memory_reserved() / packed_bytes


def test_sleep_mode_holds_the_experts_once(checkpoint, in_new_processes):
    """Two of the sixteen layers come on top, and all that is no expert."""
    model = checkpoint("qwen3_moe", "modelopt:nvfp4", num_hidden_layers=16)
    (ratio,) = in_new_processes(partial(peak_over_experts, model.folder))
    print(f"The peak is {ratio:.2f} times the experts.")
    assert ratio < 1.4


def answers_around_sleep(folder, other_folder):
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    with (
        running(
            mock.Mock(folder=folder), enable_sleep_mode=True, enforce_eager=False, compilation_config=graphs
        ) as llm,
        # vLLM asserts that sleep frees memory, but other tests take some meanwhile.
        mock.patch.object(torch.accelerator, "get_memory_info", return_value=(1 << 30, 1 << 30)),
    ):
        answers = [generate(llm)]
        llm.sleep(level=1)
        llm.wake_up()
        answers.append(generate(llm))
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other_folder)})
        return [*answers, generate(llm)]


def test_graphs_outlive_sleep_and_see_new_weights(checkpoint, in_new_processes):
    first, second = (checkpoint("qwen3_moe", "modelopt_experts:nvfp4", seed=seed) for seed in range(2))
    (answers,) = in_new_processes(partial(answers_around_sleep, first.folder, second.folder))
    for model, (tokens, log_probabilities) in zip([first, first, second], answers, strict=True):
        assert_agree(log_probabilities, model.log_probabilities(tokens))


def test_an_answer_does_not_depend_on_the_batch(checkpoint, in_new_processes):
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    ((alone, together),) = in_new_processes(partial(alone_and_together, model.folder))
    assert torch.equal(alone[1], together[1])
    assert_agree(alone[1], model.log_probabilities(alone[0]))


def alone_and_together(folder):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    with running(mock.Mock(folder=folder), attention_config={"backend": "TRITON_ATTN"}) as llm:
        return generate(llm), generate_batch(llm, [PROMPT[::-1] * 2, PROMPT])[1]
