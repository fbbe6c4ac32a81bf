"""Who serves each layer of a model, and why."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from moesaic.integrations.core.settings import Settings


class Service(NamedTuple):
    """How we serve a layer."""

    format: str
    input_format: str | None
    is_converted: bool = False  # By the dense format.
    uses_exchange: bool = False
    is_in_block: bool = False

    def __str__(self) -> str:
        weights = f"{self.format} weights{', quantised on loading' * self.is_converted}"
        notes = ", our exchange" * self.uses_exchange + ", in our expert block" * self.is_in_block
        return f"{weights}, {self.input_format or '16-bit'} inputs{notes}"


class Summary:
    """A later verdict on a layer replaces an earlier one."""

    def __init__(self, settings: Settings, is_batch_invariant: bool) -> None:
        self._settings, self._is_batch_invariant = settings, is_batch_invariant
        self._verdicts: dict[torch.nn.Module, tuple[str, Service | str]] = {}

    @property
    def services(self) -> list[Service]:
        return [verdict for _, verdict in self._verdicts.values() if isinstance(verdict, Service)]

    def accept(self, layer: torch.nn.Module, name: str, service: Service) -> None:
        self._verdicts[layer] = name, service

    def decline(self, layer: torch.nn.Module, name: str, reason: str, *, is_wanted: bool) -> None:
        """Strictness is only about the layers that were wanted."""
        reason, settings = reason.removesuffix("."), self._settings
        if is_wanted and settings.is_strict:
            raise RuntimeError(
                f"moesaic does not serve {name}: {reason}. "
                f"{settings.switch}=1, in place of strict, leaves such layers to {settings.engine}."
            )
        self._verdicts[layer] = name, reason

    def check_settings_took_effect(self) -> None:
        settings, ours = self._settings, self.services
        if settings.names_input_format and all(each.input_format != settings.input_format for each in ours):
            problem = f"INPUT_FORMAT is {settings.input_format}, but no layer can take it"
        elif settings.dense_format and not any(each.is_converted for each in ours):
            problem = f"DENSE_FORMAT is {settings.dense_format}, but no layer can take it"
        elif settings.uses_exchange and not any(each.uses_exchange for each in ours):
            problem = "EXCHANGE is 1, but no layer of ours has vLLM's data and expert parallelism"
        else:
            return
        raise ValueError(f"{settings.switch}_{problem}. Unset it.\n{self}")

    def __str__(self) -> str:
        leaves: dict[Service | str, Counter[str]] = defaultdict(Counter)
        for name, verdict in self._verdicts.values():
            leaves[verdict][name.rpartition(".")[2] or "unnamed"] += 1
        share = f"{len(self.services)} of {len(self._verdicts)}"
        mode = ", batch-invariantly" if self._is_batch_invariant else ""
        lines = [f"moesaic serves {share} expert and linear layers{mode}."]
        for verdict in sorted(leaves, key=lambda verdict: isinstance(verdict, str)):
            server = self._settings.engine if isinstance(verdict, str) else "moesaic"
            counted = ", ".join(f"{count} {leaf}" for leaf, count in leaves[verdict].items())
            lines.append(f"  {server}: {counted}: {verdict}")
        return "\n".join(lines)
