"""What a checkpoint's config says about its quantisation.

A module's tensors say best what format it is in, so the lists of modules that were left out are not read.
The config rules out what we would misread, settles between formats whose tensors look alike, and alone
knows what the inputs are rounded to. Settings that cover only some modules are judged when one of those is
read, so a draft layer or a vision tower in a format that we lack stops nothing.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from moesaic._files.json import Fields
from moesaic._weights.quantized import scale_block
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.integers import Integers

MODELOPT_FILE = "hf_quant_config.json"
GPTQ_FILE = "quantize_config.json"
REQUANTIZE = "Load the model that this one was made from, with a format"
_BLOCK = list(scale_block("fp8_block"))


class Formats(NamedTuple):
    weights: str
    inputs: str | None
    integers: Integers | None = None  # How such weights are stored.

    def __str__(self) -> str:
        return f"{self.weights} weights with {self.inputs or '16-bit'} inputs"


Claim = Formats | ValueError  # What the config says of some modules, or why we cannot read those.


@dataclass(frozen=True)
class Scheme:
    method: str | None  # None in a checkpoint that is not quantised.
    source: str
    by_name: dict[str, Claim] = field(default_factory=dict)  # A name also covers the modules inside it.
    by_pattern: Sequence[tuple[re.Pattern[str], Claim]] = ()
    defaults: Sequence[Claim] = ()
    kept_experts: dict[int, int] = field(default_factory=dict)  # By layer, after pruning.

    def __post_init__(self) -> None:
        refusals = [claim for claim in self._all_claims if isinstance(claim, ValueError)]
        if refusals and len(refusals) == len(self._all_claims):  # No weights need be fetched to know.
            raise refusals[0]

    def formats_of(self, module: str, possible: Sequence[str]) -> Formats | None:
        """Of a module whose tensors fit these weight formats, or None if the config allows none of them."""
        for claim in self._claims(module):
            if isinstance(claim, ValueError):
                raise ValueError(f"Cannot load {module}: {claim}")
            if claim.weights in possible:
                return claim
        # The config may name the module as transformers does, and the file as the model's makers did.
        others = {claim for claim in self._all_claims if isinstance(claim, Formats)}
        for weights in possible:
            if inputs := {formats.inputs for formats in others if formats.weights == weights}:
                return Formats(weights, inputs.pop() if len(inputs) == 1 else None)
        if refusal := next((claim for claim in self._all_claims if isinstance(claim, ValueError)), None):
            raise ValueError(f"Cannot load {module}: {refusal}")
        return None

    def integers_of(self, module: str, fits: Callable[[Integers], bool]) -> Formats | None:
        """Likewise, of a module whose tensors are integers."""
        for claim in self._claims(module):
            if isinstance(claim, ValueError):
                raise ValueError(f"Cannot load {module}: {claim}")
            if claim.integers and fits(claim.integers):
                return claim
        others = [claim for claim in self._integer_claims if claim.integers and fits(claim.integers)]
        if len({claim.integers[:3] for claim in others if claim.integers}) == 1:
            return (
                others[0] if len({claim.inputs for claim in others}) == 1 else others[0]._replace(inputs=None)
            )
        return self.formats_of(module, ())

    @property
    def has_integers(self) -> bool:
        return bool(self._integer_claims)

    @cached_property
    def _integer_claims(self) -> list[Formats]:
        return [claim for claim in self._all_claims if isinstance(claim, Formats) and claim.integers]

    @cached_property
    def _all_claims(self) -> list[Claim]:
        """Each once."""
        claims = *self.by_name.values(), *(claim for _, claim in self.by_pattern), *self.defaults
        return list(dict.fromkeys(claims))

    def _claims(self, module: str) -> Iterator[Claim]:
        """The narrowest first."""
        name = module
        while name:
            if name in self.by_name:
                yield self.by_name[name]
            name = name.rpartition(".")[0]
        yield from (claim for pattern, claim in self.by_pattern if pattern.match(module))
        yield from sorted(self.defaults, key=lambda claim: isinstance(claim, ValueError))


def _claim(read: Callable[[Fields], Formats], fields: Fields) -> Claim:
    try:
        return read(fields)
    except ValueError as error:
        return error


def quantization_fields(config: Fields) -> Fields:
    holder = config if config.has("quantization_config") else config.section("text_config")
    return holder.section("quantization_config")


def read_scheme(checkpoint: Checkpoint) -> Scheme:
    config, fields = checkpoint.config, quantization_fields(checkpoint.config)
    method = fields.name("quant_method")
    if method.startswith("modelopt") or (
        not method and (fields.has("quant_algo") or fields.has("quantization"))
    ):
        return _read_modelopt(fields)
    if not fields.values:
        if checkpoint.has_file(MODELOPT_FILE):
            return _read_modelopt(checkpoint.read_fields(MODELOPT_FILE))
        if checkpoint.has_file(GPTQ_FILE):
            return _read_gptq(checkpoint.read_fields(GPTQ_FILE))
        # OpenAI's own config of gpt-oss names neither the model nor its format.
        return Scheme(None, config.source) if config.has("model_type") else _read_mxfp4(config)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _read_compressed_tensors(fields)
    if method == "fp8":
        return _read_fp8(fields, config)
    if method == "mxfp4":
        return _read_mxfp4(fields)
    if method == "mxfp8":
        return Scheme(method, fields.source, defaults=[Formats("mxfp8", "mxfp8")])
    if method in INTEGER_METHODS:
        return INTEGER_METHODS[method](fields)
    methods = "modelopt, compressed-tensors, fp8, mxfp8, mxfp4, awq, gptq, auto-round or w4afp8"
    raise fields.refusal("quant_method", f"{methods}. {REQUANTIZE}")


def _integers(convention: str, *holders: Fields, bits: str = "bits", sym: str = "sym") -> Formats:
    """Each setting is that of the first holder which has it."""

    def holder(key: str) -> Fields:
        return next((fields for fields in holders if fields.has(key)), holders[-1])

    widths = (4,) if convention in ("awq", "w4afp8") else (4, 8)
    if (width := holder(bits).size(bits, default=4)) not in widths:
        raise holder(bits).refusal(bits, f"{' or '.join(map(str, widths))}. {REQUANTIZE}")
    size = holder("group_size").optional("group_size", 128)
    if size != -1 and (size <= 0 or size % 32 != 0):
        raise holder("group_size").refusal("group_size", f"a multiple of 32, or -1 for a row. {REQUANTIZE}")
    is_ordered = not holder("desc_act").optional("desc_act", False) or holder("static_groups").optional(
        "static_groups", False
    )
    integers = Integers(
        convention, width, None if size == -1 else size, holder(sym).optional(sym, True), not is_ordered
    )
    return Formats(integers.format, None, integers)


def _read_awq(fields: Fields) -> Scheme:
    for key in ("version", "format"):
        if fields.name(key, "gemm") != "gemm":
            raise fields.refusal(key, f"'gemm'. {REQUANTIZE}")
    formats = _integers("awq", fields)
    assert formats.integers is not None
    integers = formats.integers._replace(is_symmetric=not fields.optional("zero_point", True))
    return Scheme("awq", fields.source, defaults=[formats._replace(integers=integers)])


def _read_gptq(fields: Fields) -> Scheme:
    if fields.name("quant_method", "gptq") != "gptq":
        raise fields.refusal("quant_method", f"'gptq'. {REQUANTIZE}")
    keys = [key for key in ("checkpoint_format", "format") if fields.has(key)]
    for key in keys:
        if fields.name(key) not in ("gptq", "gptq_v2"):
            raise fields.refusal(key, f"'gptq' or 'gptq_v2'. {REQUANTIZE}")
        if fields.name(key) != fields.name(keys[0]):
            raise fields.refusal(key, f"the same as {keys[0]}")
    if fields.name("pack_dtype", "int32").removeprefix("torch.") != "int32":
        raise fields.refusal("pack_dtype", f"'int32'. {REQUANTIZE}")
    for key in ("is_marlin_format", "adapter", "rotation"):
        if fields.values.get(key):
            raise fields.refusal(key, f"unset, since no layer computes that. {REQUANTIZE}")

    def read(own: Fields) -> Formats:
        return _integers(fields.name(keys[0]) if keys else "gptq", own, fields)

    dynamic = fields.section("dynamic")
    by_pattern = [
        (_compile(fields, "dynamic", pattern.removeprefix("+:")), _claim(read, dynamic.section(pattern)))
        for pattern in dynamic.values
        if not pattern.startswith("-:")  # Such modules are not quantised.
    ]
    return Scheme("gptq", fields.source, by_pattern=by_pattern, defaults=[_claim(read, fields)])


_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def _read_auto_round(fields: Fields) -> Scheme:
    if (convention := _AUTO_ROUND_PACKINGS.get(fields.name("packing_format", "auto_round:gptq"))) is None:
        raise fields.refusal("packing_format", f"one of {', '.join(_AUTO_ROUND_PACKINGS)}. {REQUANTIZE}")

    def read(own: Fields) -> Formats:
        holder = own if own.has("data_type") else fields
        if holder.name("data_type", "int") not in ("int", "int_sym", "int_asym"):
            raise holder.refusal("data_type", f"'int'. {REQUANTIZE}")
        return _integers(convention, own, fields)

    for key in ("rotation_config", "hadamard_config"):
        if fields.values.get(key):
            raise fields.refusal(key, f"unset, since no layer rotates online. {REQUANTIZE}")
    extra = fields.section("extra_config")
    claims = {
        name: _claim(read, own)
        for name in extra.values
        if (own := extra.section(name)).size("bits", default=4) < 16
    }
    by_name = {name: claim for name, claim in claims.items() if re.fullmatch(r"[\w.]+", name)}
    by_pattern = [
        (_compile(fields, "extra_config", name), claims[name]) for name in claims if name not in by_name
    ]
    return Scheme("auto-round", fields.source, by_name, by_pattern, [_claim(read, fields)])


def _read_w4afp8(fields: Fields) -> Scheme:
    """SGLang's. Only the routed experts are integers."""
    experts = _integers("w4afp8", fields)._replace(inputs="fp8_tensor")
    return Scheme("w4afp8", fields.source, defaults=[experts, Formats("fp8_block", "fp8_block")])


