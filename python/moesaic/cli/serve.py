"""`moesaic bench --serve`."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from importlib import util
from pathlib import Path
from typing import Any

from moesaic.bench.serving import measure, plot, report
from moesaic.bench.serving.engines import ENGINES, LABELS, Start
from moesaic.bench.serving.measure import Case
from moesaic.bench.serving.models import SHAPES, Seeded, find_seeded
from moesaic.bench.serving.process import EngineProcess
from moesaic.cli.output import progress_bar, publish
from moesaic.integrations.core.settings import Settings

DEFAULT_BATCHES, DEFAULT_PREFILL = (1, 8, 64), "4x2048"
_DECODE = Case(1, prompt_length=128, num_steps=64)


def bench_serving(
    engine: str,
    models: list[str],
    batch_sizes: tuple[int, ...],
    prefill: str | None,
    option_texts: list[str],
    json_path: str | None,
    plot_path: str | None,
) -> None:
    if engine not in ENGINES:
        raise ValueError(f"--serve is {engine!r}, but must be {' or '.join(ENGINES)}.")
    if not models:
        raise ValueError(f"--serve needs a MODEL: a checkpoint, or one of {', '.join(SHAPES)}.")
    cases = [_DECODE._replace(num_prompts=size) for size in batch_sizes or DEFAULT_BATCHES]
    cases.append(_parse_prefill(prefill or DEFAULT_PREFILL))
    options = dict(map(_parse_option, option_texts))
    seeded = {model: find_seeded(model) for model in models}
    if (
        engine == "vllm"
        and any(seeded.values())
        and (keys := [key for key in options if "parallel_size" in key])
    ):
        raise ValueError(
            f"--serve-option has {keys[0]}, but in vLLM a shape runs on one GPU. Name a checkpoint."
        )
    if util.find_spec(engine) is None:
        raise ValueError(f"--serve is {engine}, which is not installed. Run: pip install 'moesaic[{engine}]'")
    Settings.from_environment(LABELS[engine])  # Refuses a bad one before anything starts.

    results = report.new_report(engine, options)
    folder = Path(tempfile.mkdtemp(prefix="moesaic-"))  # It stays if a log in it is needed.
    try:
        with progress_bar() as progress:
            task = progress.add_task("", total=2 * len(seeded) * (len(cases) + 2))

            def show(description: str | None) -> None:
                """With none, only the clock moves on."""
                progress.update(task, description=description, advance=bool(description), refresh=True)

            for idx, (model, weights) in enumerate(seeded.items()):
                place = folder / str(idx)
                start = new_start(model, weights, place, cases, options)
                ours = _run(EngineProcess(engine, True, place / "moesaic.log"), start, cases, show)
                stock = _run(EngineProcess(engine, False, place / "stock.log"), start, cases, show)
                results["device"]["name"] = stock.device_name
                name = model if weights is None or ":" in model else f"{model}:{weights.format}"
                results["models"].append(report.model_entry(name, weights is not None, stock, ours))
        shutil.rmtree(folder)
    finally:
        if results["models"]:  # A later model's failure costs no earlier one's result.
            publish(
                json_path,
                lambda: results,
                lambda out: report.print_report(out, results),
                plot_path,
                plot.save,
            )
    if wrong := [model["name"] for model in results["models"] if not model["agrees"]]:
        raise RuntimeError(f"The answers for {wrong[0]} disagree. Please report it, with this output.")


def new_start(
    model: str, seeded: Seeded | None, folder: Path, cases: list[Case], options: dict[str, Any]
) -> Start:
    folder.mkdir()
    if seeded is not None:
        seeded.write_config(folder)
    return Start(
        model if seeded is None else str(folder),
        seeded,
        max(case.num_prompts for case in cases),
        max(*(case.length for case in cases), *(max(lengths) + 1 for lengths in measure.PROBES)),
        max(case.num_prompts * case.prompt_length for case in cases),
        options,
    )


def _run(
    process: EngineProcess, start: Start, cases: list[Case], show: Callable[[str | None], None]
) -> report.Side:
    def ask(description: str, function: Callable[..., Any], argument: Any = None) -> Any:
        show(f"{process.label}: {description}")
        process.ask(function, argument)
        return process.answer()

    try:
        show(f"{process.label}: starting")
        process.start(start)
        process.answer(lambda: show(None))
        summary = process.summary()
        if process.has_plugin and (not summary or summary[0].startswith("moesaic serves 0 ")):
            why = " ".join(summary) or f"The plugin logged nothing in {process.log}."
            raise RuntimeError(
                f"moesaic serves no layer of this model, so there is nothing to compare. {why}"
            )
        answers = ask("answering", measure.answers)
        process.ask(measure.warm_up, cases)
        process.answer(lambda: show(None))
        rates = {case: ask(case.label.lower(), measure.tokens_per_second, case) for case in cases}
        process.ask(measure.device_name)
        device_name = process.answer()
        process.close()
    finally:
        process.kill()
    return report.Side(rates, answers, summary, device_name)


def _parse_prefill(text: str) -> Case:
    if not (sizes := re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,6})", text)):
        raise ValueError(f"--prefill is {text!r}, but must be PROMPTSxTOKENS, such as {DEFAULT_PREFILL}.")
    return Case(int(sizes[1]), int(sizes[2]))


def _parse_option(text: str) -> tuple[str, Any]:
    """A value is JSON, or else a word."""
    key, equals, value = text.partition("=")
    if not (equals and (key := key.replace("-", "_")).isidentifier()):
        raise ValueError(f"--serve-option is {text!r}, but must be KEY=VALUE, such as dtype=bfloat16.")
    try:
        return key, json.loads(value, parse_constant=str)
    except ValueError:
        return key, value
