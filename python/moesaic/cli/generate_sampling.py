"""The options of `moesaic generate` that say how each token is chosen."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

# Logits are divided by the temperature and by the penalty, and must stay finite.
_LEAST_DIVISOR, _GREATEST_DIVISOR = 1e-3, 1e3
_FILTERS = ("top_k", "top_p", "min_p")

TemperatureOption = Annotated[
    float,
    typer.Option(
        "--temperature", metavar="T", help="Sample at this temperature. 0 takes the likeliest token."
    ),
]
TopKOption = Annotated[
    int | None,
    typer.Option("--top-k", metavar="K", min=0, help="Sample from the K likeliest tokens. 0 is all."),
]
TopPOption = Annotated[
    float | None,
    typer.Option("--top-p", metavar="P", help="Sample from the likeliest tokens that together reach P."),
]
MinPOption = Annotated[
    float | None,
    typer.Option("--min-p", metavar="P", help="Sample from tokens at least P times as likely as the first."),
]
SeedOption = Annotated[
    int | None, typer.Option("--seed", metavar="N", min=0, max=2**64 - 1, help="Makes sampling repeatable.")
]
RepetitionPenaltyOption = Annotated[
    float | None,
    typer.Option("--repetition-penalty", metavar="X", help="Above 1, makes earlier tokens less likely."),
]


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's generation_config.json."""

    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None

    def __post_init__(self) -> None:
        if self.temperature != 0:
            self._check("temperature", _LEAST_DIVISOR, _GREATEST_DIVISOR, "0 or ")
        self._check("repetition_penalty", _LEAST_DIVISOR, _GREATEST_DIVISOR)
        self._check("top_p", 0, 1)
        self._check("min_p", 0, 1)
        for name in (*_FILTERS, "seed"):
            if self.temperature == 0 and getattr(self, name) is not None:
                raise ValueError(
                    f"{_flag(name)} is for sampling, but at a temperature of 0 the likeliest token is always "
                    "taken. Add --temperature 1, or leave it out."
                )

    def settings(self, generation_config: Any) -> dict[str, Any]:
        """For transformers' `generate`."""
        given = {name: value for name, value in asdict(self).items() if value is not None and name != "seed"}
        if self.temperature == 0:
            del given["temperature"]
            return {"do_sample": False} | given
        # Where the model names no top_k, transformers would take 50.
        return {"do_sample": True, "top_k": generation_config.top_k or 0} | given

    def _check(self, name: str, least: float, greatest: float, exception: str = "") -> None:
        value = getattr(self, name)
        if value is not None and not least <= value <= greatest:
            raise ValueError(
                f"{_flag(name)} is {value:g}, but must be {exception}from {least:g} to {greatest:g}."
            )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
