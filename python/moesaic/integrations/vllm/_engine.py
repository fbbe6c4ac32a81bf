"""The engine that a model is being loaded for, and what that decides for all of its layers."""

from dataclasses import dataclass
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

from moesaic._config import PLAIN_FORMATS
from moesaic._experts import STORED_SCALE_FORMATS
from moesaic._native import DeviceSpec, lib, why_no_gpu
from moesaic._plan import name_or_index, supports
from moesaic.checkpoints.inputs import has_tensor_cores
from moesaic.integrations.vllm._objections import model_objection, why_gpu_is_slower
from moesaic.integrations.vllm._schemes import Scheme
from moesaic.integrations.vllm._settings import Settings

# These fill the parameters from a checkpoint. The others restore tensors in the layout of vLLM's kernels.
_LOADERS = ("DefaultModelLoader", "DummyModelLoader", "RunaiModelStreamerLoader")


@dataclass(frozen=True)
class Engine:
    settings: Settings
    config: Any  # A VllmConfig.
    model_config: Any  # That of the draft model, while that is loaded.
    loader: str

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if current_platform.is_cuda() else "cpu")

    @property
    def gpu(self) -> torch.device | str:
        """What layers are planned for."""
        return self.device

    @property
    def generation(self) -> int:
        """The major compute capability. On a CPU, 0."""
        return DeviceSpec(*lib.device_spec(name_or_index(self.gpu))).architecture // 10

    @property
    def has_dummy_weights(self) -> bool:
        return self.loader == "DummyModelLoader"

    @property
    def is_draft(self) -> bool:
        return self.model_config is getattr(self.config.speculative_config, "draft_model_config", None)

    def is_supported(self, kind: str) -> tuple[bool, str | None]:
        """Whether any layer of this kind, "experts" or "linear", can be ours. If not, the reason."""
        reason = self._device_objection() or self._option_objection(kind) or self._model_objection(kind)
        return reason is None, reason

    def slower(self, reason: str) -> str | None:
        """An objection that the user can overrule."""
        if self.settings.even_if_slower:
            return None
        return f"{reason}. MOESAIC_VLLM_EVEN_IF_SLOWER=1 overrules this"

    def input_format(self, scheme: Scheme) -> str | None:
        """A format that the user names goes to the layers that can take it, and "auto" to the rest."""
        wanted = self.settings.input_format
        if wanted == "none":
            return None
        if wanted == "checkpoint":
            return scheme.input_format
        if self.settings.names_input_format and _can_take(scheme, wanted):
            return wanted
        return scheme.input_format if has_tensor_cores(scheme.format, scheme.input_format, self.gpu) else None

    def _device_objection(self) -> str | None:
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            return f"the platform is {current_platform.device_name}, but must be CUDA or the CPU"
        if current_platform.is_cuda() and (reason := why_no_gpu()):
            return reason
        if reason := why_gpu_is_slower(self.generation):
            return self.slower(reason)
        return None

    def _option_objection(self, kind: str) -> str | None:
        config, dtype = self.config, self.model_config.dtype
        offload, parallel = config.offload_config, config.parallel_config
        flag = "moe" if kind == "experts" else "linear"
        backend = getattr(config.kernel_config, f"{flag}_backend")
        online = getattr(config.quant_config, "online_quantization_config", None)
        # Otherwise vLLM only prefers it, and _hooks.py has the model reload layer by layer.
        needs_direct_reload = direct_reload_enabled() and (
            vllm.envs.VLLM_RELOAD_MODE == "direct" or config.weight_transfer_config is not None
        )
        objections = {
            f"the model runs in {dtype}, but tokens must be bfloat16 or float16": dtype not in PLAIN_FORMATS,
            f"--{flag}-backend asks for {backend}": backend != "auto",
            f"{self.loader} does not load a plain checkpoint": self.loader not in _LOADERS,
            "vLLM quantises this model as it loads": online is not None,
            "LoRA is on": config.lora_config is not None,
            "VLLM_BATCH_INVARIANT is set, and our bits depend on the batch": vllm.envs.VLLM_BATCH_INVARIANT,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "elastic expert parallelism is on": parallel.enable_elastic_ep,
            "fault tolerance is on": parallel.enable_fault_tolerance,
            "direct reloading needs the tensors that we release. Set VLLM_RELOAD_MODE=layerwise": (
                needs_direct_reload
            ),
        }
        return next((reason for reason, holds in objections.items() if holds), None)

    def _model_objection(self, kind: str) -> str | None:
        model_class, architecture = get_model_architecture(self.model_config)
        modules = [base.__module__ for base in model_class.__mro__ if issubclass(base, torch.nn.Module)]
        return model_objection(kind, architecture, modules)


def _can_take(scheme: Scheme, input_format: str) -> bool:
    if input_format in STORED_SCALE_FORMATS and input_format != scheme.input_format:
        return False  # Nothing has calibrated its scales.
    shape = {"in_features": 128, "out_features": 128, "num_tokens": 1}
    return supports(format=scheme.format, input_format=input_format, gpu="cpu", **shape)[0]
