"""However an architecture is asked for, the build takes a target with the instructions that it needs."""

import shutil
import subprocess

import pytest

from support.paths import ROOT

CMAKE = shutil.which("cmake")
SCRIPT = f"""
cmake_policy(VERSION 3.24)
set(CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit ON)
include("{ROOT / "cmake/Cuda.cmake"}")
message("unserved: ${{MOESAIC_UNSERVED_GPU}}.")
moesaic_wanted_targets()
message("targets: ${{MOESAIC_CUDA_TARGETS}}. ${{MOESAIC_WHY_NO_CUDA}}")
"""


@pytest.mark.skipif(CMAKE is None, reason="There is no cmake on PATH.")
@pytest.mark.parametrize(
    ("asked", "local_gpu", "outcome"),
    [
        ("120", "", "targets: 120f."),
        ("sm_121a,9.0", "", "targets: 120f;90a."),
        ("native", "12.0", "targets: 120f."),
        ("native", "10.3", "targets: 100f."),
        ("native", "8.6", "targets: 80."),
        ("8.9;sm_80", "", "targets: 89;80."),
        ("native", "7.5", "targets: . the GPU is SM75, and the kernels need SM80"),
        ("auto", "7.5", "no code for this machine's SM75 GPU"),
        ("auto", "8.9", "unserved: SM89."),  # There is no nvcc here.
        ("none", "8.9", "unserved: ."),
        ("native", "", "targets: . nvidia-smi found no GPU"),
        ("75", "", "has '75', for which there are no kernels"),
    ],
)
def test_an_architecture_gives_a_target_or_a_reason(tmp_path, asked, local_gpu, outcome):
    script, nvidia_smi = tmp_path / "targets.cmake", tmp_path / "nvidia-smi"
    script.write_text(SCRIPT)
    nvidia_smi.write_text(f"#!/bin/sh\necho {local_gpu}\n")
    nvidia_smi.chmod(0o700)
    command = [CMAKE, f"-DMOESAIC_CUDA_ARCHITECTURES={asked}", "-P", script]
    process = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, timeout=60)
    assert outcome in " ".join(process.stderr.split())
