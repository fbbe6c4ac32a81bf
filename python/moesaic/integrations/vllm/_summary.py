"""Who serves each layer of a model, and why."""

from collections import defaultdict
from typing import NamedTuple

from moesaic.integrations.vllm._settings import Settings


class Formats(NamedTuple):
    """Of a layer that is ours."""

    format: str
    input_format: str | None
    is_converted: bool = False  # By the dense format.
    uses_exchange: bool = False

    def __str__(self) -> str:
        weights = f"{self.format} weights{', quantised on loading' * self.is_converted}"
        return f"{weights}, {self.input_format or '16-bit'} inputs{', our exchange' * self.uses_exchange}"


class Summary:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ours: dict[Formats, list[str]] = defaultdict(list)
        self._theirs: dict[str, list[str]] = defaultdict(list)  # By reason.

    @property
    def has_layers_of_ours(self) -> bool:
        return bool(self._ours)

    def accept(self, name: str, formats: Formats) -> None:
        self._ours[formats].append(name)

    def decline(self, name: str, reason: str, *, is_wanted: bool) -> None:
        """Strictness is only about the layers that were wanted."""
        reason = reason.removesuffix(".")
        if is_wanted and self._settings.is_strict:
            raise RuntimeError(
                f"moesaic does not serve {name}: {reason}. "
                "MOESAIC_VLLM=1, in place of strict, leaves such layers to vLLM."
            )
        self._theirs[reason].append(name)

    def check_settings_took_effect(self) -> None:
        settings, ours = self._settings, self._ours
        if settings.names_input_format and all(f.input_format != settings.input_format for f in ours):
            problem = f"MOESAIC_VLLM_INPUT_FORMAT is {settings.input_format}, but no layer can take it"
        elif settings.dense_format and not any(formats.is_converted for formats in ours):
            problem = f"MOESAIC_VLLM_DENSE_FORMAT is {settings.dense_format}, but no layer can take it"
        elif settings.uses_exchange and not any(formats.uses_exchange for formats in ours):
            problem = "MOESAIC_VLLM_EXCHANGE is 1, but no layer of ours has data and expert parallelism"
        else:
            return
        raise ValueError(f"{problem}. Unset it.\n{self}")

    def __str__(self) -> str:
        num_ours, num_theirs = (sum(map(len, side.values())) for side in (self._ours, self._theirs))
        return "\n".join(
            [
                f"moesaic serves {num_ours} of {num_ours + num_theirs} expert and linear layers.",
                *(f"  moesaic: {_counted(names)}: {formats}" for formats, names in self._ours.items()),
                *(f"  vLLM: {_counted(names)}: {reason}" for reason, names in self._theirs.items()),
            ]
        )


def _counted(names: list[str]) -> str:
    leaves = [name.rpartition(".")[2] or "unnamed" for name in names]
    return ", ".join(f"{leaves.count(leaf)} {leaf}" for leaf in dict.fromkeys(leaves))