INTEGER_METHODS = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "auto-round": _read_auto_round,
    "w4afp8": _read_w4afp8,
}


def _read_mxfp4(fields: Fields) -> Scheme:
    return Scheme("mxfp4", fields.source, defaults=[Formats("mxfp4", None)])


MODELOPT_ALGORITHMS = {
    "nvfp4": Formats("nvfp4", "nvfp4"),
    "w4a16_nvfp4": Formats("nvfp4", None),
    "mxfp4": Formats("mxfp4", "mxfp4"),
    "w4a16_mxfp4": Formats("mxfp4", None),
    "w4a8_mxfp4_fp8": Formats("mxfp4", None),  # No layer takes FP8 inputs with a static scale beside FP4.
    "fp8": Formats("fp8_tensor", "fp8_tensor"),
    "fp8_per_channel_per_token": Formats("fp8_channel", "fp8_channel"),
    "fp8_pb_wo": Formats("fp8_block", None),
    "fp8_pb_real": Formats("fp8_block", None),
    "fp8_block_scales": Formats("fp8_block", "fp8_block"),
    "mxfp8": Formats("mxfp8", "mxfp8"),
}


def _read_modelopt(fields: Fields) -> Scheme:
    fields = fields.section("quantization") if fields.has("quantization") else fields
    if fields.name("quant_algo") == "mixed_precision":
        return Scheme("modelopt", fields.source, _modelopt_layers(fields))
    if "quant_algo" in fields.values and not fields.has("quant_algo"):  # Only the KV cache is quantised.
        return Scheme(None, fields.source)
    return Scheme("modelopt", fields.source, defaults=[_modelopt_formats(fields)])


