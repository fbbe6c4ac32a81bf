"""The layers of a checkpoint, to be measured: one with its weights, or the shapes and formats of all."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._modules.packed import make_batch_invariant
from moesaic._weights.experts import ExpertWeights, stack_experts
from moesaic.bench.blocks import BlockWorkload, shared_formats
from moesaic.bench.formats import Formats
from moesaic.bench.formulas import Epilogue
from moesaic.bench.shapes import ExpertShape, LinearShape, Shape, UngatedShape
from moesaic.bench.workload import (
    ExpertWorkload,
    LinearWorkload,
    Workload,
    check_supported,
    moe_arguments,
    require_layer_memory,
)
from moesaic.checkpoints.config import ExpertsConfig
from moesaic.checkpoints.convert import convert
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.experts import ExpertsReader, layer_of
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.inputs import choose_input_format
from moesaic.checkpoints.layer import LayerReader
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import HEAD, ROUTED, find_experts, list_items
from moesaic.integrations.transformers._outline import expert_readers, find_layers


def checkpoint_workload(
    model: str,
    layer: int | None,
    formats: Formats,
    device: torch.device,
    engine: str | None = None,
    batch_invariant: bool = False,
) -> Workload:
    """A layer's experts, by default the first. In a model without any, a layer's largest linear one."""
    checkpoint = Checkpoint(model)
    readers = {reader.layer: reader for reader in find_experts(checkpoint, device, expert_readers)}
    workload: Workload
    if readers:
        layer = _choose_layer(layer, readers, "experts")
        workload = _expert_workload(f"{model}, layer {layer}", readers[layer], formats, device, engine)
    else:
        workload = _linear_workload(checkpoint, layer, formats, device, engine)
    if batch_invariant:
        make_batch_invariant(workload.layer)
    return workload


def checkpoint_block(
    model: str,
    layer: int | None,
    formats: Formats,
    shared_format: str | None,
    device: torch.device,
    engine: str | None,
    batch_invariant: bool,
) -> BlockWorkload:
    """A layer's whole block, by default the first's."""
    readers = {reader.layer: reader for reader in find_experts(Checkpoint(model), device, expert_readers)}
    if not readers:
        raise ValueError(f"{model} has no experts, and so no block. Leave --block out.")
    layer = _choose_layer(layer, readers, "experts")
    name, reader = f"{model}, layer {layer}", readers[layer]
    if not isinstance(reader, LayerReader):
        raise ValueError(
            f"load_moe does not know the block of {name}. Leave --block out to time its experts."
        )
    if reader.config.latent is not None or layer in reader.config.hash_layers:
        raise ValueError(
            f"The block of {name} has latent experts or looks them up by token, so it always runs in parts. "
            "Leave --block out to time its experts."
        )
    if shared_format is not None and not reader.config.shared_intermediate:
        raise ValueError(
            f"--shared-format is {shared_format}, but {name} has no shared experts. Leave it out."
        )
    shared = _shared_workload(name, reader, shared_formats(shared_format, formats), device)
    routed = _expert_workload(name, reader, formats, device, engine)
    for part in filter(None, (routed, shared)) if batch_invariant else ():
        make_batch_invariant(part.layer)
    assert routed.router is not None
    return BlockWorkload.of(routed, routed.router, shared, reader.weigher(formats.dtype) if shared else None)


def model_layers(model: str, conversions: list[Formats], gpu: str) -> list[tuple[Shape, Formats]]:
    """Each conversion stands for `from_pretrained`'s format. With none, layers are as they are stored."""
    return list(dict.fromkeys(_all_layers(Outline(model), conversions, gpu)))


def _all_layers(checkpoint: Outline, conversions: list[Formats], gpu: str) -> Iterator[tuple[Shape, Formats]]:
    items = list(list_items(checkpoint, gpu, Conversion(), expert_readers))
    is_dense = not any(item.experts for item in items)
    for item in items:
        group = item.group
        shape = _expert_shape(item.experts) if item.experts else _linear_shape(item.matrix)
        if shape is None:
            continue
        if conversions and (group.kind == ROUTED or (is_dense and group.kind != HEAD)):
            yield from ((shape, formats) for formats in conversions)
        elif group.refusal:
            raise ValueError(f"The {group.kind} of {checkpoint.name} cannot run as stored. {group.refusal}")
        elif group.is_ours:
            yield shape, Formats("bf16" if group.format == "fp32" else group.format, group.input_format)


