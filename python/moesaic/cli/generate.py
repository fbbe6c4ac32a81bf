"""`moesaic generate`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from moesaic._modules.moe import MoE
from moesaic._native import describe
from moesaic.checkpoints.inputs import AUTO
from moesaic.cli.generate_sampling import (
    MinPOption,
    RepetitionPenaltyOption,
    Sampling,
    SeedOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
)
from moesaic.cli.options import DeviceOption, choose_device
from moesaic.integrations.transformers import from_pretrained
from moesaic.integrations.transformers._version import require_transformers

if TYPE_CHECKING:
    from moesaic.integrations.transformers._generation import Generator
    from moesaic.integrations.transformers._prompts import Chat

_MAX_TOKENS, _MAX_CHAT_TOKENS = 128, 1024

_PROMPT_HELP = "A message, or the text to continue. Without it, each line of standard input is a message."
_MAX_TOKENS_HELP = (
    f"The most tokens in an answer. Default: {_MAX_TOKENS}, or {_MAX_CHAT_TOKENS} without PROMPT."
)
_FORMAT_HELP = (
    "What the experts are converted to, or in a model without any, the linear layers: nvfp4, mxfp4, mxfp8, "
    "fp8_block, fp8_channel, fp8_tensor, int4, int8, bf16 or fp16. Default: as stored."
)
_DENSE_HELP = "What the linear layers that are left in 16 bits are quantised to."
_INPUT_HELP = "What each GEMM's input is rounded to: a format, none, or auto for the checkpoint's own."
_EXPERTS_HELP = (
    "cpu keeps the routed experts in host memory beside a GPU, and auto only those that do not fit."
)

FormatOption = Annotated[str | None, typer.Option("--format", metavar="FORMAT", help=_FORMAT_HELP)]
DenseFormatOption = Annotated[str | None, typer.Option("--dense-format", metavar="FORMAT", help=_DENSE_HELP)]
ExpertsDeviceOption = Annotated[
    str | None, typer.Option("--experts-device", metavar="WHERE", help=_EXPERTS_HELP)
]
RevisionOption = Annotated[
    str | None, typer.Option("--revision", metavar="REV", help="A branch, tag or commit on the hub.")
]


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or its hub name.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help=_PROMPT_HELP)] = None,
    format: FormatOption = None,
    dense_format: DenseFormatOption = None,
    input_format: Annotated[str, typer.Option("--input-format", metavar="FORMAT", help=_INPUT_HELP)] = AUTO,
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", metavar="N", min=1, help=_MAX_TOKENS_HELP)
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT, without the chat template.")] = False,
    device_name: DeviceOption = None,
    revision: RevisionOption = None,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="The system prompt.")] = None,
    temperature: TemperatureOption = 0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    min_p: MinPOption = None,
    seed: SeedOption = None,
    repetition_penalty: RepetitionPenaltyOption = None,
    experts_device: ExpertsDeviceOption = None,
) -> None:
    """Stream a model's answer, or hold a conversation, and report tokens a second."""
    sampling = Sampling(temperature, top_k, top_p, min_p, seed, repetition_penalty)
    if raw and prompt is None:
        raise ValueError("--raw continues PROMPT, but there is none. Give one, or leave out --raw.")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw skips. Leave one out.")
    require_transformers()
    from moesaic.integrations.transformers._generation import Generator
    from moesaic.integrations.transformers._prompts import Chat, encode_text, load_tokenizer

    device, why_cpu = choose_device(device_name)
    if why_cpu:
        _report(f"Running on the CPU. {why_cpu}")
    start = time.perf_counter()
    tokenizer = load_tokenizer(model, revision)  # Before the weights, so that a mistake shows at once.
    if prompt is None:
        chat = Chat(tokenizer, system)
    elif raw or (tokenizer.chat_template is None and system is None):
        ids = encode_text(tokenizer, prompt)
    else:
        ids = Chat(tokenizer, system).ask(prompt)
    loaded = from_pretrained(
        model,
        format,
        dense_format=dense_format,
        input_format=None if input_format.lower() == "none" else input_format,
        device=device,
        revision=revision,
        experts_device=experts_device,
    )
    _report(f"Loaded in {time.perf_counter() - start:.1f} s.")
    if experts_device is not None:
        on_host = [each.packed.is_cpu for each in loaded.modules() if isinstance(each, MoE)]
        _report(f"The experts of {sum(on_host)} of {len(on_host)} layers are in host memory.")

    generator = Generator(loaded, tokenizer, sampling.settings(loaded.generation_config))
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    if prompt is None:
        _converse(generator, chat, max_tokens or _MAX_CHAT_TOKENS, device)
    else:
        _answer(generator, ids, max_tokens or _MAX_TOKENS, device)


def _converse(generator: "Generator", chat: "Chat", max_tokens: int, device: torch.device) -> None:
    for message in _read_messages():
        ids = chat.ask(message)
        room = generator.context_length - len(ids)
        if room < 1:
            raise ValueError(
                f"The conversation has {len(ids)} tokens, but the model's context holds "
                f"{generator.context_length}, the answer included. Start a new one, or send less."
            )
        chat.add_answer(_answer(generator, ids, min(max_tokens, room), device))


def _read_messages() -> Iterator[str]:
    """The lines that are not blank, until the input ends or Ctrl-C is pressed in place of one."""
    is_terminal = sys.stdin.isatty()
    try:
        if is_terminal:
            _report("Each line is a message. Ctrl-D or Ctrl-C ends the conversation.")
        while True:
            if is_terminal:
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                break
            if line.strip():
                yield line.rstrip("\r\n")
    except KeyboardInterrupt:
        pass
    if is_terminal:
        _report("")


def _answer(generator: "Generator", ids: list[int], max_tokens: int, device: torch.device) -> str:
    answer = generator.stream(ids, max_tokens)
    first, *rest = answer.seconds
    report = f"{len(ids) - answer.num_cached} tokens of prompt in {first:.2f} s"
    if rest:
        report += f", then {len(rest) + 1} at {len(rest) / (rest[-1] - first):.1f} tokens a second"
    _report(f"{report}, on {describe(device)}{', with a CUDA graph' * answer.has_graph}.")
    return answer.text


def _report(text: str) -> None:
    print(text, file=sys.stderr)
