"""What vLLM's options, and its code for a model, decide for all of that model's layers."""

from dataclasses import dataclass
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

from moesaic.integrations.core.engine import Engine
from moesaic.integrations.vllm._objections import model_objection

# These fill the parameters from a checkpoint. The others restore tensors in the layout of vLLM's kernels.
_LOADERS = ("DefaultModelLoader", "DummyModelLoader", "RunaiModelStreamerLoader")


@dataclass(frozen=True)
class VllmEngine(Engine):
    config: Any  # A VllmConfig.
    model_config: Any  # That of the draft model, while that is loaded.
    loader: str

    @property
    def platform(self) -> str:
        return "cuda" if current_platform.is_cuda() else str(current_platform.device_name)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model_config.dtype
        return dtype

    @property
    def max_tokens(self) -> int:
        return int(self.config.scheduler_config.max_num_batched_tokens)

    @property
    def has_dummy_weights(self) -> bool:
        return self.loader == "DummyModelLoader"

    @property
    def is_draft(self) -> bool:
        return self.model_config is getattr(self.config.speculative_config, "draft_model_config", None)

    @property
    def is_batch_invariant(self) -> bool:
        return bool(vllm.envs.VLLM_BATCH_INVARIANT)

    @property
    def prefers_latency(self) -> bool:
        return bool(self.config.performance_mode == "interactivity")

    def own_objection(self, kind: str) -> str | None:
        return self._option_objection(kind) or self._model_objection(kind)

    def _option_objection(self, kind: str) -> str | None:
        config = self.config
        offload, parallel = config.offload_config, config.parallel_config
        flag = "moe" if kind == "experts" else "linear"
        backend = getattr(config.kernel_config, f"{flag}_backend")
        online = getattr(config.quant_config, "online_quantization_config", None)
        # Otherwise vLLM only prefers it, and _hooks.py has the model reload layer by layer.
        needs_direct_reload = direct_reload_enabled() and (
            vllm.envs.VLLM_RELOAD_MODE == "direct" or config.weight_transfer_config is not None
        )
        objections = {
            f"--{flag}-backend asks for {backend}": backend != "auto",
            f"{self.loader} does not load a plain checkpoint": self.loader not in _LOADERS,
            "vLLM quantises this model as it loads": online is not None,
            "--monokernel decodes from the weights themselves": config.kernel_config.monokernel,
            "LoRA is on": config.lora_config is not None,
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
