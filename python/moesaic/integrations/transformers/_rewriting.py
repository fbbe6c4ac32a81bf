"""The checkpoint that a model was loaded from, with its matrices in the model's formats."""

import copy
import json
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._settings.config import dtype_name
from moesaic._weights.experts import PLAIN_DTYPES
from moesaic._weights.quantized import QuantizedTensor
from moesaic.checkpoints.config import model_type
from moesaic.checkpoints.convert import convert
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.draft import Draft, JsonFiles
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.export import export
from moesaic.checkpoints.files import CONFIG_FILE, Checkpoint
from moesaic.checkpoints.modules import StoredModule, find_key, is_quantized, module_of, read_module
from moesaic.checkpoints.progress import progress_bar
from moesaic.checkpoints.schemes import GPTQ_FILE, MODELOPT_FILE, quantization_fields, read_scheme
from moesaic.integrations.transformers._experts import halves
from moesaic.integrations.transformers._replacement import Replacement
from moesaic.integrations.transformers._skeleton import GENERATION_FILE, NotLoaded, model_config

Roles = Mapping[str, Iterable[StoredModule]]  # Each expert's gate, up and down.

CPU = torch.device("cpu")
_CONVENTION_KEYS = ("quantization_config", "expert_dtype", "moe_quant_algo")
_CONVENTION_FILES = (MODELOPT_FILE, GPTQ_FILE)
_NOT_SETTINGS = ("_name_or_path", "architectures", "dtype", "quantization_config", "transformers_version")

_OWN_GLOBAL_SCALES = "vLLM reads it rightly only with moesaic's plugin: each matrix has its own global scale."
_UNSTACKED = "Its experts are no longer stacked, so transformers misses them. Use moesaic.from_pretrained."


def skeleton_like(model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, bool]:
    """Of the model's class, which may be one that `moesaic.from_pretrained` would not choose.

    Also gives whether the model has kept its towers.
    """
    config = model_config(checkpoint)
    config = config if type(config) is type(model.config) else config.get_text_config(decoder=True)
    with torch.device("meta"):
        skeleton = type(model)._from_config(config, dtype=dtype)
    return skeleton, not any(isinstance(module, NotLoaded) for module in model.modules())


