"""`moesaic generate`."""

import sys
from typing import Annotated

import typer

from moesaic._native import describe
from moesaic.checkpoints.inputs import AUTO
from moesaic.cli.options import DeviceOption, choose_device
from moesaic.integrations.transformers import from_pretrained
from moesaic.integrations.transformers._version import require_transformers

_FORMAT_HELP = (
    "What the experts are converted to, or in a model without any, the linear layers: nvfp4, mxfp4, mxfp8, "
    "fp8_block, fp8_channel, fp8_tensor, bf16 or fp16. Default: as stored."
)
_DENSE_HELP = "What the linear layers that are left in 16 bits are quantised to."
_INPUT_HELP = "What each GEMM's input is rounded to: a format, none, or auto for the checkpoint's own."

FormatOption = Annotated[str | None, typer.Option("--format", metavar="FORMAT", help=_FORMAT_HELP)]
DenseFormatOption = Annotated[str | None, typer.Option("--dense-format", metavar="FORMAT", help=_DENSE_HELP)]
RevisionOption = Annotated[
    str | None, typer.Option("--revision", metavar="REV", help="A branch, tag or commit on the hub.")
]


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or its hub name.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A message, or the text to continue.")],
    format: FormatOption = None,
    dense_format: DenseFormatOption = None,
    input_format: Annotated[str, typer.Option("--input-format", metavar="FORMAT", help=_INPUT_HELP)] = AUTO,
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", metavar="N", min=1, help="The most tokens to generate.")
    ] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT, without the chat template.")] = False,
    device_name: DeviceOption = None,
    revision: RevisionOption = None,
) -> None:
    """Stream a model's greedy answer, and report tokens a second."""
    require_transformers()
    from moesaic.integrations.transformers._generation import encode_prompt, load_tokenizer, stream_text

    device, why_cpu = choose_device(device_name)
    if why_cpu:
        print(f"Running on the CPU. {why_cpu}", file=sys.stderr)
    tokenizer = load_tokenizer(model, revision)  # Before the weights, so that a mistake shows at once.
    input_ids = encode_prompt(tokenizer, prompt, raw)
    loaded = from_pretrained(
        model,
        format,
        dense_format=dense_format,
        input_format=None if input_format.lower() == "none" else input_format,
        device=device,
        revision=revision,
    )
    first, *rest = stream_text(loaded, tokenizer, input_ids, max_tokens)
    report = f"{input_ids.numel()} tokens of prompt in {first:.2f} s"
    if rest:
        report += f", then {len(rest) + 1} at {len(rest) / (rest[-1] - first):.1f} tokens a second"
    print(f"{report}, on {describe(device)}.", file=sys.stderr)
