"""What a loaded layer rounds its inputs to."""

import torch

from moesaic._calls.plan import plan, spec_of, supports
from moesaic._weights.quantized import STORED_SCALE_FORMATS

AUTO = "auto"
_ADA = 89  # There mma itself has FP8 tensor cores.
_PREFILL = {"in_features": 4096, "out_features": 4096, "num_tokens": 4096}


def choose_input_format(
    asked: str | None, format: str, own: str | None, has_scales: bool, device: torch.device | str, place: str
) -> str | None:
    """`own` is the checkpoint's input format for these weights, and `has_scales` whether it is calibrated."""
    if asked == AUTO:
        is_usable = own is not None and (has_scales or own not in STORED_SCALE_FORMATS)
        return own if is_usable and has_tensor_cores(format, own, device) else None
    if asked in STORED_SCALE_FORMATS and not (asked == own and has_scales):
        raise ValueError(
            f"input_format is {asked!r}, which needs calibrated scales, but {place} has none for that. "
            "Choose an input format that computes its own, or none."
        )
    return asked


def has_tensor_cores(format: str, input_format: str | None, device: torch.device | str) -> bool:
    """Elsewhere, rounded inputs are multiplied in 16 bits, which loses accuracy and gains no speed."""
    problem = {"format": format, "input_format": input_format, "gpu": device, **_PREFILL}
    if not supports(**problem)[0]:
        return False
    engine = plan(**problem).engine  # type: ignore[arg-type]
    has_fp8 = engine.startswith("wgmma") or spec_of(device).architecture == _ADA
    return engine in ("block_scaled", "tcgen05") or (has_fp8 and str(input_format).startswith("fp8"))
