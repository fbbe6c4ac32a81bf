"""Quantised modules as a convention's tensors and settings: the reverse of modules.py and schemes.py."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from moesaic._weights.quantized import INTEGER_FORMATS, STORED_SCALE_FORMATS, QuantizedTensor, scale_block
from moesaic.checkpoints.convert import members_of
from moesaic.checkpoints.integers import Integers, as_packed, needs_half_groups, with_half_groups
from moesaic.checkpoints.modules import StoredModule
from moesaic.checkpoints.schemes import CT_INPUTS, CT_WEIGHTS, MODELOPT_ALGORITHMS, Formats

_IN_EXPERTS = re.compile(r"(?<=\.experts)\..*")
_EXPERTS = ".experts"
_CT_LAYOUTS = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}


class Export(NamedTuple):
    tensors: dict[str, torch.Tensor]
    quantization_config: dict[str, Any]
    modelopt_file: dict[str, Any] | None = None


def export(modules: dict[str, StoredModule], plain: Iterable[str], pruning: dict[str, Any]) -> Export:
    """In the first convention that holds them exactly. `plain` names the modules that are not quantised.

    compressed-tensors has a name for every pairing but one. But it stores the reciprocals of NVFP4's global
    scales, and about one float in six is the reciprocal of none. So with NVFP4, ModelOpt's comes first.
    """
    modules = _with_like_groups(modules)
    ignored = sorted({_IN_EXPERTS.sub("", name) for name in plain})
    reasons = []
    if not pruning and any(module.kind == "nvfp4" for module in modules.values()):
        try:
            return _as_modelopt(modules, ignored)
        except ValueError as error:
            reasons.append(str(error))
    try:
        return _as_compressed_tensors(modules, ignored, pruning)
    except ValueError as error:
        raise ValueError(", and ".join([*reasons, str(error)])) from error


def _with_like_groups(modules: dict[str, StoredModule]) -> dict[str, StoredModule]:
    """Other readers take one size of group for all routed experts, so all are halved if any must be."""
    experts = {
        name: module.weights
        for name, module in modules.items()
        if _IN_EXPERTS.search(name)
        and isinstance(module.weights, QuantizedTensor)
        and module.kind in INTEGER_FORMATS
    }
    if not any(map(needs_half_groups, experts.values())):
        return modules
    return modules | {
        name: modules[name]._replace(weights=with_half_groups(each)) for name, each in experts.items()
    }


def _formats(module: StoredModule) -> Formats:
    is_uncalibrated = module.input_format in STORED_SCALE_FORMATS and module.input_scale is None
    integers = _as_packed(module)[0] if module.kind in INTEGER_FORMATS else None
    return Formats(str(module.kind), None if is_uncalibrated else module.input_format, integers)


def _claims(modules: dict[str, StoredModule]) -> dict[str, Formats]:
    """A layer's routed experts go under one name, bar any that differ from the first."""
    claims: dict[str, Formats] = {}
    for name, module in modules.items():
        if claims.setdefault(_IN_EXPERTS.sub("", name), formats := _formats(module)) != formats:
            claims[name] = formats
    return claims


def _members(module: StoredModule) -> list[torch.Tensor]:
    return list(members_of(module.weights).values())


def _as_packed(module: StoredModule) -> tuple[Integers, dict[str, torch.Tensor]]:
    assert isinstance(module.weights, QuantizedTensor)
    try:
        return as_packed(module.weights)
    except ValueError as error:
        raise ValueError(f"{error}, as in {module.place}") from error


def _named(name: str, tensors: dict[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    return {f"{name}.{key}": tensor for key, tensor in tensors.items() if tensor is not None}


def _as_modelopt(modules: dict[str, StoredModule], ignored: list[str]) -> Export:
    layers = {name: _modelopt_algorithm(name, formats) for name, formats in _claims(modules).items()}
    first = next(iter(layers.values()))
    is_mixed = any(each != first for each in layers.values())
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers} if is_mixed else first

    tensors: dict[str, torch.Tensor] = {}
    for name, module in modules.items():
        data, scales, *global_scale = _members(module)
        own = {
            "weight": data,
            "weight_scale": scales[:, None, :, None] if module.kind == "fp8_block" else scales,
            "weight_scale_2": global_scale[0] if global_scale else None,
            "input_scale": module.input_scale,
            "bias": module.bias,
        }
        tensors |= _named(name, own)
    return Export(
        tensors,
        {"quant_method": "modelopt", **settings, "ignore": ignored},
        {"quantization": {**settings, "kv_cache_quant_algo": None, "exclude_modules": ignored}},
    )


def _modelopt_algorithm(name: str, formats: Formats) -> dict[str, Any]:
    algorithm = next((key for key, each in MODELOPT_ALGORITHMS.items() if each == formats), None)
    if algorithm is None:
        raise ValueError(f"ModelOpt has no name for {formats}, as in {name}")
    num_rows, group_size = scale_block(formats.weights)
    return {"quant_algo": algorithm.upper()} | (
        {"group_size": group_size} if num_rows == 1 and group_size else {}
    )


def _as_compressed_tensors(
    modules: dict[str, StoredModule], ignored: list[str], pruning: dict[str, Any]
) -> Export:
    groups = _ct_groups(_claims(modules))
    layouts = {group["format"] for group in groups}
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision" if layouts else "dense",
        "config_groups": {f"group_{idx}": group for idx, group in enumerate(groups)},
        "ignore": list(map(_ct_target, ignored)),
    }

    tensors: dict[str, torch.Tensor] = {}
    for name, module in modules.items():
        own = {**_ct_weights(name, module), "bias": module.bias}
        if module.input_scale is not None and module.input_format == "nvfp4":
            own["input_global_scale"] = _reciprocal(name, module.input_scale)
        elif module.input_scale is not None:
            own["input_scale"] = module.input_scale.reshape(1)
        tensors |= _named(name, own)
    return Export(tensors, settings | ({"moe_sparsity_config": pruning} if pruning else {}))


