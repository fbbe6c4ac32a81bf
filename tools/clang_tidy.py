"""Runs clang-tidy on all C++ and CUDA sources of a configured build: clang_tidy.py BUILD_DIR [FILE...]

clang cannot read nvcc's command lines, so each file's include folders and definitions are picked out of its
command, and given to clang with flags of its own.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Headers that clang needs, and cannot have from this toolchain.
STAND_INS = {
    # CUDA 13 dropped it, and clang 21 still includes it.
    "texture_fetch_functions.h": "",
    # The clang-tidy package has none, and GCC's has attributes that clang rejects.
    "omp.h": 'extern "C" int omp_get_max_threads(), omp_get_num_threads(), omp_get_thread_num();',
}


def arguments_of(entry: dict[str, str]) -> list[str]:
    """A compile command's words, with those that CMake put in a file for nvcc."""
    words = shlex.split(entry["command"])
    if "--options-file" in words:
        words += shlex.split(Path(entry["directory"], words[words.index("--options-file") + 1]).read_text())
    return words


def clang_flags(entry: dict[str, str]) -> Iterator[str]:
    words = arguments_of(entry)
    yield "-std=c++20"
    for previous, word in pairwise(words):
        if word.startswith(("-I", "-D", "-isystem", "-m", "-fopenmp")) or previous == "-isystem":
            yield word.replace("-isystem=", "-isystem")
    if entry["file"].endswith(".cu"):
        toolkit = Path(words[0]).resolve().parent.parent
        # The device's pass sees the host's code too, and besides it all that is under __CUDA_ARCH__.
        yield from ("-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}")
        yield from ("-nocudalib", "-Wno-unknown-cuda-version", f"-isystem{toolkit}/include/cccl")
        # Faced with a toolkit newer than it knows, clang would launch kernels as CUDA 9.0 did.
        yield from ("-Xclang", "-target-sdk-version=12.8")


def check(source: Path, flags: list[str]) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True)
    passed = result.returncode == 0
    print(
        f"clang-tidy {source.relative_to(ROOT)}",
        "ok" if passed else f"FAILED\n{result.stdout}{result.stderr}",
    )
    return passed


def main(build_dir: Path, only: set[Path]) -> int:
    entries = json.loads((build_dir / "compile_commands.json").read_text())
    jobs = {Path(entry["file"]).resolve(): list(clang_flags(entry)) for entry in entries}
    jobs |= {example: ["-std=c++20", f"-I{ROOT}/include"] for example in ROOT.glob("examples/**/*.cpp")}
    folders = [ROOT / name for name in ("examples", "src", "tests")]
    sources = [path for path in sorted(only or jobs) if any(map(path.is_relative_to, folders))]
    if not any(path.suffix == ".cu" for path in jobs):
        print("This build has no GPU code, so that is not checked. Set MOESAIC_CUDA_ARCHITECTURES=all.")

    with tempfile.TemporaryDirectory() as stand_ins, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, text in STAND_INS.items():
            Path(stand_ins, name).write_text(text)
        verdicts = list(pool.map(lambda path: check(path, [*jobs[path], f"-isystem{stand_ins}"]), sources))
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]}))
