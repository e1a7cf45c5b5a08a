#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark on one GPU, within 10 minutes, and writes one report.
# usage: scripts/gpu_check.sh DATA [REPORT]   (DATA is a directory from dynfusion prepare)
#   PYTHON  an interpreter that has this package, pytest and pytest-xdist (default python3)
set -uo pipefail
data=${1:?give a directory from dynfusion prepare}
report=${2:-gpu_check.txt}
root=$(dirname "${BASH_SOURCE[0]}")/..
python=${PYTHON:-python3}
status=0

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU.")' || exit
(set -o noclobber; : > "$report") || exit

step() {  # seconds, title, arguments of Python
  printf '\n== %s\n' "$2" | tee -a "$report"
  timeout --kill-after 5 "$1" "$python" "${@:3}" 2>&1 | tee -a "$report" ||
    { status=1; echo "FAILED, or over $1 seconds: $2" | tee -a "$report"; }
}

step 15 machine -c 'import torch; print(torch.cuda.get_device_name(), "torch", torch.__version__)'
OMP_NUM_THREADS=1 step 170 tests -m pytest "$root/tests/cuda" --quiet --tb=short --numprocesses logical --maxprocesses 8
flags=(--data "$data" --device cuda --batch-size 128)
step 170 training "$root/scripts/benchmark.py" train "${flags[@]}" --batches 20
step 230 decoding "$root/scripts/benchmark.py" decode "${flags[@]}" --batches 8
exit $status