def _ct_weights(name: str, module: StoredModule) -> dict[str, torch.Tensor]:
    if module.kind in INTEGER_FORMATS:
        return _as_packed(module)[1]
    data, scales, *global_scale = _members(module)
    own = {"weight_packed" if data.dtype == torch.uint8 else "weight": data}
    own["weight_scale"] = scales[..., None] if scales.dim() < 2 else scales
    return own | ({"weight_global_scale": _reciprocal(name, global_scale[0])} if global_scale else {})


def _ct_groups(claims: dict[str, Formats]) -> list[dict[str, Any]]:
    """Readers rename modules, so the commonest formats go by a class or a pattern, and others by name."""
    experts = {name: formats for name, formats in claims.items() if name.endswith(_EXPERTS)}
    unlike = {name: formats for name, formats in claims.items() if _IN_EXPERTS.search(name)}
    others = {name: formats for name, formats in claims.items() if name not in experts and name not in unlike}
    groups = []
    for kind, target in ((unlike, ""), (experts, r"re:.*\.experts\..*"), (others, "Linear")):
        for rank, (formats, _) in reversed(list(enumerate(Counter(kind.values()).most_common()))):
            names = [name for name, each in kind.items() if each == formats]
            heads = [name for name in names if name.endswith("lm_head")]  # To vLLM, that is no Linear.
            targets = list(map(_ct_target, names)) if rank or not target else [target, *heads]
            groups.append(_ct_group(names[0], formats, targets))
    return groups


def _ct_target(name: str) -> str:
    return rf"re:{re.escape(name)}\..*" if name.endswith(_EXPERTS) else name


def _ct_group(name: str, formats: Formats, targets: list[str]) -> dict[str, Any]:
    weights, inputs, integers = formats
    if weights not in (*CT_WEIGHTS.values(), *INTEGER_FORMATS) or inputs not in (None, *CT_INPUTS.values()):
        raise ValueError(f"compressed-tensors has no name for {formats}, as in {name}")
    is_dynamic = "local" if inputs == "nvfp4" else inputs not in STORED_SCALE_FORMATS
    return {
        "targets": targets,
        "format": "pack-quantized" if integers else _CT_LAYOUTS.get(weights, "float-quantized"),
        "weights": (_ct_integers(integers) if integers else _ct_arguments(weights, CT_WEIGHTS))
        | {"dynamic": False},
        "input_activations": inputs and _ct_arguments(inputs, CT_INPUTS) | {"dynamic": is_dynamic},
    }


def _ct_integers(integers: Integers) -> dict[str, Any]:
    size = integers.group_size
    groups = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"type": "int", "num_bits": integers.bits, "symmetric": integers.is_symmetric, **groups}


def _ct_arguments(format: str, table: dict[tuple[int, str, int], str]) -> dict[str, Any]:
    num_bits, strategy, group_size = next(key for key, each in table.items() if each == format)
    arguments: dict[str, Any] = {
        "type": "float",
        "num_bits": num_bits,
        "strategy": strategy,
        "symmetric": True,
    }
    if group_size:
        arguments["group_size"] = group_size
    if strategy == "block":
        arguments["block_structure"] = list(scale_block(format))
    if format in _CT_LAYOUTS:
        arguments["scale_dtype"] = "torch.float8_e4m3fn" if format == "nvfp4" else "torch.uint8"
    return arguments


def _reciprocal(name: str, scale: torch.Tensor) -> torch.Tensor:
    """If any float's reciprocal rounds to the scale, that of the nearest float to 1 / scale does."""
    reciprocal = scale.reciprocal().reshape(1)
    if reciprocal.reciprocal() != scale:
        raise ValueError(f"compressed-tensors cannot hold the global scale of {name} exactly")
    return reciprocal
