"""Builds a whole model in two passes.

transformers first loads what stays its own: embeddings, norms, routers. For every matrix that will be ours it
is given a stand-in, which takes no memory. Our layers then replace those modules, one at a time.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import transformers

from moesaic._experts import PLAIN_DTYPES, decode
from moesaic._linear import Linear
from moesaic._native import resolve_device
from moesaic._plan import plan, supports
from moesaic.checkpoints.config import ModelConfig, has_experts, read_config, text_fields
from moesaic.checkpoints.convert import as_finite
from moesaic.checkpoints.dense import beside_experts, build_linear, check_dense_format, linear_format
from moesaic.checkpoints.experts import ExpertsReader
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.inputs import AUTO
from moesaic.checkpoints.loading import check_runnable
from moesaic.checkpoints.modules import StoredModule, check_shape, read_module
from moesaic.checkpoints.progress import progress_bar
from moesaic.checkpoints.schemes import read_scheme
from moesaic.integrations.transformers._routing import ROUTERS, adapt_router, fp32_keys, keep_fp32
from moesaic.integrations.transformers._skeleton import Skeleton, generation_config

_ROUTERS = (*ROUTERS, "shared_expert_gate")
_LAYER_IDX = re.compile(r"\.layers\.(\d+)\.")
_EXPERT_KEY = re.compile(r"\.experts\.")


def load_model(
    name: str | os.PathLike[str],
    format: str | None,
    dense_format: str | None,
    input_format: str | None,
    device: torch.device | str | None,
    revision: str | None,
) -> Any:
    device = resolve_device("cpu" if device is None else device)
    check_dense_format(dense_format)
    checkpoint = Checkpoint(name, revision)
    config = read_config(checkpoint) if has_experts(checkpoint.config) else None
    choices = _Choices(format, dense_format, input_format, _model_dtype(checkpoint, format), device)
    choices.check(config)

    loader = _Loader(checkpoint, config, choices)
    model = loader.load_the_rest()
    with progress_bar(f"Loading {checkpoint.name}", loader.num_matrices) as advance:
        loader.add_linears(model, advance)
        loader.add_experts(model, advance)
    model.config.name_or_path = model.name_or_path = checkpoint.name
    model.save_pretrained = _refuse_to_save
    keep_fp32(model)
    model.eval().requires_grad_(False)
    if config is None:
        _check_runs(model, checkpoint)
    return model


def _check_runs(model: Any, checkpoint: Checkpoint) -> None:
    """The families with experts are known to call their linear layers. Other models may reach into them."""
    try:
        model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    except (AttributeError, TypeError) as error:
        raise checkpoint.config.refusal(
            "model_type",
            f"that of a model which only calls its linear layers, and does not read their weights ({error}). "
            "Load this one with transformers",
        ) from error


@dataclass(frozen=True)
class _Choices:
    format: str | None
    dense_format: str | None
    input_format: str | None
    dtype: torch.dtype  # Of the tokens, and of all that is not quantised.
    device: torch.device

    def check(self, config: ModelConfig | None) -> None:
        """Refuses what it can before any weights are downloaded."""
        if self.format is not None and config is not None:
            check_runnable(config, self.format, self.input_format, self.device)
        elif self.format is not None:
            named = None if self.input_format == AUTO else self.input_format
            sizes: dict[str, Any] = {"in_features": 128, "out_features": 128, "num_tokens": 1}
            plan(format=self.format, input_format=named, dtype=self.dtype, gpu=self.device, **sizes)


class _Loader:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig | None, choices: _Choices) -> None:
        self._checkpoint, self._config, self._choices = checkpoint, config, choices
        self._scheme = read_scheme(checkpoint)
        self._skeleton = Skeleton(checkpoint, choices.dtype)
        modules = dict(self._skeleton.model.named_modules())
        self._experts = [name for name, module in modules.items() if hasattr(module, "is_concatenated")]
        if bool(self._experts) != (config is not None):
            raise checkpoint.config.refusal(
                "model_type",
                "that of a dense model, or of a family whose experts moesaic can load. For another, "
                'give transformers experts_implementation="moesaic"',
            )
        head = self._skeleton.model.get_output_embeddings()
        self._head = next((name for name, module in modules.items() if module is head), None)
        self._linears = {name: module for name, module in modules.items() if self._is_ours(name, module)}
        self._stored_as: dict[str, str] = {}  # The checkpoint's name for each that was given a stand-in.
        if config is None and not self._linears.keys() - {self._head}:
            raise checkpoint.config.refusal("model_type", "that of a model built of torch.nn.Linear layers")

    @property
    def num_matrices(self) -> int:
        return len(self._linears) + sum(self._reader(name).num_matrices for name in self._experts)

    def load_the_rest(self) -> Any:
        """The model on its device, without the modules that will be ours."""
        skeleton, state = self._skeleton, self._state()
        generation = generation_config(self._checkpoint)
        with _no_progress_bar():
            model, report = type(skeleton.model).from_pretrained(
                None,
                config=skeleton.model.config,
                state_dict=state,
                dtype=self._choices.dtype,
                generation_config=generation,
                output_loading_info=True,
            )
        if report["missing_keys"]:
            raise self._checkpoint.missing(min(report["missing_keys"]))
        in_fp32 = {
            skeleton.target_of(key)[0]: each for key, each in state.items() if each.dtype == torch.float32
        }
        has_fp32_logits = self._config is not None and self._config.family.has_fp32_logits
        for key in list(fp32_keys(model, self._experts, in_fp32, has_fp32_logits)):
            tensor = model.get_parameter_or_buffer(key)
            tensor.data = in_fp32.get(key, tensor).float()
        for name in self._experts:
            model.set_submodule(name, torch.nn.Identity())
        for name in self._stored_as:
            model.get_submodule(name).weight = None
        self._checkpoint.release()
        return model.to(self._choices.device)

    def add_linears(self, model: Any, advance: Callable[[], None]) -> None:
        for name, empty in self._linears.items():
            module = model.get_submodule(name)
            if name in self._stored_as:
                stored = read_module(
                    self._checkpoint, self._scheme, self._stored_as[name], empty.weight.shape
                )
            else:  # It is tied to the embeddings, or transformers made it of several tensors.
                stored = StoredModule(f"{name} of {self._checkpoint.name}", module.weight, None, None, None)
            model.set_submodule(name, self._linear(name, stored._replace(bias=module.bias)))
            self._checkpoint.release()
            advance()

    def add_experts(self, model: Any, advance: Callable[[], None]) -> None:
        choices = self._choices
        for name in self._experts:
            reader = self._reader(name)
            format = choices.format or reader.stored_format(choices.dtype)
            assert self._config is not None
            check_runnable(self._config, format, choices.input_format, choices.device)
            model.set_submodule(name, reader.moe(format, choices.input_format, advance))
            adapt_router(model.get_submodule(name.rpartition(".")[0]), self._config.routing)

    def _is_ours(self, name: str, module: torch.nn.Module) -> bool:
        """A subclass computes something else, and a router's choices should not move."""
        if type(module) is not torch.nn.Linear or name.rpartition(".")[2] in _ROUTERS:
            return False
        sizes = {"in_features": module.in_features, "out_features": module.out_features, "num_tokens": 1}
        return supports(format="bf16", gpu=self._choices.device, **sizes)[0]

    def _reader(self, name: str) -> ExpertsReader:
        assert self._config is not None
        (layer_idx,) = _LAYER_IDX.findall(name)
        return ExpertsReader(self._checkpoint, self._config, int(layer_idx), self._choices.device)

    def _state(self) -> dict[str, torch.Tensor]:
        """Tensors that the model has no place for, such as a vision tower's, are not even fetched."""
        skeleton, state = self._skeleton, {}
        for name in self._experts:
            for key, empty in skeleton.model.get_submodule(name).state_dict(prefix=f"{name}.").items():
                state[key] = _stand_in(empty)
        stand_ins = set(state)

        for stored_key in self._checkpoint.shard_names:
            key = stored_key.removesuffix("_packed")
            target, is_direct = (None, False) if _EXPERT_KEY.search(key) else skeleton.target_of(key)
            if target is None or target in stand_ins:
                continue
            name, module = target.removesuffix(".weight"), key.removesuffix(".weight")
            is_tied = target in skeleton.model.all_tied_weights_keys and self._is_plain(stored_key)
            if is_direct and name in self._linears and not is_tied:
                self._stored_as[name] = module
                state[key] = _stand_in(skeleton.state[target])
                continue
            if self._is_plain(stored_key):
                state[key] = self._checkpoint.tensor(stored_key).clone()  # Off the file.
            else:  # No layer of ours runs this one, so it is expanded.
                weights = read_module(self._checkpoint, self._scheme, module, None).weights
                state[key] = as_finite(key, decode(weights), torch.device("cpu"), self._choices.dtype)
            if is_direct:
                check_shape(
                    self._checkpoint.place(stored_key), state[key].shape, skeleton.state[target].shape
                )
        return state

    def _is_plain(self, key: str) -> bool:
        dtype = self._checkpoint.tensor(key).dtype
        return dtype.itemsize > 1 or dtype == torch.bool

    def _linear(self, name: str, stored: StoredModule) -> Linear:
        choices = self._choices
        format = linear_format(stored, choices.dense_format, choices.dtype)
        input_format = beside_experts(stored, choices.input_format)
        if self._config is None and name != self._head:  # Without experts, `format` is meant for these.
            input_format = choices.input_format
            if choices.format is not None:
                format = (choices.format in PLAIN_DTYPES and choices.dense_format) or choices.format
        if name not in self._stored_as and format in PLAIN_DTYPES:
            return Linear(stored.weights, bias=stored.bias)  # It shares the tensor, so a tie holds.
        return build_linear(stored, format, input_format, choices.device)


def _model_dtype(checkpoint: Checkpoint, format: str | None) -> torch.dtype:
    if format is not None:
        return PLAIN_DTYPES.get(format, torch.bfloat16)
    holders = checkpoint.config, text_fields(checkpoint.config)
    names = {fields.name(key) for fields in holders for key in ("dtype", "torch_dtype")}
    return torch.float16 if "float16" in names else torch.bfloat16


def _stand_in(empty: torch.Tensor) -> torch.Tensor:
    """Of NaN, so that one that were left in the model could not pass for weights."""
    return torch.full((), torch.nan, dtype=empty.dtype, device="cpu").expand(empty.shape)


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    logging: Any = transformers.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "This model's weights are packed for moesaic's layers, which is no format to store. "
        "Keep the checkpoint that it was loaded from."
    )
