"""The models that an engine is given: a checkpoint, or a released model's shape with seeded weights."""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moesaic._weights.quantized import quantize

_CONFIG_FILE = "config.json"
_ATTENTION_AND_EXPERTS = r"(self_attn|experts)\.\w+_proj"
_INPUT_SCALE = 64 / (448 * 6)  # What NVFP4's calibration is taken to have found.
# Each layer adds a little to a token's own embedding, as in a trained model. At full gain, attention would
# make all tokens alike, and they would choose the same few experts.
_OUTPUT_GAIN = 0.3


class Shape(NamedTuple):
    config: dict[str, Any]
    formats: tuple[str, ...]  # The first is the default.
    quantized: str  # A pattern that finds the matrices which those apply to.
    plain_norms: str = "norm"  # And one for the norms that multiply by their weight, and not by 1 + weight.


SHAPES = {
    "qwen3-30b-a3b": Shape(
        {
            **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "vocab_size": 151936, "hidden_size": 2048},
            **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 1e6},
            **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
            **{"norm_topk_prob": True, "architectures": ["Qwen3MoeForCausalLM"]},
        },
        ("nvfp4", "fp8_block", "bf16"),
        _ATTENTION_AND_EXPERTS,
    ),
    "qwen3.5-35b-a3b": Shape(
        {
            **{"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "vocab_size": 248320},
            **{"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256},
            **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4},
            **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
            **{"shared_expert_intermediate_size": 512, "architectures": ["Qwen3_5MoeForCausalLM"]},
            "rope_parameters": {
                **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
                **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
            },
        },
        ("nvfp4", "fp8_block", "bf16"),
        r"(experts|shared_expert)\.\w+_proj",
        r"linear_attn\.norm",
    ),
    "gpt-oss-20b": Shape(
        {
            **{"model_type": "gpt_oss", "num_hidden_layers": 24, "vocab_size": 201088, "hidden_size": 2880},
            **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
            **{"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880},
            **{"swiglu_limit": 7.0, "architectures": ["GptOssForCausalLM"]},
        },
        ("mxfp4",),
        r"experts\.\w+_proj$",
    ),
}


class Seeded(NamedTuple):
    shape: Shape
    format: str
    num_layers: int

    def write_config(self, folder: Path) -> None:
        config = self._config().to_dict() | {"dtype": "bfloat16"}
        modules = {name.rpartition(".")[0] for name in self._meta_tensors() if not self._is_quantized(name)}
        plain = sorted(name for name in modules if not re.search(r"norm$|\.experts$|_attn$", name))
        settings: dict[str, Any] = {
            "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": plain},
            "fp8_block": {
                **{"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
                "modules_to_not_convert": plain,
            },
            "mxfp4": {"quant_method": "mxfp4"},
        }
        if self.format in settings:
            config["quantization_config"] = settings[self.format]
        (folder / _CONFIG_FILE).write_text(json.dumps(config))

    def tensors(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of a checkpoint, made as they are asked for. Every process gets the same."""
        for name, meta in self._meta_tensors().items():
            if "norm" in name:  # At a gain of 2, a deep model would magnify every rounding.
                weight = float(re.search(self.shape.plain_norms, name) is not None)
                yield name, torch.full(meta.shape, weight, dtype=torch.bfloat16, device=device)
                continue
            is_transposed = self.format == "mxfp4" and self._is_quantized(
                name
            )  # As transformers has gpt-oss.
            values = _seeded_values(name, (meta.mT if is_transposed else meta).shape, device)
            if is_transposed:
                matrices = quantize(values, self.format)
                yield f"{name}_blocks", matrices.data.unflatten(-1, (-1, 16))
                yield f"{name}_scales", matrices.scales
            elif stacked := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
                parts = stacked[2].split("_")
                for part, stack in zip(parts, values.chunk(len(parts), 1), strict=True):
                    for key, tensors in self._stored(stack).items():
                        yield from (
                            (f"{stacked[1]}.{idx}.{part}_proj.{key}", each)
                            for idx, each in enumerate(tensors)
                        )
            elif self._is_quantized(name):
                module = name.removesuffix(".weight")
                yield from ((f"{module}.{key}", each[0]) for key, each in self._stored(values[None]).items())
            else:
                yield name, values

    def _stored(self, stack: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each has the stack's first axis."""
        if self.format == "bf16":
            return {"weight": stack}
        if self.format == "fp8_block":
            matrices = quantize(stack, self.format)
            return {"weight": matrices.data, "weight_scale_inv": matrices.scales}
        # Fused matrices share a global scale, as ModelOpt writes them, since the engines keep only one.
        scales = torch.full((len(stack),), 8 / stack.shape[-1] ** 0.5 / (448 * 6), device=stack.device)
        matrices = quantize(stack, self.format, scale=scales)
        return {
            **{"weight": matrices.data, "weight_scale": matrices.scales},
            **{"weight_scale_2": scales, "input_scale": torch.full_like(scales, _INPUT_SCALE)},
        }

    def _is_quantized(self, name: str) -> bool:
        return self.format != "bf16" and re.search(self.shape.quantized, name) is not None

    def _config(self) -> Any:
        import transformers

        changes: dict[str, Any] = {"num_hidden_layers": self.num_layers, "tie_word_embeddings": False}
        return transformers.AutoConfig.for_model(**self.shape.config | changes)

    def _meta_tensors(self) -> dict[str, torch.Tensor]:
        import transformers

        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self._config())  # type: ignore[no-untyped-call]
        return dict(model.state_dict())


def _seeded_values(name: str, shape: torch.Size, device: torch.device) -> torch.Tensor:
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    if "embed" in name:
        return values.normal_(generator=generator)
    if len(shape) == 1 or name.endswith("bias"):
        return values.normal_(std=0.02, generator=generator)
    gain = _OUTPUT_GAIN if re.search(r"\.(o|out|down)_proj", name) else 1.0
    return values.normal_(std=gain / shape[-1] ** 0.5, generator=generator)


def find_seeded(model: str) -> Seeded | None:
    """From SHAPE, SHAPE:FORMAT or SHAPE:FORMAT:LAYERS. None if it is a checkpoint's folder or name."""
    name, *details = model.split(":")
    if name not in SHAPES or Path(model).is_dir():
        if "/" not in model and not Path(model).is_dir():
            raise ValueError(
                f"There is no model {model!r}. Name a checkpoint's folder, one on the hub as OWNER/NAME, "
                f"or one of {', '.join(SHAPES)}."
            )
        return None
    shape = SHAPES[name]
    most = shape.config["num_hidden_layers"]
    format, layers = (*details, *(shape.formats[0], str(most))[len(details) :])[:2]
    if format not in shape.formats:
        raise ValueError(
            f"{model} has the format {format!r}, but must have one of {', '.join(shape.formats)}."
        )
    if len(details) > 2 or not layers.isdecimal() or not 1 <= int(layers) <= most:
        raise ValueError(
            f"{model} must end in a number of layers from 1 to {most}, as in {name}:{format}:{most}."
        )
    return Seeded(shape, format, int(layers))
