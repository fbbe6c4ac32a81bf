"""The expert layer, as `b12x_fused_moe` and as `B12xMoEWrapper`."""

import math
import reprlib
from typing import Any, NamedTuple

import torch

from moesaic._calls.plan import plan
from moesaic._native import resolve_device
from moesaic._settings.activation import Activation
from moesaic._settings.arguments import as_flag, as_integer, as_real
from moesaic._weights.quantized import FLOATING_DTYPES, cut_multiple
from moesaic.compat.flashinfer import _checks, _layouts
from moesaic.compat.flashinfer._cache import converted, outside_compiler
from moesaic.compat.flashinfer._checks import as_choice, as_global_scale, check_shape, check_tensor
from moesaic.compat.flashinfer._header import GemmScales
from moesaic.compat.flashinfer._weights import ExpertOptions, Experts

ACTIVATIONS = {
    "silu": "swiglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai_uninterleave": "swiglu_oai",
    "relu2": "relu2",
}
_PRECISIONS = {"fp4": "nvfp4", "nvfp4": "nvfp4", "w4a4": "nvfp4", "bf16": "w4a16", "w4a16": "w4a16"}
_QUANT_MODES = {**_PRECISIONS, "mxfp4": "mxfp4"}
_FORMATS = {"nvfp4": ("nvfp4", "nvfp4"), "mxfp4": ("mxfp4", "mxfp4"), "w4a16": ("nvfp4", None)}
_SOURCE_FORMATS = ("modelopt", "compressed_tensors")
_ID_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
_SWIGLU_ALPHA, _SWIGLU_BETA = 1.702, 1.0


@outside_compiler
def b12x_fused_moe(
    x: torch.Tensor,
    w1_weight: torch.Tensor,
    w1_weight_sf: torch.Tensor,
    w2_weight: torch.Tensor,
    w2_weight_sf: torch.Tensor,
    token_selected_experts: torch.Tensor,
    token_final_scales: torch.Tensor,
    num_experts: int,
    top_k: int,
    *,
    w1_alpha: torch.Tensor,
    w2_alpha: torch.Tensor,
    fc2_input_scale: torch.Tensor | None = None,
    input_global_scale: torch.Tensor | None = None,
    num_local_experts: int | None = None,
    expert_map: torch.Tensor | None = None,
    output: torch.Tensor | None = None,
    output_dtype: torch.dtype = torch.bfloat16,
    activation: str = "silu",
    swiglu_alpha: float = _SWIGLU_ALPHA,
    swiglu_beta: float = _SWIGLU_BETA,
    swiglu_limit: float | None = None,
    activation_precision: str = "fp4",
    quant_mode: str | None = None,
    source_format: str = "modelopt",
) -> torch.Tensor:
    """For each token of bfloat16 [T, H], the weighted sum of its experts' outputs.

    Args:
        w1_weight: FP4 codes [E, 2 I, H / 2], up's rows and then gate's. For relu2, [E, I, H / 2].
        w2_weight: FP4 codes [E, H, I / 2].
        w1_weight_sf, w2_weight_sf: Their block scales, from `convert_sf_to_mma_layout`.
        w1_alpha: What multiplies w1. In nvfp4 mode without `input_global_scale`, it is that scale instead.
        w2_alpha: What multiplies w2. In nvfp4 mode it includes `fc2_input_scale`.
        input_global_scale, fc2_input_scale: In nvfp4 mode, what each GEMM's input is divided by.
        num_local_experts: E, if the weights and their scales are only a share of the `num_experts`.
        expert_map: int32 [num_experts]: each id's place in the weights, or -1 for an expert held elsewhere.
        quant_mode: "nvfp4", "mxfp4" or "w4a16". The default follows `activation_precision`.
        source_format: With "compressed_tensors", for w4a16 alone, the alphas divide.
    """
    _check_layer(top_k, output_dtype)
    num_held = _count_held_experts(num_experts, num_local_experts, expert_map)
    mode = _Mode.parse(activation_precision, quant_mode, source_format)
    our_activation = _activation(activation, swiglu_alpha, swiglu_beta, swiglu_limit)
    return _run(
        _Layer(num_held, expert_map, top_k, mode, our_activation),
        x,
        _Weights(w1_weight, w1_weight_sf, w2_weight, w2_weight_sf),
        (token_selected_experts, token_final_scales),
        _Scales(w1_alpha, w2_alpha, fc2_input_scale, input_global_scale),
        output,
    )


