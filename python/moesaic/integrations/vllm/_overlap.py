"""Lets the small kernels that Inductor writes between ours overlap their neighbours, by dependent launch.

Ours can start early, and ask L2 for their weights, only if the norm before them allows it. Inductor can write
that, but it then waits only before reading the last kernel's results, and ours let the next one start while
older results are still being written. So here each of its kernels first waits, and then lets the next start.
"""

import os
from typing import Any

SWITCH = "TORCHINDUCTOR_ENABLE_PDL"  # Inductor's own.
_RELIED_ON = ("_filter_pdl", "_enable_pdl_codegen", "GDC_WAIT", "GDC_LAUNCH")


def is_wanted() -> bool:
    return os.environ.get(SWITCH, "1") == "1"


def overlap_compiled_kernels() -> None:
    """Of all that this process compiles from now on. Inductor leaves chips before Hopper as they are."""
    from torch._inductor import config
    from torch._inductor.codegen.triton import TritonKernel

    config.triton.enable_pdl = is_wanted() and all(hasattr(TritonKernel, name) for name in _RELIED_ON)
    if config.triton.enable_pdl:
        TritonKernel._filter_pdl = _wait_first  # type: ignore[method-assign]


def _wait_first(self: Any, code: Any) -> None:
    """In place of the last pass over a kernel's lines, which drops spare waits."""
    if self._enable_pdl_codegen():
        both = [self.GDC_WAIT, self.GDC_LAUNCH]
        others = (line for line in code._lines if not (isinstance(line, str) and line.strip() in both))
        code._lines = [*both, *others]
