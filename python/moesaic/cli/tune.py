"""`moesaic tune`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from moesaic._files.output import check_output, is_stream
from moesaic._files.tuning import Entry, Problem, add_entries, read_entries
from moesaic._native import device_spec
from moesaic.bench import tuner
from moesaic.bench.display import count_text, time_text
from moesaic.bench.formats import NO_INPUT_FORMAT
from moesaic.bench.memory import OUT_OF_MEMORY
from moesaic.bench.model_layers import model_layers
from moesaic.bench.results import Skipped
from moesaic.bench.shapes import SWEEP
from moesaic.bench.workload import check_supported, random_workload
from moesaic.cli.options import (
    AskedLayer,
    DeviceOption,
    FormatsOption,
    InputFormatOption,
    ShapesOption,
    TokensOption,
    choose_device,
    parse_layers,
)
from moesaic.cli.output import ignoring_closed_pipes, plain_console


@ignoring_closed_pipes()
def tune(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A checkpoint's folder, or its name on the hub.")
    ] = None,
    shape: ShapesOption = None,
    tokens: TokensOption = None,
    format: FormatsOption = None,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    device_name: DeviceOption = None,
    output: Annotated[
        str, typer.Option(metavar="FILE", help="Where the winners go. What it holds for others is kept.")
    ] = "moesaic-tuning.json",
) -> None:
    """Time the plans of a model's layers on this GPU, and save the best for moesaic.load_tuning.

    No weights are downloaded. MODEL's layers are in their stored formats, unless --format converts them as
    from_pretrained does. The batch sizes are by default every power of two up to 4096.
    """
    if model is None and not shape:
        raise ValueError("There is nothing to tune. Name a MODEL, or give --shape.")
    if model is not None and shape:
        raise ValueError(f"{model} has shapes of its own. Give either it or --shape.")
    if model is not None and not format and input_format != NO_INPUT_FORMAT:
        raise ValueError(f"--input-format is {input_format}, but for which weights? Give --format too.")
    layers = parse_layers(shape, tokens or [SWEEP], format, input_format, "cuda")
    path = Path(output)
    if output == "-" or is_stream(path):
        raise ValueError(f"--output is {output!r}, but a tuning file is read and added to. Name a file.")
    check_output(output, "--output", kind=None)
    if path.exists():
        read_entries(path)  # So that another kind of file is never overwritten.
    device, why_no_gpu = choose_device(device_name)
    if device.type == "cpu":
        raise ValueError(f"A CPU has one plan, so there is nothing to tune. {why_no_gpu or 'Choose a GPU.'}")
    if model is not None:
        conversions = list(dict.fromkeys(layer.formats for layer in layers)) if format else []
        found = model_layers(model, conversions, str(device))
        layers = [AskedLayer(*layer, layers[0].batch_sizes) for layer in found]
    for layer in layers:
        check_supported(layer.shape, layer.formats, device)

    plain_console().print(str(device_spec(device)), style="bold")
    num_entries = 0
    for layer in layers:
        for entry in _tune_layer(layer, device):
            add_entries(path, [entry])  # A failure or Ctrl-C does not lose those before it.
            num_entries += 1
    if num_entries == 0:
        raise MemoryError("Nothing was tuned. Choose a smaller --shape or other --tokens.")
    print(f"\nSaved in {output}. To use it: moesaic.load_tuning(model, {output!r})")


def _tune_layer(layer: AskedLayer, device: torch.device) -> Iterator[Entry]:
    console = plain_console()
    console.print(f"\n{layer.shape} in {layer.formats}", style="bold")
    try:
        workload = random_workload(layer.shape, layer.formats, device)
        problem = Problem.of(workload.layer._config)
        for num_tokens in sorted(layer.batch_sizes):
            if workload.plan(num_tokens).engine == "torch":
                console.print(f"{num_tokens:>6} tokens: left to torch")
                continue
            tuned = tuner.tune(workload, num_tokens)
            times = round(tuned.default_us, 2), round(tuned.tuned_us, 2)
            yield Entry(device_spec(device), problem, layer.shape.top_k, num_tokens, tuned.hints, *times)
            console.print(f"{num_tokens:>6} tokens: {_describe(tuned)}")
    except OUT_OF_MEMORY as error:
        console.print(f"The rest is skipped. {Skipped.because(error).reason}")


def _describe(tuned: tuner.Tuned) -> str:
    text = f"{time_text(tuned.default_us)} by default, "
    if tuned.hints:
        hints = ", ".join(f"{name}={value}" for name, value in tuned.hints.items())
        text += f"{time_text(tuned.tuned_us)} with {hints}, "
    text += f"the best of {count_text(tuned.num_plans, 'plan')}."
    if tuned.rejected:
        text += f" These gave a wrong output, which please report: {tuned.rejected}"
    return text
