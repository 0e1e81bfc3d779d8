#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: builds the kernels in place, runs the GPU tests, and writes the
# benchmark's JSON. It installs nothing and needs no network. See docs/gpu.md.
#
#   benchmarks/gpu.sh [FOLDER] [options of `rgkernels bench`]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${1:-$root/results/gpu}")
shift || true
mkdir -p "$out"
cd "$root"
python=${PYTHON:-python3}
export PYTHONPATH=$root/python_api${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

"$python" - <<'PYTHON'
import importlib.util, sys

needed = "torch triton numpy setuptools pybind11 ninja rich pytest hypothesis sklearn".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"These packages are missing: {', '.join(missing)}. Put them on PYTHONPATH.")
import torch

if not torch.cuda.is_available():  # every test would skip, and the run would look like a pass
    sys.exit("torch finds no CUDA device.")
PYTHON

RGKERNELS_REQUIRE_BUILD=1 RGKERNELS_BUILD_CUDA=1 "$python" setup.py -q build_ext --inplace

# The files left out need no GPU, or need packages that a GPU machine may lack.
# A failed test should not cost the benchmark, so the status is kept for the end.
status=0
"$python" -m pytest -q -m '' -k 'cuda and not emulated' \
  tests/cuda tests/ops tests/optim tests/distributed/test_tallies.py \
  --ignore=tests/cuda/test_{build,compiles,equivalence}.py \
  --ignore=tests/optim/test_{reference,trace_log_slow_loop,trainers}.py \
  2>&1 | tee "$out/tests.log" || status=$?

# Forced, so that a kernel that fails the guard is an error and not a time for the fallback.
RGKERNELS_BACKEND=cuda "$python" -m rgkernels bench --device cuda --json "$@" >"$out/bench.json"
echo "Wrote $out/tests.log and $out/bench.json"
exit $status
