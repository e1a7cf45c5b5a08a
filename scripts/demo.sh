#!/usr/bin/env bash
# Creates .venv, then runs the demo recipe: an LM, a baseline, Dynamic Fusion and their scores.
#   scripts/demo.sh [CORPUS [WORK]] [KEY=VALUE ...]
# CORPUS is a directory of {train,dev,test,mono}.LANG; without it, a grammar generates the text.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
directory_flags=()
for flag in --corpus --work; do
  if (($#)) && [[ $1 != -* && ! $1 =~ ^[[:alnum:]_.+-]+= ]]; then
    [[ ! $1 ]] || directory_flags+=("$flag=$1")
    shift
  fi
done
"$root/scripts/setup.sh"
exec "$root/.venv/bin/dynfusion" run demo "${directory_flags[@]}" "$@"
