"""Which layers of a checkpoint the plugin would take, on one device and with no options. It needs no vLLM."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from moesaic._calls.plan import supports
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import token_dtype
from moesaic.checkpoints.config import ExpertsConfig
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.integers import StoredIntegers
from moesaic.checkpoints.loading import check_runnable
from moesaic.checkpoints.modules import StoredModule
from moesaic.checkpoints.schemes import Formats, read_scheme
from moesaic.checkpoints.survey import Item
from moesaic.integrations.core import objections
from moesaic.integrations.core.conventions import is_read
from moesaic.integrations.vllm._objections import layout_objection, model_objection
from moesaic.integrations.vllm._releases import ENGINE
from moesaic.integrations.vllm._sources import EXPERT_SOURCES, LINEAR_SOURCES, MODELOPT_MIXED, Source

# The architectures that vLLM has outside its usual models, up to the "For" in their names.
_FUSED_BY_HAND = {
    "beam": "Beam",
    "deepseek_v32": "DeepseekV32 GlmMoeDsa",
    "deepseek_v4": "DeepseekV4",
    "deepseek_v41": "DeepseekV41",
    "dots3_note": "Dots3Note",
    "ergo": "Ergo",
    "flint": "Flint",
    "glm5next": "Glm5Next",
    "hy_v4": "HYV4 HYV4VL",
    "hy_v4_flash": "HYV4Flash HYV4FlashVL",
    "inkling": "Inkling",
    "inkling2": "Inkling2 Inkling2Loop",
    "kimi_k3": "KimiK3 KimiK31 KimiLinear",
    "minicpm5_moe": "MiniCPM5MoE",
    "minimax_m3": "MiniMaxM3Sparse",
    "mistral": "MistralLarge4",
    "muse_spark": "MuseSpark",
    "nemotron_shortcut": "Nemotron4",
    "qwen4_exp": "Qwen4Exp Qwen4Moe",
    "step5": "Step5",
    "zaya": "Zaya",
}
_MODULES = {
    **{
        name: f"vllm.models.{package}." for package, names in _FUSED_BY_HAND.items() for name in names.split()
    },
    "K2Horizon": "vllm.model_executor.models.k2_horizon",
}


class Verdict(NamedTuple):
    """On layers that are alike."""

    kind: str  # "experts" or "linear".
    format: str
    objection: str | None  # Why they would be left to vLLM.


def forecast(checkpoint: Checkpoint, items: Iterable[Item], gpu: str) -> list[Verdict]:
    """For the routed experts, and the projections of attention and MLPs. `gpu` is that of `plan`."""
    judge = _Judge(checkpoint, gpu)
    verdicts = (
        judge(item, item.stored)
        for item in items
        if item.stored and (item.experts or item.module.rpartition(".")[2] in objections.PROJECTIONS)
    )
    return list(dict.fromkeys(verdicts))


def architecture_objection(kind: str, architecture: str) -> str | None:
    module = _MODULES.get(architecture.rpartition("For")[0])
    return model_objection(kind, architecture, [module] if module else [])


class _Judge:
    def __init__(self, checkpoint: Checkpoint, gpu: str) -> None:
        scheme = read_scheme(checkpoint)
        is_mixed = scheme.method == "modelopt" and bool(scheme.by_name)
        self._method, self._conventions = scheme.method, (None, scheme.method, *[MODELOPT_MIXED] * is_mixed)
        self._architecture = next(iter(checkpoint.config.names("architectures")), "")
        self._gpu, self._generation = gpu, objections.generation_of(gpu)
        self._supports = cache(supports)

    def __call__(self, item: Item, stored: StoredModule) -> Verdict:
        kind = "experts" if item.experts else "linear"
        objection = (
            objections.why_gpu_is_slower(ENGINE, self._generation)
            or architecture_objection(kind, self._architecture)
            or self._layer_objection(item, stored)
        )
        return Verdict(kind, item.group.format, objection)

    def _layer_objection(self, item: Item, stored: StoredModule) -> str | None:
        # vLLM runs a model that is stored in FP32 in 16 bits.
        format = stored.kind if isinstance(stored.kind, str) else PLAIN_FORMATS.get(stored.kind, "bf16")
        formats = Formats(format, stored.input_format)
        if isinstance(stored.weights, StoredIntegers) and not is_read(stored.weights._integers):
            return f"the plugin does not read {format} that is unpacked, or whose inputs are reordered"
        sources = EXPERT_SOURCES if item.experts else LINEAR_SOURCES
        source_name = next((name for name, source in sources.items() if self._loads(source, formats)), None)
        if source_name is None:
            return f"the plugin does not read {formats} from {self._method} checkpoints"
        if item.experts:
            return self._experts_objection(item.experts, format, source_name)
        return self._linear_objection(stored, format)

    def _loads(self, source: Source, formats: Formats) -> bool:
        has_inputs = source.input_formats is None or formats.inputs in source.input_formats
        return has_inputs and any(
            formats.weights in source.formats.get(each, ()) for each in self._conventions
        )

    def _experts_objection(self, config: ExpertsConfig, format: str, source_name: str) -> str | None:
        is_gpt_oss = config.has_biases and config.activation.kind == "swiglu_oai"
        slower = objections.why_experts_are_slower(ENGINE, self._generation, format)
        if objection := layout_objection(source_name, config.has_biases, is_gpt_oss) or slower:
            return objection
        try:
            check_runnable(config, format, None, self._gpu)
        except ValueError as error:
            return str(error)
        return objections.cut_objection(format, config.intermediate)

    def _linear_objection(self, stored: StoredModule, format: str) -> str | None:
        has_bias = stored.bias is not None
        if slower := objections.why_linear_is_slower(ENGINE, self._generation, format, has_bias=has_bias):
            return slower
        out_features, in_features = stored.weights.shape
        return self._supports(
            format=format,
            dtype=token_dtype(format),
            in_features=in_features,
            out_features=out_features,
            num_tokens=1,
            gpu=self._gpu,
        )[1]
