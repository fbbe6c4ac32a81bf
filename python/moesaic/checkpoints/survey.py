"""What a checkpoint holds, by kind of layer, and whether the layers can run it. No weight is read."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from moesaic._calls.plan import supports
from moesaic._settings.config import PLAIN_FORMATS, dtype_name
from moesaic._weights.experts import token_dtype
from moesaic.checkpoints.config import ExpertsConfig, count_layers, find_family, has_experts, read_config
from moesaic.checkpoints.convert import bytes_per_weight
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.inputs import AUTO, choose_input_format
from moesaic.checkpoints.layer import LayerReader
from moesaic.checkpoints.loading import check_runnable
from moesaic.checkpoints.modules import StoredModule, find_key, module_of, read_module
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.schemes import read_scheme

ROUTED, ROUTERS, HEAD, EMBEDDINGS = "routed experts", "routers", "output head", "embeddings"
OTHER, UNUSED = "norms and the rest", "unused in decoding"

# The first that is found in a module's name gives its kind. They are also printed in this order.
_KINDS = {
    ROUTED: re.compile(r"(?<!shared_mlp)\.(experts\.|input_linear|output_linear|mlp[12]$)"),
    ROUTERS: re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)"),
    "shared experts": re.compile(r"\.shared?_(experts?|mlp)\."),
    "attention and Mamba": re.compile(r"attn|attention|\.mixer\.(in|out|[qkvo])_proj"),
    "dense MLPs": re.compile(r"\.(mlp|ffn|mixer|feed_forward)\."),
    HEAD: re.compile(r"(^|\.)(lm_head|head|unembedding)$"),
    EMBEDDINGS: re.compile(r"embed[a-z_]*$|\.w[tp]e$"),
    "other matrices": re.compile(""),
}
_UNUSED = re.compile(r"(^|\.)(mtp|visual|(vision|audio)_\w+|embed_(vision|audio)|\w+_projector)\.")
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
    loaded_bytes: int = 0
    largest_layer_bytes: int = 0


class Item(NamedTuple):
    """One layer's experts, or one other module. Bytes are those of the files, scales and biases included."""

    group: Group
    stored_bytes: int
    bytes_per_token: int
    loaded_bytes: int  # Without our padding.
    matrix: tuple[int, ...] = ()  # A linear layer's output and input sizes.
    experts: ExpertsConfig | None = None
    module: str = ""  # A linear layer's name.
    stored: StoredModule | None = None  # A linear layer, or the first matrix of the experts.


class Footprint(NamedTuple):
    """A loaded model's weights, in bytes."""

    loaded_bytes: int
    peak_bytes: int  # While it is packed, a layer is held twice.


FindExperts = Callable[[Checkpoint, torch.device], Sequence[ExpertsReader]]


def find_experts(
    checkpoint: Checkpoint, device: torch.device, other_experts: FindExperts
) -> Sequence[ExpertsReader]:
    """A reader for each layer that has any. `other_experts` finds those of a family that we do not know."""
    if find_family(checkpoint.config) is None:
        has_any = has_experts(checkpoint.config) or any(map(_KINDS[ROUTED].search, checkpoint.shard_names))
        return other_experts(checkpoint, device) if has_any else ()
    if not has_experts(checkpoint.config):
        return ()
    config = read_config(checkpoint)
    return [LayerReader(checkpoint, config, layer, device) for layer in config.expert_layers]


def list_items(
    checkpoint: Outline, gpu: str, conversion: Conversion, other_experts: FindExperts
) -> Iterator[Item]:
    """`gpu` is that of `plan`."""
    readers = find_experts(checkpoint, torch.device("cpu"), other_experts)
    walk = _Survey(checkpoint, gpu, conversion)
    checkpoint.open_all()
    return walk.items(readers)


def footprint(sizes: dict[Group, Size]) -> Footprint:
    total = sum(size.loaded_bytes for size in sizes.values())
    largest = max((size.largest_layer_bytes for group, size in sizes.items() if group.is_ours), default=0)
    return Footprint(total, total + largest)


def add_up(items: Iterable[Item]) -> dict[Group, Size]:
    sizes: dict[Group, Size] = {}
    for item in items:
        size = sizes.setdefault(item.group, Size())
        size.stored_bytes += item.stored_bytes
        size.bytes_per_token += item.bytes_per_token
        size.loaded_bytes += item.loaded_bytes
        size.largest_layer_bytes = max(size.largest_layer_bytes, item.loaded_bytes)
    order = [*_KINDS, OTHER, UNUSED]
    return dict(sorted(sizes.items(), key=lambda item: (order.index(item[0].kind), item[0].format)))


