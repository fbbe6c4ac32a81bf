#!/usr/bin/env bash
# Runs the GPU tests that are marked `sanitized` under each tool of compute-sanitizer that is named.
# racecheck needs a build with MOESAIC_FOR_RACECHECK.
set -euo pipefail

if ! command -v compute-sanitizer >/dev/null; then
  echo "compute-sanitizer is not on PATH. It is in the CUDA toolkit's bin folder." >&2
  exit 1
fi

# Each tensor is then an allocation of its own, whose ends and first contents the tools know.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

for tool in "$@"; do
  # initcheck must also see what torch's kernels write.
  options=(--kernel-name kns=moesaic)
  [[ $tool == initcheck ]] && options=()
  # By itself, synccheck keeps track of too few of a block's barriers.
  [[ $tool == synccheck ]] && options+=(--num-cuda-barriers 1024)
  compute-sanitizer --tool "$tool" "${options[@]}" --error-exitcode 1 --print-limit 10 python -m pytest -q -m sanitized
done
