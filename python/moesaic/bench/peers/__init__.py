"""Other libraries' layers, timed in the same run as ours. A library is imported when it is first timed."""

from collections.abc import Sequence
from functools import cache
from importlib import metadata, util

from moesaic.bench.peers import b12x, deep_gemm, flashinfer, humming, scaled_mm, vllm
from moesaic.bench.peers.peer import Peer
from moesaic.bench.workload import Workload

TORCH = "torch"
# By the name that is imported, the name that pip knows.
LIBRARIES = {
    TORCH: "torch",
    "humming": "humming-kernels",
    "vllm": "vllm",
    "flashinfer": "flashinfer-python",
    "deep_gemm": "deep_gemm",
    "b12x": "b12x",
}
_MODULES = (humming, vllm, flashinfer, deep_gemm, b12x, scaled_mm)
PEERS: dict[str, Peer] = {peer.name: peer for module in _MODULES for peer in module.PEERS}
GEMMS_SUFFIX = "-gemms"  # After a peer's name: its GEMMs alone.


def find_peer(name: str) -> Peer:
    return PEERS[name.removesuffix(GEMMS_SUFFIX)]


def is_installed(library: str) -> bool:
    return util.find_spec(library) is not None


@cache
def version(library: str) -> str | None:
    try:
        return metadata.version(LIBRARIES[library])
    except metadata.PackageNotFoundError:  # A checkout on the path, or a fork under another name.
        return None


def peers_for(workload: Workload, libraries: Sequence[str]) -> list[Peer]:
    """Besides torch's 16-bit layers, which `contenders` has."""
    if workload.device.type != "cuda":
        return []
    return [peer for peer in PEERS.values() if peer.library in libraries and peer.serves(workload)]
