"""Which of a checkpoint's tensors each part of a model is made of, by transformers' own table of names."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moesaic.checkpoints.families import MLP_NAMES, Layout, Matrix, Part
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.modules import module_of

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.")
_ROLES = {name: role for role, names in MLP_NAMES.items() for name in names}


class Source(NamedTuple):
    """A stored tensor that goes into an entry of the model's state."""

    key: str
    plain_key: str  # What it would be called if it were not quantised.
    operations: tuple[Any, ...] = ()  # transformers', on the way. Without any, it goes there as it is.
    idx: int = 0  # Among the tensors that they join.


class Names:
    """Of experts that are stored one by one, only the first is listed."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._prefix = checkpoint, model.base_model_prefix
        self.state: dict[str, torch.Tensor] = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

        self.sources: dict[str, list[Source]] = {}  # By the entry of the state.
        self._linear_experts: dict[str, dict[str, Matrix]] = {}  # By the module of experts, and the role.
        for key in checkpoint.shard_names:
            expert = _ONE_EXPERT.match(key)
            if expert and expert[2] != "0":
                continue
            if found := next(self._targets(key), None):
                self.sources.setdefault(found[0], []).append(found[1])
            if (
                expert
                and expert[3] in _ROLES
                and (found := next(self._targets(f"{expert[1]}.down_proj"), None))
            ):
                roles = self._linear_experts.setdefault(found[0].rpartition(".")[0], {})
                roles[_ROLES[expert[3]]] = Matrix(f"{expert[1]}.{{expert}}.{expert[3]}")

    def direct_source(self, target: str) -> Source | None:
        sources = self.sources.get(target, [])
        return sources[-1] if sources and not sources[-1].operations else None

    def layout(self, name: str, experts: Any) -> Layout:
        """Quantisers store a linear layer for each expert, also where transformers reads only stacks."""
        if roles := self._linear_experts.get(name):
            usual = next(iter(roles.values())).module.rpartition(".")[
                0
            ]  # For the message, if one is missing.
            gate, up, down = (
                roles.get(role, Matrix(f"{usual}.{names[0]}")) for role, names in MLP_NAMES.items()
            )
            return Layout(gate if experts.has_gate else None, up, down)
        (down,) = self._matrices(f"{name}.down_proj", experts, 1)
        if experts.has_gate:
            gate, up = self._matrices(f"{name}.gate_up_proj", experts, 2)
            return Layout(gate, up, down)
        return Layout(None, self._matrices(f"{name}.up_proj", experts, 1)[0], down)

    def _targets(self, key: str) -> Iterator[tuple[str, Source]]:
        plain_keys = [key]
        if key.endswith(("_packed", "_blocks")):
            plain_keys += [key.removesuffix("_packed"), module_of(key)]
        elif key.endswith(".qweight"):
            plain_keys = [f"{module_of(key)}.weight"]
        for plain_key in plain_keys:
            for renamings, converters in ((self._renamings, self._converters), ([], [])):
                target, pattern = rename_source_key(
                    plain_key, renamings, converters, self._prefix, self.state
                )
                if target in self.state and pattern is None:
                    yield target, Source(key, plain_key)
                elif target in self.state and pattern is not None:
                    converter = next(each for each in converters if pattern in each.source_patterns)
                    idx = converter.source_patterns.index(pattern)
                    yield target, Source(key, plain_key, tuple(converter.operations), idx)

    def _matrices(self, target: str, experts: Any, num_parts: int) -> list[Matrix]:
        """Works back from the model's tensor through transformers' operations, which cannot run on codes."""
        if not (sources := sorted(self.sources.get(target, []), key=lambda source: source.idx)):
            raise self._checkpoint.missing(target)
        is_transposed, is_interleaved, are_apart = experts.is_transposed, not experts.is_concatenated, False
        for operation in reversed(sources[0].operations):
            kind, settings = type(operation).__name__, vars(operation)
            splits_rows = settings.get("dim") == (2 if is_transposed else 1) and not is_interleaved
            if kind == "Transpose" and {operation.dim0, operation.dim1} == {1, 2}:
                is_alike = self._checkpoint.tensor(sources[0].key).shape[1:2] == self.state[target].shape[1:2]
                is_transposed ^= not (settings.get("check_dims") and is_alike)
            elif kind == "Interleave" and splits_rows and not operation.inverse:
                is_interleaved = True
            elif kind == "Concatenate" and splits_rows and len(sources) == num_parts:
                are_apart = True
            elif kind != "MergeModulelist" or operation.dim != 0:
                raise ValueError(
                    f"transformers makes {target} from {self._checkpoint.place(sources[0].key)} by {kind}, "
                    "which moesaic cannot follow. Load the model with transformers, and save it with "
                    "save_original_format=False."
                )
        modules = [module_of(source.key).replace(".experts.0.", ".experts.{expert}.") for source in sources]
        if are_apart:
            return [Matrix(module, Part(), is_transposed) for module in modules]
        parts = [Part(idx, num_parts, is_interleaved and num_parts > 1) for idx in range(num_parts)]
        return [Matrix(modules[0], part, is_transposed) for part in parts]