class _Survey:
    def __init__(self, checkpoint: Outline, gpu: str, conversion: Conversion) -> None:
        self._checkpoint, self._gpu, self._conversion = checkpoint, gpu, conversion
        self._scheme = read_scheme(checkpoint)
        self._num_layers = count_layers(checkpoint.config)
        self._supports = cache(supports)
        self._choose_input_format = cache(choose_input_format)

    def items(self, readers: Sequence[ExpertsReader]) -> Iterator[Item]:
        modules: dict[str, list[torch.Tensor]] = {}
        for key in self._checkpoint.shard_names:
            modules.setdefault(module_of(key), []).append(self._checkpoint.tensor(key))
        kinds = {module: self._kind(module) for module in modules}

        for reader in readers:
            group, config, format = self._experts_group(reader), reader.config, self._conversion.format
            num_bytes = sum(tensor.nbytes for name in reader.modules for tensor in modules.pop(name))
            loaded = _loaded_bytes(group.format, format, reader.num_weights, num_bytes)
            per_token = num_bytes * config.top_k // config.num_experts
            yield Item(group, num_bytes, per_token, loaded, experts=config, stored=reader.first_stored())

        for module, tensors in modules.items():
            kind, num_bytes = kinds[module], sum(tensor.nbytes for tensor in tensors)
            if kind in (OTHER, UNUSED, ROUTED):  # Such experts are in no layer of the config's.
                used_bytes = num_bytes * (kind == OTHER)
                yield Item(Group(OTHER if kind == OTHER else UNUSED, "-"), num_bytes, used_bytes, used_bytes)
                continue
            stored = read_module(self._checkpoint, self._scheme, module, None)
            shape, name = stored.weights.shape, _format_name(stored)
            if kind == EMBEDDINGS:
                loaded = _loaded_bytes(name, "bf16", shape.numel(), num_bytes)
                yield Item(Group(kind, name), num_bytes, num_bytes // max(shape[0], 1), loaded)
                if HEAD not in kinds.values() and not module.endswith("wpe"):  # The two are tied.
                    head = self._linear(HEAD, stored, num_bytes, is_covered=False)
                    is_copied = self._conversion.dense_format is not None
                    yield head._replace(stored_bytes=0, loaded_bytes=head.loaded_bytes * is_copied)
            elif kind == ROUTERS:
                yield Item(Group(kind, name), num_bytes, num_bytes, num_bytes)
            else:
                item = self._linear(kind, stored, num_bytes, is_covered=not readers and kind != HEAD)
                yield item._replace(module=module, stored=stored)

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
            format = self._conversion.format or reader.stored_format(_model_dtype(name))
            input_format = reader.input_format(AUTO, format, self._gpu)
            check_runnable(reader.config, format, input_format, self._gpu)
        except ValueError as error:
            return Group(ROUTED, name, refusal=str(error))
        return Group(ROUTED, name, input_format, is_ours=True)

    def _linear(self, kind: str, stored: StoredModule, num_bytes: int, *, is_covered: bool) -> Item:
        name = _format_name(stored)
        format, _ = self._conversion.of_linear(stored, _model_dtype(name), is_covered)
        own, has_scale = stored.input_format if format == name else None, stored.input_scale is not None
        input_format = self._choose_input_format(AUTO, format, own, has_scale, self._gpu, "")
        out_features, in_features = stored.weights.shape
        problem: dict[str, Any] = {"in_features": in_features, "out_features": out_features, "num_tokens": 1}
        is_ours, refusal = self._supports(
            format=format, input_format=input_format, dtype=token_dtype(format), gpu=self._gpu, **problem
        )
        group = Group(
            kind, name, input_format, is_ours, None if format in PLAIN_FORMATS.values() else refusal
        )
        loaded = _loaded_bytes(name, format, out_features * in_features, num_bytes)
        return Item(group, num_bytes, num_bytes, loaded, (out_features, in_features))


def _model_dtype(stored_format: str) -> torch.dtype:
    return torch.float16 if stored_format == "fp16" else torch.bfloat16


def _loaded_bytes(stored_format: str, format: str | None, num_weights: int, stored_bytes: int) -> int:
    format = format or ("bf16" if stored_format == "fp32" else stored_format)
    return stored_bytes if format == stored_format else round(num_weights * bytes_per_weight(format))


def _format_name(stored: StoredModule) -> str:
    kind = stored.kind
    return kind if isinstance(kind, str) else PLAIN_FORMATS.get(kind, dtype_name(kind).replace("float", "fp"))
