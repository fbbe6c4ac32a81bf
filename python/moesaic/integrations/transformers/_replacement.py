"""Replaces a model's experts and linear layers by ours, around transformers' loading of all the rest.

Before that loading, those modules lose their weights, so transformers neither reads them nor finds room for
them. After it, our layers are built from the checkpoint, one at a time, where it placed those modules.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moesaic._calls.plan import supports
from moesaic._modules.linear import Linear
from moesaic._offloading.experts import OffloadedMoE
from moesaic._offloading.placement import Sizes
from moesaic._offloading.streaming import Order
from moesaic._weights.experts import PLAIN_DTYPES, decode
from moesaic.checkpoints.config import ExpertsConfig, find_family, read_routing
from moesaic.checkpoints.convert import as_finite, bytes_per_weight, copy_to
from moesaic.checkpoints.dense import Conversion, LinearArguments, build_linear, linear_arguments
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.loading import check_runnable
from moesaic.checkpoints.modules import StoredModule, check_shape, is_quantized, module_of, read_module
from moesaic.checkpoints.progress import progress_bar
from moesaic.checkpoints.schemes import read_scheme
from moesaic.integrations.transformers._experts import (
    activation_of,
    is_experts,
    sizes_of,
    top_k_of,
    why_not_ours,
)
from moesaic.integrations.transformers._llama4 import adapt_llama4
from moesaic.integrations.transformers._names import Names
from moesaic.integrations.transformers._probe import find_read
from moesaic.integrations.transformers._pruning import prune
from moesaic.integrations.transformers._routing import ROUTERS, adapt_router, fp32_keys, keep_fp32
from moesaic.integrations.transformers._skeleton import NotLoaded, find_towers

_PLACE = "moesaic_place"  # A buffer of one element, which transformers puts on the module's device.
_CPU = torch.device("cpu")
_ROUTERS = {*ROUTERS, "shared_expert_gate"}
_ALONE = "Load this model with transformers alone"


class Replacement:
    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        choices: Conversion,
        dtype: torch.dtype,
        device: torch.device | None = None,
        *,
        keeps_towers: bool = False,
    ) -> None:
        """`model` has no weights yet. Without a `device`, each layer goes where transformers puts it."""
        self.checkpoint, self._choices, self.dtype, self._device = checkpoint, choices, dtype, device
        self._scheme, self._family = read_scheme(checkpoint), find_family(checkpoint.config)
        towers = find_towers(model)
        self._dropped = [] if keeps_towers else towers
        self._reshape(model)
        inside = tuple(f"{tower}." for tower in towers)
        modules = {name: each for name, each in model.named_modules() if not f"{name}.".startswith(inside)}

        self._experts = dict(self._find_experts(modules))
        self.routing = (
            read_routing(checkpoint.config, self._family) if self._family and self._experts else None
        )
        head = model.get_output_embeddings()
        self._head = next((name for name, module in modules.items() if module is head), None)
        in_fp32 = list(model._get_dtype_plan(dtype))
        self._linears = [name for name, module in modules.items() if self._is_ours(name, module, in_fp32)]
        if not self._experts and not set(self._linears) - {self._head}:
            raise checkpoint.config.refusal("model_type", "that of a model built of torch.nn.Linear layers")
        if choices.format is not None:  # Before any weights are downloaded.
            for config in self._experts.values():
                check_runnable(config, choices.format, choices.input_format, device or _CPU)

        self._names = Names(model, checkpoint)
        self._layouts = {name: self._names.layout(name, modules[name]) for name in self._experts}
        self._stored_as = dict(self._find_stored_linears(model.all_tied_weights_keys))
        self._places: dict[torch.Tensor, str] = {}
        self._tied = set(model.all_tied_weights_keys)
        self._offloaded: list[str] = []
        self._pins = False

    def sizes(self) -> Sizes:
        """Without our padding."""
        experts = [round(self._experts_bytes(name)) for name in self._experts]
        state = self._names.state
        rest = sum(state[key].nbytes for key in state if not self._is_taken(key) and key not in self._tied)
        return Sizes(experts, rest + round(sum(map(self._linear_bytes, self._stored_as))))

    def offload(self, num_layers: int, *, pins: bool) -> None:
        """Has the experts of the last layers go to the host, once they are packed."""
        self._offloaded, self._pins = list(self._experts)[len(self._experts) - num_layers :], pins

    def expert_readers(self, device: torch.device = _CPU) -> dict[str, ExpertsReader]:
        return {name: self._reader(name, device) for name in self._experts}

    def stored_key(self, target: str) -> str | None:
        """Of the tensor that goes into this entry of the model's state as it is."""
        source = self._names.direct_source(target)
        return None if source is None else source.key

    def is_stacked_on_loading(self, name: str) -> bool:
        """Whether these experts are stored one by one, under names that transformers itself reads."""
        return any(".experts.0." in source.key for source in self._names.sources.get(f"{name}.down_proj", ()))

    def linear_shapes(self) -> dict[str, torch.Size]:
        """Of those that are stored as they are used."""
        return {name: self._names.state[f"{name}.weight"].shape for name in self._stored_as}

    def stored_linear(self, name: str) -> StoredModule:
        shape = self._names.state[f"{name}.weight"].shape
        return read_module(self.checkpoint, self._scheme, self._stored_as[name], shape)

    def linear_arguments(self, name: str, device: torch.device) -> LinearArguments:
        """Of one that is stored as it is used."""
        stored = self.stored_linear(name)
        stored = stored if f"{name}.bias" in self._names.state else stored._replace(bias=None)
        return linear_arguments(stored, *self._linear_formats(name, stored), device)

    def the_rest(self) -> dict[str, torch.Tensor]:
        """What transformers is to load. Tensors that the model has no place for are not even fetched."""
        state = {}
        for target, sources in self._names.sources.items():
            for key, plain_key, operations, _ in () if self._is_taken(target) else sources:
                if is_quantized(self.checkpoint, key):  # No layer of ours runs this one, so it is expanded.
                    weights = read_module(self.checkpoint, self._scheme, module_of(key), None).weights
                    state[plain_key] = as_finite(key, decode(weights), _CPU, self.dtype)
                else:
                    state[plain_key] = copy_to(self.checkpoint.tensor(key), _CPU)
                if not operations:
                    expected = self._names.state[target].shape
                    check_shape(self.checkpoint.place(key), state[plain_key].shape, expected)
        self.checkpoint.release()
        return state

    def take_out(self, model: Any) -> None:
        """The weights stay as attributes on the meta device, since the model's initialisers ask for them."""
        self._reshape(model)
        for name in (*self._experts, *self._stored_as):
            module = model.get_submodule(name)
            for key in list(module._parameters) if name in self._experts else ["weight"]:
                vars(module)[key] = None if (weight := module._parameters.pop(key)) is None else weight.data
            module.register_buffer(_PLACE, place := torch.empty(1, device="meta"), persistent=False)
            self._places[place] = name
            model.all_tied_weights_keys.pop(f"{name}.weight", None)
        taken = [rf"{re.escape(name)}\." for name in (*self._experts, *self._stored_as)]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *taken}

    def element_bytes(self, tensor: torch.Tensor) -> float:
        """The one element that marks a layer's place counts for about all that the layer will take."""
        if (name := self._places.get(tensor)) is None:
            return tensor.element_size()
        if name in self._experts:
            return self._experts_bytes(name)
        return self._linear_bytes(name)

    def _experts_bytes(self, name: str) -> float:
        """One matrix stands for them all, since a model has thousands."""
        reader = self._reader(name, _CPU)
        kind = self._choices.format or reader.first_stored().kind
        return reader.num_weights * bytes_per_weight(kind if isinstance(kind, str) else "bf16")

    def _linear_bytes(self, name: str) -> float:
        stored = self.stored_linear(name)
        return stored.weights.shape.numel() * bytes_per_weight(self._linear_formats(name, stored)[0])

    def put_in(self, model: Any) -> None:
        widened = self._restore_fp32(model)
        if self._device is not None:
            model.to(self._device)
        for name in self._experts:
            block = name.rpartition(".")[0]
            is_widened = any(key.startswith(f"{block}.") for key in widened)
            adapt_router(model.get_submodule(block), self.routing, is_widened)
        devices = {name: _device_of(model.get_submodule(name)) for name in (*self._linears, *self._experts)}
        read = self._find_read(model, devices)

        num_matrices = len(self._linears) + sum(each.num_matrices for each in self.expert_readers().values())
        with progress_bar(f"Loading {self.checkpoint.name}", num_matrices) as advance:
            for name in self._linears:
                if name not in read:
                    _swap(model, name, self._linear(name, model.get_submodule(name), devices[name]))
                elif name in self._stored_as:
                    self._give_back(name, model.get_submodule(name), devices[name])
                self.checkpoint.release()
                advance()
            for name in self._experts:
                _swap(model, name, self._moe(name, self._choices.input_format, devices[name], advance))
        if self._offloaded:
            Order(model.base_model, [model.get_submodule(name) for name in self._offloaded])
        keep_fp32(model)

    def _find_read(self, model: Any, devices: dict[str, torch.device]) -> set[str]:
        try:
            return find_read(model, devices)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self._family is not None:  # Its blocks still serve, as DeepSeek-V4's do in transformers 5.17.
                return set()
            raise ValueError(
                f"transformers cannot run {self.checkpoint.name} on text in {self.dtype}: {error!r}"
            ) from error

    def _reshape(self, model: Any) -> None:
        for name in self._dropped:
            model.set_submodule(name, NotLoaded())
        dropped = tuple(f"{name}." for name in self._dropped)
        for key in [key for key in model.all_tied_weights_keys if key.startswith(dropped)]:
            del model.all_tied_weights_keys[key]
        adapt_llama4(model)
        prune(model, self._scheme.kept_experts)

    def _find_experts(self, modules: dict[str, Any]) -> Iterator[tuple[str, ExpertsConfig]]:
        for name, module in modules.items():
            if not is_experts(module) and name.rpartition(".")[2] != "experts":
                continue
            reason = (
                why_not_ours(module) if is_experts(module) else "It lacks transformers' common interface."
            )
            if reason is not None:
                raise ValueError(
                    f"The experts of {self.checkpoint.name} are {type(module).__name__}, which moesaic "
                    f"cannot run. {reason} {_ALONE}."
                )
            num_experts, hidden, intermediate = sizes_of(module)
            top_k = min(top_k_of(module), num_experts)
            sizes = hidden, intermediate, num_experts, top_k
            yield name, ExpertsConfig(self._scheme, *sizes, activation_of(module), module.has_bias)

    def _is_ours(self, name: str, module: torch.nn.Module, in_fp32: list[str]) -> bool:
        """A subclass computes something else, and a router's choices should not move."""
        if type(module) is not torch.nn.Linear or _ROUTERS.intersection(name.split(".")):
            return False
        if module.weight.dtype != self.dtype or any(re.search(key, f"{name}.weight") for key in in_fp32):
            return False
        sizes = {"in_features": module.in_features, "out_features": module.out_features, "num_tokens": 1}
        return supports(format="bf16", gpu=self._device or _CPU, **sizes)[0]

    def _find_stored_linears(self, ties: dict[str, str]) -> Iterator[tuple[str, str]]:
        """The others are tied, or made of several tensors, so transformers loads them first."""
        for name in self._linears:
            if (source := self._names.direct_source(target := f"{name}.weight")) is None:
                continue
            is_tied = target in ties and not is_quantized(self.checkpoint, source.key)
            if not is_tied and target not in ties.values():
                yield name, module_of(source.key)

    def _is_taken(self, target: str) -> bool:
        name, _, key = target.rpartition(".")
        return name in self._experts or (name in self._stored_as and key == "weight")

    def _restore_fp32(self, model: Any) -> list[str]:
        """Returns the matrices that transformers had narrowed."""
        widened = []
        stored = {
            target: tensor
            for target in self._names.sources
            if not self._is_taken(target)
            and (source := self._names.direct_source(target))
            and (tensor := self.checkpoint.tensor(source.key)).dtype == torch.float32
        }
        has_fp32_logits = self._family is not None and self._family.has_fp32_logits
        for key in list(fp32_keys(model, list(self._experts), stored, has_fp32_logits)):
            tensor = model.get_parameter_or_buffer(key)
            widened += [key] if tensor.dim() == 2 and tensor.dtype != torch.float32 else []
            tensor.data = copy_to(stored[key], tensor.device) if key in stored else tensor.float()
        return widened

    def _reader(self, name: str, device: torch.device) -> ExpertsReader:
        return ExpertsReader(self.checkpoint, self._experts[name], [self._layouts[name]], device)

    def _moe(
        self, name: str, input_format: str | None, device: torch.device, advance: Callable[[], None]
    ) -> torch.nn.Module:
        reader = self._reader(name, device)
        format = self._choices.format or reader.stored_format(self.dtype)
        check_runnable(self._experts[name], format, input_format, device)
        moe = reader.moe(format, input_format, advance)
        return OffloadedMoE(moe, pins=self._pins) if name in self._offloaded else moe

    def _linear_formats(self, name: str, stored: StoredModule) -> tuple[str, str | None]:
        is_covered = not self._experts and name != self._head
        return self._choices.of_linear(stored, self.dtype, is_covered)

    def _linear(self, name: str, module: Any, device: torch.device) -> torch.nn.Module:
        if name in self._stored_as:
            stored = self.stored_linear(name)
            if stored.bias is None or module.bias is None:  # Otherwise the stored one, which may be FP32.
                stored = stored._replace(bias=module.bias)
        else:
            stored = StoredModule(f"{name} of {self.checkpoint.name}", module.weight, None, None, module.bias)
        format, input_format = self._linear_formats(name, stored)
        if name not in self._stored_as and format in PLAIN_DTYPES:
            return Linear(stored.weights, bias=stored.bias)  # It shares the tensor, so a tie holds.
        return build_linear(stored, format, input_format, device)

    def _give_back(self, name: str, module: torch.nn.Module, device: torch.device) -> None:
        stored = self.stored_linear(name)
        del module.weight, module._buffers[_PLACE]
        module.weight = torch.nn.Parameter(
            as_finite(stored.place, decode(stored.weights), device, self.dtype)
        )


def _device_of(module: Any) -> torch.device:
    device: torch.device = (getattr(module, _PLACE) if hasattr(module, _PLACE) else module.weight).device
    return device


def _swap(model: Any, name: str, layer: torch.nn.Module) -> None:
    """Over several devices, accelerate's hook brings a module its inputs."""
    if (hook := getattr(model.get_submodule(name), "_hf_hook", None)) is not None:
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(layer, hook)
    model.set_submodule(name, layer)