def is_same(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Bit for bit, on any devices."""
    if (tensor.dtype, tensor.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(*(each.to(CPU).reshape(-1).view(torch.uint8) for each in (tensor, other)))


class Rewriter:
    """What it does not convert keeps its name and its bytes, also where the model has no use for it."""

    def __init__(self, model: Any, source: Checkpoint, dtype: torch.dtype, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._tensors = {key: source.tensor(key) for key in source.shard_names}
        self._keys: dict[str, list[str]] = {}  # By module.
        for key in self._tensors:
            self._keys.setdefault(module_of(key), []).append(key)
        self._files = _json_files(model, source, dtype)
        self._source = Draft(Path(source.name), dict(self._tensors), copy.deepcopy(self._files))
        self._skeleton, keeps_towers = skeleton_like(model, self._source, dtype)
        self._layers = Replacement(
            self._skeleton, self._source, Conversion(), dtype, CPU, keeps_towers=keeps_towers
        )
        self._stored_linears = set(self._layers.linear_shapes())
        self._quantized: dict[str, StoredModule] = {}
        self._has_converted = False
        self.caveats: set[str] = set()  # Where another library would load the draft and get wrong answers.

    def draft(self) -> Draft:
        self._take_changed_tensors()
        readers = self._layers.expert_readers()
        layers = {name: each for name, each in self._model.named_modules() if isinstance(each, Linear | MoE)}
        with progress_bar(f"Saving {self._folder}", len(layers)) as advance:
            for name, layer in layers.items():
                if isinstance(layer, Linear):
                    self._convert_linear(name, layer)
                elif name in readers:
                    self._convert_experts(name, layer, readers[name])
                advance()
        if self._has_converted:
            self._change_convention()
        return Draft(self._folder, self._tensors, self._files)

    def _take_changed_tensors(self) -> None:
        for target, tensor in self._model.state_dict().items():
            if (key := self._layers.stored_key(target)) and not is_quantized(self._source, key):
                stored = self._tensors[key]
                if stored.shape == tensor.shape and not is_same(stored.to(tensor.dtype), tensor):
                    self._tensors[key] = tensor.to(CPU)

    def _convert_linear(self, name: str, layer: Linear) -> None:
        key = self._layers.stored_key(f"{name}.weight")
        if name in self._stored_linears:
            assert key is not None
            module, stored = module_of(key), self._layers.stored_linear(name)
        elif layer.format in PLAIN_DTYPES:
            return
        elif tied_to := self._skeleton.all_tied_weights_keys.get(f"{name}.weight"):
            module = name if key is None else module_of(key)
            bias = self._tensors.get(f"{module}.bias")
            stored = StoredModule(name, self._model.get_parameter(tied_to).detach(), None, None, bias)
            _set(self._files[CONFIG_FILE], tie_word_embeddings=False)
        else:
            raise ValueError(
                f"{name} is in {layer.format}, but the checkpoint has no one tensor for it. "
                "Load the model without a dense_format, and give that when you load what you saved."
            )
        if _is_converted(stored, layer):
            self._note_format(layer)
            self._remove(module)
            self._add(module, _converted(stored, layer))

    def _convert_experts(self, name: str, layer: MoE, reader: ExpertsReader) -> None:
        roles = reader.stored_by_role()
        if not any(_is_converted(stored, layer) for modules in roles.values() for stored in modules):
            return
        self._note_format(layer)
        converted = {role: map(partial(_converted, layer=layer), modules) for role, modules in roles.items()}
        if layer.format in PLAIN_DTYPES and not self._layers.is_stacked_on_loading(name):
            self._remove(*reader.modules)
            self._add_stacks(name, converted)
        else:
            self._add_experts(name, reader, converted)

    def _note_format(self, converted: Linear | MoE) -> None:
        if converted.format == "nvfp4":
            self.caveats.add(_OWN_GLOBAL_SCALES)

    def _add_experts(self, name: str, reader: ExpertsReader, roles: Roles) -> None:
        self._remove(*reader.modules)
        for role, modules in roles.items():
            module = getattr(reader.layout, role).module
            if "{expert}" not in module:  # Quantisers store a linear layer for each expert.
                if not self._layers.is_stacked_on_loading(name):
                    self.caveats.add(_UNSTACKED)
                parent = module.rpartition(".")[0]
                module = f"{parent if parent.endswith('.experts') else name}.{{expert}}.{role}_proj"
            for idx, stored in enumerate(modules):
                self._add(module.format(expert=idx), stored)

    def _add_stacks(self, name: str, roles: Roles) -> None:
        """As transformers holds them."""
        experts = self._skeleton.get_submodule(name)
        groups = {"gate_up_proj": ("gate", "up")} if experts.has_gate else {"up_proj": ("up",)}
        for key, group in (groups | {"down_proj": ("down",)}).items():
            weights = torch.empty_like(getattr(experts, key), device=CPU)
            self._tensors[f"{name}.{key}"] = weights
            stacks = {"weights": weights.mT if experts.is_transposed else weights}
            if experts.has_bias:
                stacks["bias"] = torch.empty(stacks["weights"].shape[:2], dtype=torch.float32, device=CPU)
                self._tensors[f"{name}.{key}_bias"] = stacks["bias"]
            parts = {
                field: halves(experts, each) if len(group) > 1 else (each,) for field, each in stacks.items()
            }
            for part_idx, role in enumerate(group):
                for idx, stored in enumerate(roles[role]):
                    for field, views in parts.items():
                        views[part_idx][idx] = getattr(stored, field)

    def _remove(self, *modules: str) -> None:
        self._has_converted = True
        for key in (key for module in modules for key in self._keys.pop(module, ())):
            del self._tensors[key]

    def _add(self, name: str, module: StoredModule) -> None:
        if isinstance(module.weights, QuantizedTensor):
            self._quantized[name] = module
            return
        self._tensors[f"{name}.weight"] = module.weights
        if module.bias is not None:
            self._tensors[f"{name}.bias"] = module.bias

    def _change_convention(self) -> None:
        """Modules that were quantised already must go into the new one too."""
        for name, reader in self._layers.expert_readers().items():
            if reader.modules <= self._keys.keys() and isinstance(reader.all_stored()[0].kind, str):
                self._add_experts(name, reader, reader.stored_by_role())
        scheme = read_scheme(self._source)
        for module in list(self._keys):
            if (key := find_key(self._source, module)) and is_quantized(self._source, key):
                stored = read_module(self._source, scheme, module, None)
                if len(stored.weights.shape) > 2:
                    raise ValueError(
                        f"{stored.place} is a quantised stack that no layer reads, so it cannot change its "
                        "convention. Load the model without a format or a dense_format."
                    )
                self._remove(module)
                self._add(module, stored)

        config, pruning = self._files[CONFIG_FILE], quantization_fields(self._source.config)
        for name in _CONVENTION_FILES:
            self._files.pop(name, None)
        _drop(config, _CONVENTION_KEYS)
        if not self._quantized and not scheme.kept_experts:
            return
        plain = [module_of(key) for key, tensor in self._tensors.items() if tensor.dim() > 1]
        # A reader may look a module up by transformers' name for it, and a tied head has no tensor.
        for name, module in self._skeleton.named_modules():
            stored_as = module_of(self._layers.stored_key(f"{name}.weight") or name)
            if isinstance(module, torch.nn.Linear) and stored_as not in self._quantized:
                plain.append(name)
        try:
            exported = export(self._quantized, plain, pruning.section("moe_sparsity_config").values)
        except ValueError as error:
            raise ValueError(
                f"{error}. Load the model without the dense_format, input_format or format that brings "
                "this about, and give it when you load what you saved."
            ) from error
        self._tensors |= exported.tensors
        config["quantization_config"] = exported.quantization_config
        if exported.modelopt_file is not None:
            self._files[MODELOPT_FILE] = exported.modelopt_file


def _is_converted(stored: StoredModule, layer: Linear | MoE) -> bool:
    """Plain weights take the model's type as they are read."""
    return layer.format != stored.kind and (isinstance(stored.kind, str) or layer.format not in PLAIN_DTYPES)


def _converted(stored: StoredModule, layer: Linear | MoE) -> StoredModule:
    """It is quantised where the layer is, and kept on the CPU."""
    weights = convert(stored.place, stored.weights, layer.format, layer.packed.device).to(CPU)
    return StoredModule(stored.place, weights, layer.input_format, None, stored.bias)


def _json_files(model: Any, source: Checkpoint, dtype: torch.dtype) -> JsonFiles:
    """The source's, with the settings that the model has otherwise. No code of the source's is copied."""
    stored, held = (
        each.get_text_config(decoder=True).to_dict() for each in (model_config(source), model.config)
    )
    changed = {
        key: value for key, value in held.items() if key not in _NOT_SETTINGS and value != stored.get(key)
    }
    config: dict[str, Any] = copy.deepcopy(source.config.values) | {"model_type": model_type(source.config)}
    _drop(config, ("auto_map", "transformers_weights", "torch_dtype"))
    (config.get("text_config") or config).update(changed)
    _set(config, dtype=dtype_name(dtype))
    files = {CONFIG_FILE: config}
    files |= {name: source.read_fields(name).values for name in _CONVENTION_FILES if source.has_file(name)}
    if model.can_generate():
        files[GENERATION_FILE] = json.loads(model.generation_config.to_json_string())
    return files


def _holders(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A model that also sees may have a setting in both."""
    return [config, *filter(None, [config.get("text_config")])]


def _set(config: dict[str, Any], **settings: Any) -> None:
    for holder in _holders(config):
        holder.update(settings)


def _drop(config: dict[str, Any], keys: tuple[str, ...]) -> None:
    for holder in _holders(config):
        for key in keys:
            holder.pop(key, None)