def _choose_layer(layer: int | None, layers: Collection[int], what: str) -> int:
    if layer is not None and layer not in layers:
        nearest = min(layers, key=lambda other: abs(other - layer))
        raise ValueError(f"--layer is {layer}, but must be a layer that has {what}, such as {nearest}.")
    return min(layers) if layer is None else layer


def _check(shape: Shape, formats: Formats, device: torch.device) -> None:
    """Before any weights are downloaded."""
    check_supported(shape, formats, device)
    place = "a layer that is built to be measured"
    choose_input_format(formats.inputs, formats.weights, None, False, device, place)
    require_layer_memory(shape, formats, device)


def _expert_workload(
    name: str, reader: ExpertsReader, formats: Formats, device: torch.device, engine: str | None
) -> ExpertWorkload:
    """Under the model's own router, if we know it and it needs no tokens' ids."""
    _check(shape := _expert_shape(reader.config, name), formats, device)
    router = None
    if isinstance(reader, LayerReader) and reader.layer not in reader.config.hash_layers:
        router = reader.router(formats.dtype)
    matrices = reader.matrices(formats.weights)
    weights = ExpertWeights(**{"gate": matrices["up"]} | matrices)
    epilogue = Epilogue(reader.config.activation, **reader.biases(formats.weights))
    moe = MoE(**moe_arguments(weights, epilogue), input_format=formats.inputs, engine=engine)
    return ExpertWorkload(shape, formats, weights, moe, router=router, epilogue=epilogue)


def _shared_workload(
    name: str, reader: LayerReader, formats: Formats, device: torch.device
) -> ExpertWorkload | None:
    if not (stored := reader.stored_shared()):
        return None
    config = reader.config
    shape = _expert_shape(config, f"the shared experts of {name}")
    _check(
        shape := replace(shape, intermediate=config.shared_intermediate, num_experts=1, top_k=1),
        formats,
        device,
    )
    matrices = {
        role: stack_experts([convert(each.place, each.weights, formats.weights, device)])
        for role, each in stored.items()
    }
    weights = ExpertWeights(**{"gate": matrices["up"]} | matrices)
    biases = {
        f"{role}_bias": each.bias[None].to(device) for role, each in stored.items() if each.bias is not None
    }
    epilogue = Epilogue(config.activation, **biases)
    moe = MoE(**moe_arguments(weights, epilogue), input_format=formats.inputs)
    return ExpertWorkload(shape, formats, weights, moe, epilogue=epilogue)


def _linear_workload(
    checkpoint: Checkpoint, layer: int | None, formats: Formats, device: torch.device, engine: str | None
) -> LinearWorkload:
    layers = find_layers(checkpoint)
    shapes = {name: shape for name, shape in layers.linear_shapes().items() if layer_of(name) >= 0}
    if not shapes:
        raise ValueError(f"{checkpoint.name} stores no linear layer by itself. Give its sizes with --shape.")
    layer = _choose_layer(layer, set(map(layer_of, shapes)), "a linear layer")
    name = max((name for name in shapes if layer_of(name) == layer), key=lambda name: shapes[name].numel())
    _check(shape := LinearShape(f"{checkpoint.name}, {name}", *shapes[name]), formats, device)
    stored = layers.stored_linear(name)
    weight = convert(stored.place, stored.weights, formats.weights, device)
    return LinearWorkload(shape, formats, weight, Linear(weight, input_format=formats.inputs, engine=engine))


def _expert_shape(config: ExpertsConfig, name: str | None = None) -> ExpertShape:
    name = name or f"{config.num_experts}x{config.expert_hidden}x{config.intermediate}-top{config.top_k}"
    shape_type = UngatedShape if config.activation.kind == "relu2" else ExpertShape
    return shape_type(name, config.expert_hidden, config.intermediate, config.num_experts, config.top_k)


def _linear_shape(matrix: tuple[int, ...]) -> Shape | None:
    return LinearShape("x".join(map(str, matrix)), *matrix) if matrix else None