def _modelopt_layers(fields: Fields) -> dict[str, Claim]:
    layers = fields.section("quantized_layers")
    return {name: _claim(_modelopt_formats, layers.section(name)) for name in layers.values}


def _modelopt_formats(fields: Fields, key: str = "quant_algo") -> Formats:
    if (formats := MODELOPT_ALGORITHMS.get(fields.name(key))) is None:
        raise fields.refusal(key, f"one of {', '.join(MODELOPT_ALGORITHMS).upper()}. {REQUANTIZE}")
    if (size := scale_block(formats.weights)[1]) and fields.size("group_size", default=size) != size:
        raise fields.refusal("group_size", f"{size} for {formats.weights}")
    return formats


def fp8_block_inputs(fields: Fields) -> str:
    """The input format that goes with block scales, by the settings of an "fp8" checkpoint."""
    return "fp8_block_ue8m0" if fields.name("scale_fmt") == "ue8m0" else "fp8_block"


def _read_fp8(fields: Fields, config: Fields) -> Scheme:
    if fields.name("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise fields.refusal("fmt", "'e4m3'")
    if (activations := fields.name("activation_scheme", "dynamic")) not in ("dynamic", "static"):
        raise fields.refusal("activation_scheme", "'dynamic' or 'static'")
    if fields.optional("weight_block_size", _BLOCK) != _BLOCK:
        raise fields.refusal("weight_block_size", str(_BLOCK))

    block_inputs, is_static = fp8_block_inputs(fields), activations == "static"
    defaults = [Formats("fp8_block", "fp8_tensor" if is_static else block_inputs)]
    if not fields.has("weight_block_size"):
        defaults.insert(0, Formats("fp8_tensor", "fp8_tensor" if is_static else "fp8_channel"))
    if "fp4" in (config.name("expert_dtype"), fields.name("expert_dtype")):  # DeepSeek-V4.
        defaults.append(Formats("mxfp4", block_inputs))
    for holder in (fields, config):  # NVIDIA's release of it.
        if holder.has("moe_quant_algo"):
            defaults.append(_modelopt_formats(holder, "moe_quant_algo"))
    return Scheme("fp8", fields.source, _modelopt_layers(fields), defaults=defaults)


# By `num_bits`, `strategy` and `group_size`.
_Arguments = tuple[int, str, int]
_MICROSCALED = {(4, "tensor_group", 16): "nvfp4", (4, "group", 32): "mxfp4", (8, "group", 32): "mxfp8"}
CT_WEIGHTS: dict[_Arguments, str] = _MICROSCALED | {
    (8, "tensor", 0): "fp8_tensor",
    (8, "channel", 0): "fp8_channel",
    (8, "block", 0): "fp8_block",
}
CT_INPUTS: dict[_Arguments, str] = _MICROSCALED | {
    (8, "tensor", 0): "fp8_tensor",
    (8, "token", 0): "fp8_channel",
    (8, "group", 128): "fp8_block",
}


def _read_compressed_tensors(fields: Fields) -> Scheme:
    _check_rotations(fields.section("transform_config").section("config_groups"))
    if (sparsity := fields.section("sparsity_config")).name("format", "dense") != "dense":
        raise sparsity.refusal("format", f"'dense', since no layer reads sparse weights. {REQUANTIZE}")

    by_name, by_pattern, defaults = {}, [], []
    groups = fields.section("config_groups")
    for group in map(groups.section, groups.values):
        if not group.has("weights"):  # Attention's queries, or the KV cache.
            continue
        formats = _claim(partial(ct_formats, layout=fields.name("format")), group)
        for target in group.names("targets") or ["Linear"]:
            if target.startswith("re:"):
                by_pattern.append((_compile(group, "targets", target.removeprefix("re:")), formats))
            elif target.isidentifier() and target[0].isupper():  # A class.
                defaults.append(formats)
            else:
                by_name[target] = formats
    kept_experts = _kept_experts(fields.section("moe_sparsity_config"))
    return Scheme("compressed-tensors", fields.source, by_name, by_pattern, defaults, kept_experts)


def _check_rotations(groups: Fields) -> None:
    """Those that are folded into the weights leave nothing to compute."""
    for group in map(groups.section, groups.values):
        for rotation in group.sections("apply"):
            if rotation.name("location") not in ("weight_input", "weight_output"):
                raise rotation.refusal(
                    "location", f"weight_input or weight_output, since no layer rotates online. {REQUANTIZE}"
                )


def _kept_experts(fields: Fields) -> dict[int, int]:
    if not fields.values:
        return {}
    if fields.name("method") != "prune":
        raise fields.refusal("method", f"'prune', since no layer has constant experts. {REQUANTIZE}")
    counts: list[object] = fields.optional("num_experts", [])
    kept = {layer: count for layer, count in enumerate(counts) if type(count) is int and 0 < count < 2**31}
    if not kept or len(kept) + counts.count(None) < len(counts):
        raise fields.refusal("num_experts", "a list with a positive integer or null for each layer")
    return kept


def ct_formats(group: Fields, layout: str = "") -> Formats:
    """`layout` is the checkpoint's `format`, which a group may override."""
    if group.section("weights").name("type", "int") == "int":
        return _ct_integers(group, group.name("format") or layout or "pack-quantized")
    return Formats(_ct_format(group, "weights", CT_WEIGHTS), _ct_inputs(group))


def _ct_integers(group: Fields, layout: str) -> Formats:
    """Inputs stay in 16 bits where the checkpoint's own would be no faster: all but some in FP8."""
    fields = group.section("weights")
    if (strategy := fields.name("strategy", "tensor")) not in ("group", "channel"):
        raise fields.refusal("strategy", f"'group' or 'channel' for integers. {REQUANTIZE}")
    implied = Fields({"group_size": -1} if strategy == "channel" else {}, fields.source)
    convention = "packed" if layout == "pack-quantized" else "signed"
    integers = _integers(convention, implied, fields, bits="num_bits", sym="symmetric").integers
    assert integers is not None
    if layout not in ("pack-quantized", "int-quantized", "naive-quantized"):
        raise ValueError(
            f"format is {layout!r} in {group.source}, but must be pack-quantized, int-quantized or "
            f"naive-quantized for integers. {REQUANTIZE}."
        )
    is_fast_in_fp8 = integers.bits == 4 and (integers.group_size or 128) % 128 == 0
    has_fp8_inputs = is_fast_in_fp8 and group.section("input_activations").name("type") == "float"
    integers = integers._replace(may_reorder=fields.values.get("actorder") in ("group", "dynamic", True))
    return Formats(integers.format, _ct_inputs(group) if has_fp8_inputs else None, integers)


def _ct_inputs(group: Fields) -> str | None:
    if not group.has("input_activations"):
        return None
    format = _ct_format(group, "input_activations", CT_INPUTS)
    # One scale for a whole batch would make a token depend on the others, so each gets its own.
    is_dynamic = group.section("input_activations").values.get("dynamic") is True
    return "fp8_channel" if format == "fp8_tensor" and is_dynamic else format


def _ct_format(group: Fields, key: str, formats: dict[_Arguments, str]) -> str:
    fields = group.section(key)
    if fields.name("type", "int") != "float":
        raise fields.refusal("type", f"'float', since no layer rounds such inputs to integers. {REQUANTIZE}")
    if not fields.optional("symmetric", True):
        raise fields.refusal("symmetric", "true")
    if fields.optional("block_structure", _BLOCK) != _BLOCK:
        raise fields.refusal("block_structure", str(_BLOCK))
    num_bits, strategy = fields.size("num_bits", default=8), fields.name("strategy", "tensor")
    group_size = fields.size("group_size") if "group" in strategy else 0
    if (num_bits, strategy, group_size) not in formats:
        raise group.refusal(
            key,
            f"NVFP4, MXFP4, MXFP8 or FP8, which {num_bits} bits by {strategy!r}"
            f"{f' of {group_size}' if group_size else ''} are not",
        )
    return formats[num_bits, strategy, group_size]


def _compile(group: Fields, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise group.refusal(key, f"names and valid regular expressions ({error})") from error
