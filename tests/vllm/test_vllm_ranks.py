"""Two ranks, each an engine in a process of its own, which talk by gloo over loopback."""

import functools
import multiprocessing
import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from engine_answers import PROMPT, assert_agree
from vllm_engines import expert_layers, generate, model_of, running

pytestmark = pytest.mark.usefixtures("cpu_only")

NUM_RANKS = 2
TIMEOUT = 150  # Seconds.
TENSOR_PARALLEL = {"tensor_parallel_size": NUM_RANKS}
EXPERT_PARALLEL = {"tensor_parallel_size": NUM_RANKS, "enable_expert_parallel": True}
DATA_PARALLEL = {"data_parallel_size": NUM_RANKS, "enable_expert_parallel": True}


def run_rank(rank, port, action, folder, settings, options):
    import torch_worker  # noqa: F401

    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": NUM_RANKS, "MASTER_PORT": port}
    launch |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in launch.items()}),
        # vLLM balances loads on GPUs only, but nothing in its way through gloo needs one.
        mock.patch("vllm.platforms.cpu.CpuPlatform.supports_eplb", return_value=True),
        running(
            mock.Mock(folder=folder),
            "strict",
            settings,
            distributed_executor_backend="external_launcher",
            **options,
        ) as llm,
    ):
        return action(llm, rank)


@pytest.fixture(scope="module")
def on_ranks(_environment):
    """Starts an engine on each rank, and returns what `action(llm, rank)` gives there."""
    pools = [multiprocessing.get_context("spawn").Pool(1) for _ in range(NUM_RANKS)]

    def run(action, model, settings=None, **options):
        listener = socket.create_server(("127.0.0.1", 0))  # The store's own would listen everywhere.
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        calls = [
            pool.apply_async(run_rank, (rank, store.port, action, model.folder, settings, options))
            for rank, pool in enumerate(pools)
        ]
        return [call.get(TIMEOUT) for call in calls]

    yield run
    for pool in pools:
        pool.terminate()


def one_prompt(llm, _):
    return generate(llm)


def own_prompts(llm, rank):
    """Rank 1 has finished while rank 0 goes on, and must still serve its experts."""
    return generate(llm, PROMPT[8 * rank :], num_new_tokens=4 - 3 * rank)


def assert_all_agree(answers, model):
    for tokens, log_probabilities in answers:
        assert_agree(log_probabilities, model.log_probabilities(tokens))


@pytest.mark.parametrize(
    ("family", "convention", "changes"),
    [
        ("gpt_oss", "gpt_oss", {}),  # Five blocks, and a down bias that only one rank may add.
        ("deepseek_v3", "fp8:fp8_block", {}),
        ("qwen3_moe", "fp8:fp8_block", {"moe_intermediate_size": 384}),  # An even cut would split a block.
        ("qwen3_moe", "compressed:fp8_channel", {}),
        ("qwen3_moe", "awq:int4", {}),
        ("qwen3_moe", "compressed_zeros:int4", {}),
    ],
)
def test_tensor_parallel_shards_add_up(on_ranks, checkpoint, family, convention, changes):
    model = checkpoint(family, convention, **changes)
    assert_all_agree(on_ranks(one_prompt, model, **TENSOR_PARALLEL), model)


def test_shards_of_five_scale_blocks_give_the_answer_of_vllm(on_ranks, checkpoint, tmp_path):
    """At one position of this model, BF16 alone is 0.023 from FP32, in vLLM and in transformers alike."""
    model = checkpoint("qwen3_5_moe_text", "modelopt:nvfp4", moe_intermediate_size=160)
    with running(model.in_bf16(tmp_path), "0") as llm:
        stock_tokens, expected = generate(llm)
    for tokens, log_probabilities in on_ranks(one_prompt, model, **TENSOR_PARALLEL):
        assert tokens == stock_tokens
        assert_agree(log_probabilities, expected)


@pytest.mark.parametrize(
    ("family", "convention"),
    [("qwen3_5_moe_text", "modelopt:nvfp4"), ("gpt_oss", "gpt_oss"), ("deepseek_v3", "fp8:fp8_block")],
)
def test_expert_parallel_shards_add_up(on_ranks, checkpoint, family, convention):
    model = checkpoint(family, convention)
    assert_all_agree(on_ranks(one_prompt, model, **EXPERT_PARALLEL), model)


@pytest.mark.parametrize(
    ("options", "exchange"),
    [({"data_parallel_size": NUM_RANKS}, "0"), (DATA_PARALLEL, "0"), (DATA_PARALLEL, "1")],
)
def test_data_parallel_ranks_trade_tokens(on_ranks, checkpoint, options, exchange):
    model = checkpoint("deepseek_v3", "modelopt:nvfp4")
    assert_all_agree(on_ranks(own_prompts, model, {"exchange": exchange}, **options), model)


def reloaded(folder, llm, _):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return generate(llm)


@pytest.mark.parametrize("options", [TENSOR_PARALLEL, EXPERT_PARALLEL])
def test_shards_are_reloaded(on_ranks, checkpoint, options):
    first, second = (checkpoint("qwen3_moe", "modelopt:nvfp4", seed=seed) for seed in range(2))
    assert_all_agree(on_ranks(functools.partial(reloaded, second.folder), first, **options), second)


def with_one_batch_empty(llm, rank):
    torch.manual_seed(0)
    x, (weights, ids) = torch.randn(5, 256).bfloat16(), torch.randn(5, 4).softmax(-1).topk(2)
    layer = expert_layers(model_of(llm))[0]
    size = 0 if rank else len(x)
    return layer.forward_modular(x[:size], weights[:size], ids[:size]).float().numpy()


def test_a_rank_without_tokens_takes_part_in_our_exchange(on_ranks, checkpoint):
    model, settings = checkpoint("qwen3_moe", "modelopt:nvfp4"), {"input_format": "checkpoint"}
    full, empty = on_ranks(with_one_batch_empty, model, settings | {"exchange": "1"}, **DATA_PARALLEL)
    with running(model, settings=settings) as llm:
        assert_agree(torch.from_numpy(full), torch.from_numpy(with_one_batch_empty(llm, 0)))
    assert empty.shape == (0, 256)


def before_and_after_balancing(llm, _):
    first = generate(llm)
    packed = [layer.moesaic_packed.clone() for layer in expert_layers(model_of(llm))]
    llm.collective_rpc(lambda worker: worker.model_runner.eplb_state.rearrange())
    has_moved = any(
        not torch.equal(layer.moesaic_packed, old)
        for layer, old in zip(expert_layers(model_of(llm)), packed, strict=True)
    )
    return first, generate(llm), has_moved


def test_the_load_balancer_moves_experts_between_ranks(on_ranks, checkpoint):
    model = checkpoint("deepseek_v3", "modelopt:nvfp4")
    balancer = {
        "num_redundant_experts": 2,
        "use_async": False,
        "communicator": "torch_gloo",
        "step_interval": 100,
    }
    results = on_ranks(
        before_and_after_balancing, model, enable_eplb=True, eplb_config=balancer, **EXPERT_PARALLEL
    )
    for before, after, _ in results:
        assert_all_agree([before, after], model)
    assert any(has_moved for *_, has_moved in results)
