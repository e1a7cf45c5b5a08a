#!/usr/bin/env bash
# Runs the thesis's experiment, as described in docs/recipes.md. Requires `dynfusion` on PATH.
#   examples/aspec/run.sh CORPUS [--work DIR] [KEY=VALUE ...]
exec dynfusion run aspec --corpus "${1:?usage: $0 CORPUS [--work DIR] [KEY=VALUE ...]}" "${@:2}"
