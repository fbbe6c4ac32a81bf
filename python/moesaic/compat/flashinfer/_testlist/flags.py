"""The flags of FlashInfer 0.6.18's benchmark, for the two routines that we run."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

EXPERTS, PRODUCT = "b12x_fused_moe", "mm_fp4"

# By --activation-type: its name in the CSV, and b12x_fused_moe's activation.
ACTIVATION_TYPES = {
    "swiglu": ("Swiglu", "silu"),
    "geglu": ("Geglu", "gelu_tanh"),
    "geglutanh": ("GegluTanh", "gelu_tanh"),
    "relu2": ("Relu2", "relu2"),
}

# Flags for other routines, which FlashInfer parses for these too, and for machinery that we do not have.
_IDLE_OPTIONS = {
    EXPERTS: "autotune_cache repro_command n_group topk_group routed_scaling_factor local_expert_offset "
    "routing_method weight_layout fp4_mode cutlass_variant tp_size tp_rank ep_size ep_rank rank num_loras "
    "num_slices output_path",
    PRODUCT: "autotune_cache repro_command batch_size tile_size group_size scale_major_mode mma_sm "
    "output_path",
}
_IDLE_SWITCHES = {
    EXPERTS: "use_cupti autotune use_shuffled_weight use_routing_bias use_routing_scales_on_input "
    "quantized_input",
    PRODUCT: "use_cupti autotune bias",
}


class OtherRoutine(ValueError):
    """A line may be right, and still not be for us."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[:1].upper()}{message[1:]}.")

    def add_switches(self, *names: str) -> None:
        for name in names:
            self.add_argument(f"--{name}", action="store_true")

    def add_sizes(self, *names: str) -> None:
        for name in names:
            self.add_argument(f"--{name}", type=_positive, required=True)


def parse_flags(words: Sequence[str]) -> argparse.Namespace:
    """Raises ValueError for a line that cannot be run."""
    parser = _Parser(add_help=False)
    parser.add_argument("--routine", "-R", required=True)
    routine = parser.parse_known_args(words)[0].routine
    if routine not in (EXPERTS, PRODUCT):
        raise OtherRoutine(f"--routine is {routine!r}, but only {EXPERTS} and {PRODUCT} are run.")

    parser.add_argument("--num_iters", "-n", type=_positive, default=30)
    parser.add_argument("--dry_run_iters", "-d", type=_natural, default=5)
    parser.add_argument("--random_seed", type=_natural, default=42)
    parser.add_argument("--case_tag")
    parser.add_argument("--verbose", "-v", action="count", default=0)
    parser.add_argument("--input_dtype")
    parser.add_switches("no_cuda_graph", "use_cuda_events", "refcheck", "allow_output_mismatch")
    parser.add_switches("generate_repro_command", "enable_pdl", *_IDLE_SWITCHES[routine].split())
    for name in _IDLE_OPTIONS[routine].split():
        parser.add_argument(f"--{name}")
    (_add_expert_flags if routine == EXPERTS else _add_product_flags)(parser)

    flags = parser.parse_args(words)
    for name, value in vars(flags).items():
        if value == []:  # What argparse makes of --name=--, before Python 3.13.
            raise ValueError(f"--{name} is '--', but needs a value.")
    return flags


def warnings_of(flags: argparse.Namespace) -> Iterator[str]:
    """Where what is run is not what the line seems to ask for."""
    given: dict[str, Any] = {name: value for name, value in vars(flags).items() if value not in (None, False)}
    if flags.routine == EXPERTS:
        dtypes = {
            "input_dtype": (("bfloat16",), "the tokens are bfloat16"),
            "weight_dtype": (("bfloat16", "nvfp4"), "the weights are nvfp4, quantised from bfloat16"),
        }
        if flags.activation_type == "geglu":
            yield "--activation-type is Geglu, but its tanh approximation is run, as in FlashInfer."
    else:
        format = product_format(flags)
        operand = (("bfloat16", format), f"both matrices are {format}, quantised from bfloat16")
        dtypes = {"input_dtype": operand, "mat2_dtype": operand}
    for name, (names_in_use, truth) in dtypes.items():
        if name in given and given[name] not in names_in_use:
            yield f"--{name} is {given[name]!r}, but {truth}."
    idle = f"{_IDLE_OPTIONS[flags.routine]} {_IDLE_SWITCHES[flags.routine]}".split()
    if names := [f"--{name}" for name in idle if name in given]:
        yield f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect here."


def product_format(flags: argparse.Namespace) -> str:
    return "nvfp4" if flags.use_nvfp4 else "mxfp4"


def _add_expert_flags(parser: _Parser) -> None:
    parser.add_sizes("num_tokens", "hidden_size", "intermediate_size", "num_experts", "top_k")
    parser.add_argument("--local_num_experts", type=_natural)
    parser.add_argument("--activation-type", type=str.lower, choices=ACTIVATION_TYPES, default="swiglu")
    parser.add_argument("--b12x_quant_mode", choices=("nvfp4", "w4a16"), default="nvfp4")
    parser.add_argument("--weight_dtype")
    parser.add_switches("use_functional_api")


def _add_product_flags(parser: _Parser) -> None:
    parser.add_sizes("m", "n", "k")
    parser.add_argument("--out_dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--mat2_dtype")
    parser.add_argument("--backends", nargs="+")
    parser.add_switches("use_128x4_sf_layout", "use_nvfp4")


def _natural(text: str, least: int = 0) -> int:
    try:
        value = int(text)
    except ValueError:
        value = None
    if value is None or not least <= value < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to 2^63 - 1")
    return value


def _positive(text: str) -> int:
    return _natural(text, least=1)
