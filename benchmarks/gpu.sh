#!/usr/bin/env bash
# Builds, checks, tunes and times the GPU back end of this checkout, in three parts of under eight
# minutes each. It installs nothing and needs no network. See docs/checking-a-gpu.md.
#
#   benchmarks/gpu.sh [FOLDER] [--part 1 2 3] [--table FILE] [--no-compile] [--rehearse]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root/python_api:$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
exec "${PYTHON:-python3}" -m benchmarks.gpu "$@"