class B12xMoEWrapper:
    """`b12x_fused_moe` with its options fixed. One wrapper may serve the weights of many layers.

    With `use_cuda_graph`, `run` returns a view of one buffer of `max_num_tokens` rows on `device`, which the
    next call overwrites. `shared_output` is that buffer, if it is given. `expert_map` is copied.
    """

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        use_cuda_graph: bool = False,
        max_num_tokens: int = 4096,
        num_local_experts: int | None = None,
        expert_map: torch.Tensor | None = None,
        output_dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int = "cuda",
        activation: str = "silu",
        swiglu_alpha: float = _SWIGLU_ALPHA,
        swiglu_beta: float = _SWIGLU_BETA,
        swiglu_limit: float | None = None,
        activation_precision: str = "fp4",
        quant_mode: str | None = None,
        source_format: str = "modelopt",
        shared_static_workspace: object = None,
        shared_dynamic_workspace: object = None,
        shared_output: torch.Tensor | None = None,
    ) -> None:
        _checks.refuse_given(
            "all wrappers share one workspace already. Leave it out",
            shared_static_workspace=shared_static_workspace,
            shared_dynamic_workspace=shared_dynamic_workspace,
        )
        _check_layer(top_k, output_dtype)
        num_held = _count_held_experts(num_experts, num_local_experts, expert_map)
        if expert_map is not None:
            _check_map_values(expert_map, num_held)
            expert_map = expert_map.clone()
        mode = _Mode.parse(activation_precision, quant_mode, source_format)
        our_activation = _activation(activation, swiglu_alpha, swiglu_beta, swiglu_limit)
        self._layer = _Layer(
            num_held, expert_map, top_k, mode, our_activation, (hidden_size, intermediate_size)
        )
        plan(  # For its refusals, which are the same on every device.
            format=mode.format,
            input_format=mode.input_format,
            activation=our_activation,
            hidden=hidden_size,
            intermediate=intermediate_size,
            num_experts=num_held,
            top_k=top_k,
            num_tokens=max_num_tokens,
            gpu=torch.device("cpu"),
        )
        self.num_experts, self.num_local_experts, self.top_k = num_experts, num_held, top_k
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.use_cuda_graph, self.max_num_tokens = as_flag("use_cuda_graph", use_cuda_graph), max_num_tokens
        self.activation, self.quant_mode = activation, mode.name
        self._output = None
        if shared_output is not None:
            self._output = self._rows_of(shared_output, device)
        elif use_cuda_graph:
            self._output = torch.empty(
                max_num_tokens, hidden_size, dtype=output_dtype, device=resolve_device(device)
            )

    def _rows_of(self, shared_output: torch.Tensor, device: torch.device | str | int) -> torch.Tensor:
        if not self.use_cuda_graph:
            raise ValueError("shared_output is given, but needs use_cuda_graph=True. Pass that too.")
        check_tensor("shared_output", shared_output, (torch.bfloat16,), resolve_device(device))
        _checks.check_axes("shared_output", shared_output, "T", "H")
        rows = shared_output[: self.max_num_tokens]
        if rows.shape != (self.max_num_tokens, self.hidden_size):
            raise ValueError(
                f"shared_output has shape {list(shared_output.shape)}, but must be "
                f"[{self.max_num_tokens} or more, {self.hidden_size}]: max_num_tokens and hidden_size."
            )
        return rows

    @outside_compiler
    def run(
        self,
        x: torch.Tensor,
        w1_weight: torch.Tensor,
        w1_weight_sf: torch.Tensor,
        w2_weight: torch.Tensor,
        w2_weight_sf: torch.Tensor,
        token_selected_experts: torch.Tensor,
        token_final_scales: torch.Tensor,
        *,
        w1_alpha: torch.Tensor,
        w2_alpha: torch.Tensor,
        fc2_input_scale: torch.Tensor | None = None,
        input_global_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The arguments are those of `b12x_fused_moe`."""
        output = self._output
        if output is not None:
            _check_tokens(x)
            if len(x) > len(output):
                raise ValueError(
                    f"x has {len(x)} tokens, but max_num_tokens is {len(output)}. "
                    "Raise that, or split the batch."
                )
            output = output[: len(x)]
        return _run(
            self._layer,
            x,
            _Weights(w1_weight, w1_weight_sf, w2_weight, w2_weight_sf),
            (token_selected_experts, token_final_scales),
            _Scales(w1_alpha, w2_alpha, fc2_input_scale, input_global_scale),
            output,
        )


class _Mode(NamedTuple):
    name: str
    format: str
    input_format: str | None
    do_alphas_divide: bool

    @classmethod
    def parse(cls, activation_precision: Any, quant_mode: Any, source_format: Any) -> "_Mode":
        if quant_mode is None:
            name = _PRECISIONS[as_choice("activation_precision", activation_precision, _PRECISIONS)]
        else:
            name = _QUANT_MODES[as_choice("quant_mode", quant_mode, _QUANT_MODES)]
        do_alphas_divide = as_choice("source_format", source_format, _SOURCE_FORMATS) == "compressed_tensors"
        if do_alphas_divide and name != "w4a16":
            raise ValueError(
                f"source_format is {source_format!r}, which needs quant_mode='w4a16', not {name!r}. "
                "Pass the reciprocals of its global scales, as 'modelopt'."
            )
        return cls(name, *_FORMATS[name], do_alphas_divide)


class _Layer(NamedTuple):
    num_experts: int  # Those held here.
    expert_map: torch.Tensor | None
    top_k: int
    mode: _Mode
    activation: Activation
    sizes: tuple[int, int] | None = None  # Hidden and intermediate. A function takes them from its tensors.


class _Weights(NamedTuple):
    w1_weight: torch.Tensor
    w1_weight_sf: torch.Tensor
    w2_weight: torch.Tensor
    w2_weight_sf: torch.Tensor

    def check(self, layer: _Layer, x: torch.Tensor) -> None:
        for name, tensor in self._asdict().items():
            dtypes = _checks.SCALE_DTYPES if name.endswith("_sf") else _checks.CODE_DTYPES
            check_tensor(name, tensor, dtypes, x.device)
        _checks.check_axes("w2_weight", self.w2_weight, "E", "H", "I / 2")
        hidden, intermediate = layer.sizes or (x.shape[1], 2 * self.w2_weight.shape[2])
        w1_rows = intermediate * (1 if layer.activation.kind == "relu2" else 2)
        for name, codes, scales, num_rows, k in (
            ("w2_weight", self.w2_weight, self.w2_weight_sf, hidden, intermediate),
            ("w1_weight", self.w1_weight, self.w1_weight_sf, w1_rows, hidden),
        ):
            _checks.check_whole_blocks(name, k, layer.mode.format)
            check_shape(
                name, codes, (layer.num_experts, num_rows, k // 2), "experts, rows, and pairs of codes"
            )
            shape = _layouts.mma_shape(layer.num_experts, num_rows, k // cut_multiple(layer.mode.format))
            check_shape(f"{name}_sf", scales, shape, "the view that convert_sf_to_mma_layout gives")


class _Scales(NamedTuple):
    w1_alpha: torch.Tensor
    w2_alpha: torch.Tensor
    fc2_input_scale: torch.Tensor | None
    input_global_scale: torch.Tensor | None

    def in_use(self, layer: _Layer, device: torch.device) -> dict[str, torch.Tensor]:
        """By name. As in FlashInfer, only nvfp4 mode has input scales."""
        scales = {"w1_alpha": self.w1_alpha, "w2_alpha": self.w2_alpha}
        if layer.mode.input_format == "nvfp4":
            if self.fc2_input_scale is None:
                raise ValueError(
                    "fc2_input_scale is None, but quant_mode='nvfp4' needs it. Pass the down projection's "
                    "input scale, or use quant_mode='w4a16'."
                )
            scales["fc2_input_scale"] = self.fc2_input_scale
            if self.input_global_scale is not None:
                scales["input_global_scale"] = self.input_global_scale
        return {
            name: as_global_scale(name, scale, device, layer.num_experts) for name, scale in scales.items()
        }


def _run(
    layer: _Layer,
    x: torch.Tensor,
    weights: _Weights,
    routing: tuple[torch.Tensor, torch.Tensor],
    given_scales: _Scales,
    output: torch.Tensor | None,
) -> torch.Tensor:
    _check_tokens(x)
    weights.check(layer, x)
    ids, shares = _as_routing(*routing, (len(x), layer.top_k), x.device)
    if layer.expert_map is not None:
        check_tensor("expert_map", layer.expert_map, (torch.int32,), x.device)
    if output is not None:
        check_tensor("output", output, (torch.bfloat16,), x.device)
        check_shape("output", output, x.shape, "like x")
    mode, scales = layer.mode, given_scales.in_use(layer, x.device)
    fc1, fc2 = _as_gemm_scales(mode, scales)

    has_expert_input_scales = fc1.input is not None and len(fc1.input) > 1
    options = ExpertOptions(mode.format, mode.input_format, layer.activation, has_expert_input_scales)
    experts = converted(Experts, options, *weights)
    # A GPU's values are read only where converting has waited for it anyway.
    if x.is_cpu or not (experts.are_values_checked or torch.cuda.is_current_stream_capturing()):
        _check_values(scales, (fc1, fc2))
        if layer.expert_map is not None:
            _check_map_values(layer.expert_map, layer.num_experts)
        experts.are_values_checked = True
    experts.header.write(fc1, fc2)
    return experts.run(layer.expert_map, x, ids, shares, output)


def _as_gemm_scales(mode: _Mode, scales: dict[str, torch.Tensor]) -> tuple[GemmScales, GemmScales]:
    """We multiply a product by its input's scale. FlashInfer leaves that to the alphas."""
    first, second = scales["w1_alpha"], scales["w2_alpha"]
    if mode.do_alphas_divide:
        return GemmScales(divisor=first), GemmScales(divisor=second)
    if mode.input_format != "nvfp4":
        return GemmScales(first), GemmScales(second)
    fc2 = GemmScales(second, divisor=scales["fc2_input_scale"], input=scales["fc2_input_scale"])
    if "input_global_scale" not in scales:
        return GemmScales(input=first), fc2
    return GemmScales(first, input=scales["input_global_scale"]), fc2


def _check_values(scales: dict[str, torch.Tensor], gemms: tuple[GemmScales, ...]) -> None:
    for name, scale in scales.items():
        divides = any(scale is gemm.divisor or scale is gemm.input for gemm in gemms)
        for expert_idx, value in enumerate(scale.tolist()):
            if not math.isfinite(value) or (divides and value <= 0):
                raise ValueError(
                    f"{name} is {value}{f' for expert {expert_idx}' if len(scale) > 1 else ''}, but must be "
                    f"{'positive and ' if divides else ''}finite. Calibrate again, or repair the checkpoint."
                )


def _check_tokens(x: Any) -> None:
    check_tensor("x", x, (torch.bfloat16,))
    _checks.check_axes("x", x, "T", "H")


def _as_routing(
    ids: Any, shares: Any, shape: tuple[int, int], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    for name, tensor, dtypes in (
        ("token_selected_experts", ids, _ID_DTYPES),
        ("token_final_scales", shares, FLOATING_DTYPES),
    ):
        check_tensor(name, tensor, dtypes, device)
        check_shape(name, tensor, shape, "top_k for each token of x")
    return ids.int() if ids.itemsize < 4 else ids, shares.float() if shares.itemsize > 4 else shares


def _count_held_experts(num_experts: Any, num_local_experts: Any, expert_map: Any) -> int:
    num_ids = as_integer("num_experts", num_experts)
    num_held = num_ids if num_local_experts is None else as_integer("num_local_experts", num_local_experts)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
        check_shape("expert_map", expert_map, (num_ids,), "an entry for each of num_experts")
    elif num_held != num_ids:
        raise ValueError(
            f"num_local_experts is {num_held}, but num_experts is {num_ids}. "
            "Pass an expert_map that says which are held here."
        )
    return num_held


def _check_map_values(expert_map: torch.Tensor, num_held: int) -> None:
    places = sorted(place for place in expert_map.tolist() if place != -1)
    if len(places) != num_held or places != list(range(num_held)):
        raise ValueError(
            f"expert_map has the places {reprlib.repr(places)}, but must have each from 0 to {num_held - 1} "
            "once, and otherwise -1. Mend it, or num_local_experts."
        )


def _check_layer(top_k: Any, output_dtype: Any) -> None:
    as_integer("top_k", top_k)
    if output_dtype != torch.bfloat16:
        raise ValueError(f"output_dtype is {output_dtype}, but must be torch.bfloat16.")


def _activation(name: Any, alpha: Any, beta: Any, limit: Any) -> Activation:
    kind = ACTIVATIONS[as_choice("activation", name, ACTIVATIONS)]
    alpha, beta = as_real("swiglu_alpha", alpha), as_real("swiglu_beta", beta)
    limit = None if limit is None else as_real("swiglu_limit", limit)
    if kind == "swiglu_oai":
        return Activation(kind, alpha=alpha, beta=beta, limit=limit)
    # The defaults are there whatever the activation, and 1 and 0 ask for nothing.
    for parameter, value, allowed in (
        ("swiglu_alpha", alpha, (_SWIGLU_ALPHA, 1)),
        ("swiglu_beta", beta, (_SWIGLU_BETA, 0)),
        ("swiglu_limit", limit, (None,) if kind == "relu2" else (limit,)),
    ):
        if value not in allowed:
            raise ValueError(
                f"{parameter} is {value}, but {name} has none. Leave it out, or use swigluoai_uninterleave."
            )
    return Activation(kind, limit=limit)
