"""What a checkpoint holds, by kind of layer, and whether the layers can run it. No weight is read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from moesaic._config import PLAIN_FORMATS, dtype_name
from moesaic._experts import token_dtype
from moesaic._plan import supports
from moesaic.checkpoints.config import ModelConfig, has_experts, read_config, text_fields
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.inputs import AUTO, choose_input_format
from moesaic.checkpoints.layer import LayerReader
from moesaic.checkpoints.loading import check_runnable
from moesaic.checkpoints.modules import StoredModule, find_key, module_of, read_module
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.schemes import Scheme, read_scheme

ROUTED, ROUTERS, HEAD, EMBEDDINGS = "routed experts", "routers", "output head", "embeddings"
OTHER, UNUSED = "norms and the rest", "unused in decoding"

# The first that is found in a module's name gives its kind. They are also printed in this order.
_KINDS = {
    ROUTED: re.compile(r"\.(experts\.|input_linear|output_linear|mlp[12]$)"),
    ROUTERS: re.compile(r"\.(gate|router|router\.layer|shared_expert_gate)$"),
    "shared experts": re.compile(r"\.shared_experts?\."),
    "attention and Mamba": re.compile(r"attn|attention|\.mixer\.(in|out|[qkvo])_proj"),
    "dense MLPs": re.compile(r"\.(mlp|ffn|mixer|feed_forward)\."),
    HEAD: re.compile(r"(^|\.)(lm_head|head|unembedding)$"),
    EMBEDDINGS: re.compile(r"embed[a-z_]*$|\.w[tp]e$"),
    "other matrices": re.compile(""),
}
_UNUSED = re.compile(r"(^|\.)(mtp|visual|vision_\w+|audio_\w+)\.")
_LAYER_IDX = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")


class Group(NamedTuple):
    """Layers that are alike."""

    kind: str
    format: str  # As stored.
    input_format: str | None = None  # What a loader's "auto" comes to.
    is_ours: bool = False  # Otherwise it is left to torch, unless there is a refusal.
    refusal: str | None = None


@dataclass
class Size:
    stored_bytes: int = 0
    bytes_per_token: int = 0


class Item(NamedTuple):
    """One layer's experts, or one other module. Bytes are those of the files, scales and biases included."""

    group: Group
    stored_bytes: int
    bytes_per_token: int
    matrix: tuple[int, ...] = ()  # A linear layer's output and input sizes.


def list_items(checkpoint: Outline, gpu: str) -> Iterator[Item]:
    """`gpu` is that of `plan`."""
    config = read_config(checkpoint) if has_experts(checkpoint.config) else None
    scheme = read_scheme(checkpoint)
    checkpoint.open_all()
    return _Survey(checkpoint, scheme, config, gpu).items()


def survey(checkpoint: Outline, gpu: str) -> dict[Group, Size]:
    sizes: dict[Group, Size] = {}
    for item in list_items(checkpoint, gpu):
        size = sizes.setdefault(item.group, Size())
        size.stored_bytes += item.stored_bytes
        size.bytes_per_token += item.bytes_per_token
    order = [*_KINDS, OTHER, UNUSED]
    return dict(sorted(sizes.items(), key=lambda item: (order.index(item[0].kind), item[0].format)))


class _Survey:
    def __init__(self, checkpoint: Outline, scheme: Scheme, config: ModelConfig | None, gpu: str) -> None:
        self._checkpoint, self._scheme, self._config, self._gpu = checkpoint, scheme, config, gpu
        fields = text_fields(checkpoint.config)
        self._num_layers = (
            config.num_layers if config else fields.size("num_hidden_layers", default=2**31 - 1)
        )
        self._supports = cache(supports)
        self._choose_input_format = cache(choose_input_format)

    def items(self) -> Iterator[Item]:
        modules: dict[str, list[torch.Tensor]] = {}
        for key in self._checkpoint.shard_names:
            modules.setdefault(module_of(key), []).append(self._checkpoint.tensor(key))
        kinds = {module: self._kind(module) for module in modules}

        if (config := self._config) is not None:
            for layer in config.expert_layers:
                reader = LayerReader(self._checkpoint, config, layer, torch.device("cpu"))
                group = self._experts_group(reader)
                num_bytes = sum(tensor.nbytes for name in reader.modules for tensor in modules.pop(name))
                yield Item(group, num_bytes, num_bytes * config.top_k // reader.config.num_experts)

        for module, tensors in modules.items():
            kind, num_bytes = kinds[module], sum(tensor.nbytes for tensor in tensors)
            if kind in (OTHER, UNUSED, ROUTED):  # Such experts are in no layer of the config's.
                group = Group(OTHER if kind == OTHER else UNUSED, "-")
                yield Item(group, num_bytes, num_bytes * (kind == OTHER))
                continue
            stored = read_module(self._checkpoint, self._scheme, module, None)
            matrix = tuple(stored.weights.shape)
            if kind == EMBEDDINGS:
                yield Item(Group(kind, _format_name(stored)), num_bytes, num_bytes // max(matrix[0], 1))
                if HEAD not in kinds.values() and not module.endswith("wpe"):  # The two are tied.
                    yield Item(self._linear_group(HEAD, stored), 0, num_bytes, matrix)
            elif kind == ROUTERS:
                yield Item(Group(kind, _format_name(stored)), num_bytes, num_bytes)
            else:
                yield Item(self._linear_group(kind, stored), num_bytes, num_bytes, matrix)

    def _kind(self, module: str) -> str:
        layer_idx = _LAYER_IDX.search(module)
        if _UNUSED.search(module) or (layer_idx and int(layer_idx[1]) >= self._num_layers):
            return UNUSED
        if module.endswith("tid2eid"):  # A token reads a few bytes of it.
            return UNUSED
        kind = next(kind for kind, pattern in _KINDS.items() if pattern.search(module))
        key = find_key(self._checkpoint, module)
        is_matrix = key is not None and key != module and self._checkpoint.tensor(key).dim() == 2
        return kind if is_matrix or kind == ROUTED else OTHER

    def _experts_group(self, reader: ExpertsReader) -> Group:
        name = " and ".join(sorted({_format_name(stored) for stored in reader.all_stored()}))
        try:
            format = reader.stored_format(torch.float16 if name == "fp16" else torch.bfloat16)
            input_format = reader.input_format(AUTO, format, self._gpu)
            check_runnable(reader.config, format, input_format, self._gpu)
        except ValueError as error:
            return Group(ROUTED, name, refusal=str(error))
        return Group(ROUTED, name, input_format, is_ours=True)

    def _linear_group(self, kind: str, stored: StoredModule) -> Group:
        name = _format_name(stored)
        format = "bf16" if stored.kind == torch.float32 else name
        has_scale = stored.input_scale is not None
        input_format = self._choose_input_format(AUTO, format, stored.input_format, has_scale, self._gpu, "")
        out_features, in_features = stored.weights.shape
        problem: dict[str, Any] = {"in_features": in_features, "out_features": out_features, "num_tokens": 1}
        is_ours, refusal = self._supports(
            format=format, input_format=input_format, dtype=token_dtype(format), gpu=self._gpu, **problem
        )
        return Group(kind, name, input_format, is_ours, None if format in PLAIN_FORMATS.values() else refusal)


def _format_name(stored: StoredModule) -> str:
    kind = stored.kind
    return kind if isinstance(kind, str) else PLAIN_FORMATS.get(kind, dtype_name(kind).replace("float", "fp"))
