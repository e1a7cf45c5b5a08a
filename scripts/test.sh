#!/usr/bin/env bash
# Runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
source .venv/bin/activate

ruff check .
ruff format --check .
lint-imports --no-cache

unset PYTHONDONTWRITEBYTECODE  # the tests start many interpreters
mypy &
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist worksteal "$@"
wait $!
