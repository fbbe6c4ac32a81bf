"""The compiled library, and the devices that it can use."""

import functools
import os
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

_LIBRARY_NAME = "libmoesaic_ffi.so"
_NO_TORCH_SETUP = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


def _load_library() -> Any:
    # Unless told not to, importing tvm_ffi asks whether CUDA is available, after which a forked child cannot
    # use it, and under a torch without DLPack's C interface it also compiles an extension. Neither is needed:
    # there it takes tensors and the current stream through Python, for about a microsecond a tensor.
    is_set_by_user = _NO_TORCH_SETUP in os.environ
    os.environ.setdefault(_NO_TORCH_SETUP, "1")
    try:
        import tvm_ffi
    finally:
        if not is_set_by_user:
            del os.environ[_NO_TORCH_SETUP]

    tvm_ffi.register_error("TimeoutError", TimeoutError)
    folders = list(sys.modules["moesaic"].__path__)  # An editable install has two.
    for folder in folders:
        if (path := Path(folder, _LIBRARY_NAME)).exists():
            return tvm_ffi.load_module(str(path))
    raise ImportError(f"{_LIBRARY_NAME} is not in {' or '.join(folders)}. Build it with `pip install .`.")


def _warn_of_unserved_gpu(library: Any) -> None:
    """The build has warned too, but pip shows that only with --verbose."""
    if gpu := library.unserved_gpu():
        remedy = "Use another GPU, or the CPU."
        reason = f", because {why}" if (why := library.why_no_cuda()) else f". {remedy}"
        warnings.warn(f"moesaic was built with no code for this machine's {gpu} GPU{reason}", stacklevel=2)


lib = _load_library()
_warn_of_unserved_gpu(lib)

GPU_ENGINES: tuple[str, ...] = tuple(map(str, lib.gpu_engines()))
LIMITS: dict[str, int] = {str(name): most for name, most in lib.limits().items()}


class DeviceSpec(NamedTuple):
    """All that planning knows of a device."""

    name: str
    architecture: int  # Compute capability times ten. On a CPU, 0.
    num_sms: int  # On a CPU, threads.
    shared_bytes: int  # The most that one block may have.

    def __str__(self) -> str:
        if self.architecture == 0:
            return f"{self.name}, {self.num_sms} thread{'s' * (self.num_sms != 1)}"
        return (
            f"{self.name}, SM{self.architecture}, {self.num_sms} SMs, "
            f"{self.shared_bytes:,} bytes of shared memory a block"
        )


def destroy_with(owner: object, destroy: Any, handle: int) -> None:
    """Gives one of the library's handles back once its owner is gone."""
    finalizer = weakref.finalize(owner, destroy, handle)
    finalizer.atexit = False  # Other threads may still be calling.


def why_no_gpu() -> str | None:
    """Why this build or this machine cannot use the current GPU, or None if it can."""
    try:
        resolve_device("cuda")
    except RuntimeError as error:
        return str(error)
    return None


def describe(device: torch.device) -> str:
    """The name of a device."""
    return str(lib.device_name(device_index(resolve_device(device))))


@functools.cache
def _spec_at(device_idx: int) -> DeviceSpec:
    name, *sizes = lib.device_spec(device_idx)
    return DeviceSpec(str(name), *sizes)


def device_spec(device: torch.device) -> DeviceSpec:
    """Of a resolved device."""
    return _spec_at(device_index(device))


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device as its tensors report it. Raises RuntimeError, saying why, for a GPU that cannot be used."""
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise ValueError(
            f"device is {device!r}, which names no device. Use 'cpu', 'cuda' or 'cuda:N'."
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is '{device}', but must be the CPU or a CUDA GPU. Use 'cpu' or 'cuda'.")

    index = device.index
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    lib.device_name(index)
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch {torch.__version__} cannot use the GPU. Install a build of it for your driver."
        )
    return torch.device("cuda", index)


def device_index(device: torch.device) -> int:
    """How the library is told of a resolved device."""
    return -1 if device.type == "cpu" else device.index
