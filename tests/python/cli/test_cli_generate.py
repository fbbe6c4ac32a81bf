"""`moesaic generate`. The models' tokens are the numbers from 0 to 31."""

import contextlib
import io
import re
import shutil
import sys

import pytest
import tokenizers
import torch
import transformers

import moesaic as ms
from moesaic.integrations.transformers import _replay
from support.paths import DATA
from support.tiny_models import edit_json, family, save, typical_error

MIXED = DATA / "checkpoints/modelopt_mixed"
SYSTEM, USER, ASSISTANT = 29, 30, 31
TEMPLATE = (
    "{% for each in messages %}{{ {'system': 29, 'user': 30, 'assistant': 31}[each.role] }} "
    "{{ each.content }} {% endfor %}31"
)


def save_with_tokenizer(model, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(idx): idx for idx in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(save(model, folder))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(family("qwen3_moe"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def converse(moesaic, monkeypatch):
    def run(model, stdin, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        return moesaic("generate", model, "--device", "cpu", *flags)

    return run


def answers(outcome):
    assert outcome.status == 0, outcome.err
    return [list(map(int, line.split())) for line in outcome.out.splitlines()]


def continuation(model, ids, count, **settings):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, **settings)[0, len(ids) :].tolist()


def tokens_read(outcome):
    return list(map(int, re.findall(r"^(\d+) tokens of prompt", outcome.err, re.M)))


@pytest.mark.parametrize(("flags", "prompt"), [([], [30, 4, 7, 31]), (["--raw"], [4, 7])])
def test_generate_streams_the_models_greedy_text(moesaic, folder, flags, prompt, device):
    formats = "--format", "mxfp4", "--dense-format", "nvfp4", "--input-format", "mxfp8"
    outcome = moesaic("generate", folder, "4 7", *formats, "--max-tokens", 6, "--device", device, *flags)
    model = ms.from_pretrained(folder, "mxfp4", dense_format="nvfp4", input_format="mxfp8", device=device)
    expected = model.generate(torch.tensor([prompt], device=device), max_new_tokens=6)[0, len(prompt) :]
    assert (outcome.status, list(map(int, outcome.out.split()))) == (0, expected.tolist())
    assert re.search(r"^Loaded in [\d.]+ s\.$", outcome.err, re.M)
    assert re.search(rf"{len(prompt)} tokens of prompt in .* then 6 at [\d.]+ tokens a second", outcome.err)


@pytest.fixture
def graphs(device, monkeypatch):
    """Each holds four steps. On a CPU, a step is simply run again."""
    monkeypatch.setattr(_replay, "_MAX_STEPS", 4)
    if device.type == "cpu":
        monkeypatch.setattr(_replay, "_may_capture", lambda model: True)
        monkeypatch.setattr(_replay, "capture", lambda step: step)
        monkeypatch.setattr(_replay, "_refusing_to_wait", contextlib.nullcontext)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe", "deepseek_v3", "mixtral"])
@pytest.mark.parametrize("experts_device", [None, "cpu"])
def test_graphs_give_the_models_logits_and_leave_its_cache(name, experts_device, device, tmp_path):
    if experts_device and device.type == "cpu":
        pytest.skip("Only a model on a GPU offloads its experts.")
    folder = save(family(name), tmp_path)
    model = ms.from_pretrained(folder, "nvfp4", device=device, experts_device=experts_device)
    settings = {"max_new_tokens": 11, "return_dict_in_generate": True, "output_logits": True}
    with _replay.Replay(model, 11) as replay:
        output = model.generate(torch.tensor([[4, 7, 9]], device=device), **settings)
    assert replay.has_replayed
    assert "forward" not in vars(model)

    expected = model(output.sequences[:, :-1], use_cache=True)
    assert typical_error(torch.stack(output.logits, 1), expected.logits[:, 2:].float().cpu()) < 2**-5
    caches = (
        next(v for v in each.values() if isinstance(v, transformers.Cache)) for each in (output, expected)
    )
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert ours.keys.shape == theirs.keys.shape
        assert typical_error(ours.keys, theirs.keys.float().cpu()) < 2**-5


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize(("name", "num_graphed"), [("qwen3_moe", 2), ("gpt_oss", 0), ("qwen3_next", 0)])
def test_a_conversation_has_graphs_under_full_attention(converse, name, num_graphed, device, tmp_path):
    folder = save_with_tokenizer(family(name), tmp_path)
    outcome = converse(folder, "4 7\n9", "--max-tokens", 7, "--device", device)
    assert list(map(len, answers(outcome))) == [7, 7]
    assert outcome.err.count("with a CUDA graph") == num_graphed


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_captured(folder):
    model, prompt = ms.from_pretrained(folder, device="cuda"), torch.tensor([[4, 7]], device="cuda")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + 0 * logits.max().item())
    with _replay.Replay(model, 6) as replay:
        found = model.generate(prompt, max_new_tokens=6)
    assert not replay.has_replayed
    assert torch.equal(found, model.generate(prompt, max_new_tokens=6))


@pytest.mark.gpu
def test_generate_offloads_experts(moesaic, folder):
    outcome = moesaic("generate", folder, "4 7", "--raw", "--max-tokens", 6, "--experts-device", "cpu")
    model = ms.from_pretrained(folder, device="cuda", experts_device="cpu")
    expected = model.generate(torch.tensor([[4, 7]], device="cuda"), max_new_tokens=6)[0, 2:]
    assert answers(outcome) == [expected.tolist()]
    assert "The experts of 2 of 2 layers are in host memory." in outcome.err
    assert "with a CUDA graph" in outcome.err


def test_generate_names_what_is_wrong(moesaic, folder, monkeypatch, tmp_path):
    def refusal(*arguments):
        outcome = moesaic("generate", *arguments)
        assert (outcome.status, outcome.out) == (2, "")
        return outcome.err

    assert "has no tokenizer.json" in refusal(MIXED, "1")
    assert "makes no tokens" in refusal(folder, "", "--raw")
    assert "int3" in refusal(folder, "1", "--format", "int3")
    assert "for a model on one GPU" in refusal(folder, "1", "--device", "cpu", "--experts-device", "auto")
    assert "--max-tokens" in refusal(folder, "1", "--max-tokens", 0)
    (shutil.copytree(folder, broken := tmp_path / "model") / "chat_template.jinja").write_text("{% if")
    assert "Pass --raw" in refusal(broken, "1")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
    assert "5.17 or later, but this is 5.9.0" in refusal(folder, "1")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install" in refusal(folder, "1")


@pytest.mark.parametrize(
    ("name", "expected_reads"),
    [("qwen3_moe", [4, 4, 5]), ("gpt_oss", [4, 12, 21]), ("qwen3_next", [4, 12, 21])],
)
def test_a_conversation_keeps_its_history(converse, tmp_path, name, expected_reads):
    """Only full attention reads just what is new: the last answer's last token, and the message."""
    outcome = converse(save_with_tokenizer(family(name), tmp_path), "4 7\n\n  \n9\r\n2 3", "--max-tokens", 5)
    model, history = ms.from_pretrained(tmp_path), []
    for message, answer in zip([[4, 7], [9], [2, 3]], answers(outcome), strict=True):
        history += [USER, *message, ASSISTANT]
        assert answer == continuation(model, history, 5)
        history += answer
    assert tokens_read(outcome) == expected_reads


def test_a_template_may_rewrite_earlier_answers(converse, copy):
    (copy / "chat_template.jinja").write_text(
        TEMPLATE.replace("each.content", "1 if each.role == 'assistant' else each.content")
    )
    outcome = converse(copy, "4 7\n9\n", "--max-tokens", 5)
    first, second = answers(outcome)
    assert first[0] != 1
    assert second == continuation(ms.from_pretrained(copy), [USER, 4, 7, ASSISTANT, 1, USER, 9, ASSISTANT], 5)
    assert tokens_read(outcome) == [4, 4]


def test_the_system_prompt_comes_first(converse, folder):
    expected = continuation(ms.from_pretrained(folder), [SYSTEM, 1, 2, USER, 4, ASSISTANT], 6)
    flags = "--system", "1 2", "--max-tokens", 6
    assert answers(converse(folder, "4", *flags)) == answers(converse(folder, "", "4", *flags)) == [expected]


class Terminal(io.StringIO):
    """Ctrl-C is pressed after its last line."""

    def isatty(self):
        return True

    def readline(self):
        if line := super().readline():
            return line
        raise KeyboardInterrupt


def test_a_conversation_ends_cleanly(converse, folder, monkeypatch):
    assert answers(converse(folder, "")) == []
    outcome = converse(folder, Terminal("4\n"), "--max-tokens", 2)
    assert len(answers(outcome)) == 1
    assert outcome.err.endswith("\n> \n")

    put = transformers.TextStreamer.put

    def interrupt_the_third_token(streamer, tokens):
        if len(streamer.token_cache) == 2:
            raise KeyboardInterrupt
        put(streamer, tokens)

    monkeypatch.setattr(transformers.TextStreamer, "put", interrupt_the_third_token)
    interrupted = converse(folder, "4\n5\n")
    assert (interrupted.status, interrupted.out) == (130, outcome.out)


def test_a_conversation_stays_within_the_models_context(converse, copy):
    edit_json(copy / "config.json", max_position_embeddings=12)
    outcome = converse(copy, "4 7\n9\n")
    assert (outcome.status, len(outcome.out.split())) == (2, 8)
    assert "has 15 tokens, but the model's context holds 12" in outcome.err


@pytest.mark.parametrize(
    "setting",
    [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.4}, {"repetition_penalty": 3.0}],
)
def test_each_sampling_option_takes_effect(converse, folder, setting):
    def sampled(settings):
        flags = [word for key, value in settings.items() for word in (f"--{key.replace('_', '-')}", value)]
        return answers(converse(folder, "4", "--max-tokens", 12, "--seed", 5, *flags))[0]

    model, plain = ms.from_pretrained(folder), {"temperature": 1.5}
    torch.manual_seed(5)
    expected = continuation(model, [USER, 4, ASSISTANT], 12, do_sample=True, **plain | setting)
    assert sampled(plain | setting) == expected != sampled(plain)


def test_sampling_repeats_only_with_the_same_seed(converse, folder):
    def sampled(*flags):
        torch.manual_seed(0)
        return converse(folder, "4", "--max-tokens", 16, "--temperature", 1000, *flags).out

    assert sampled("--seed", 0) == sampled("--seed", 0) != sampled("--seed", 2**64 - 1)
    assert sampled() != sampled()


def test_the_model_supplies_the_filters_but_never_turns_sampling_on(converse, folder, copy):
    greedy = answers(converse(folder, "4", "--max-tokens", 12))
    edit_json(copy / "generation_config.json", do_sample=True, temperature=9.0, _from_model_config=None)
    assert answers(converse(copy, "4", "--max-tokens", 12)) == greedy
    assert answers(converse(copy, "4", "--max-tokens", 12, "--repetition-penalty", 9)) != greedy
    edit_json(copy / "generation_config.json", top_k=1)
    flags = "--max-tokens", 12, "--temperature", 9, "--seed", 0
    assert answers(converse(copy, "4", *flags)) == greedy
    assert answers(converse(copy, "4", *flags, "--top-k", 0)) != greedy


def test_sampling_has_no_top_k_that_nobody_asked_for(converse, tmp_path):
    save_with_tokenizer(family("llama", intermediate_size=32, vocab_size=256), tmp_path)
    flags = "--max-tokens", 48, "--temperature", 9, "--seed", 0
    plain, of_all, of_50 = (
        converse(tmp_path, "4", *flags, *more).out for more in ([], ["--top-k", 0], ["--top-k", 50])
    )
    assert plain == of_all != of_50


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--temperature", -1], "--temperature is -1, but must be 0 or from 0.001 to 1000"),
        (["--temperature", 1e-40], "--temperature is 1e-40"),
        (["--temperature", "nan"], "--temperature is nan"),
        (["--temperature", 1, "--top-p", 1.5], "--top-p is 1.5, but must be from 0 to 1"),
        (["--temperature", 1, "--min-p", "nan"], "--min-p is nan"),
        (["--temperature", 1, "--top-k", -1], "--top-k"),
        (["--temperature", 1, "--seed", 2**64], "--seed"),
        (["--repetition-penalty", 0], "--repetition-penalty is 0"),
        *(([flag, 0], f"{flag} is for sampling") for flag in ("--top-k", "--top-p", "--min-p", "--seed")),
        (["--raw"], "--raw continues PROMPT"),
        (["1", "--raw", "--system", "2"], "which --raw skips"),
        (["1 \udcff"], "not UTF-8 after 2 characters"),
        (["\udcff", "--raw"], "not UTF-8"),
        (["--system", "\udcff"], "not UTF-8"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused_before_loading(converse, folder, flags, expected):
    outcome = converse(folder, "4", *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert expected in outcome.err
    assert "Loaded" not in outcome.err


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[-1].content }}", "ignores a system prompt"),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }} 1",
            "No system. Leave out --system",
        ),
        ("", "has no chat template"),
    ],
)
def test_a_system_prompt_needs_a_template_that_takes_it(converse, copy, template, expected):
    if template:
        (copy / "chat_template.jinja").write_text(template)
    else:
        (copy / "chat_template.jinja").unlink()
        assert expected in converse(copy, "4").err
    outcome = converse(copy, "", "4", "--system", "1")
    assert outcome.status == 2
    assert expected in outcome.err
    assert len(answers(converse(copy, "", "4", "--max-tokens", 1))) == 1
