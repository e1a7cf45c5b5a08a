#!/usr/bin/env bash
# The thesis's methods on the Tanaka corpus: 6 to 7 hours of one CPU core, divided among the jobs.
#   examples/tanaka/results.sh CORPUS [--work DIR] [KEY=VALUE ...]
set -euo pipefail
recipe_path=$(dirname "${BASH_SOURCE[0]}")/results.yaml
arguments=(--corpus "${1:?usage: $0 CORPUS [--work DIR] [KEY=VALUE ...]}" "${@:2}")
export OMP_NUM_THREADS=1

run_systems() { # DIRECTIONS SEEDS VOCABULARIES SYSTEM...
  dynfusion run "$recipe_path" "${arguments[@]}" \
    "directions=$1" "seeds=$2" "vocabularies=$3" "systems=${*:4}"
}

run_systems "en-ja ja-en" "1 2" bpe none{,+shallow,+ilm} dynamic gated {none,gated}-init{,+ilm}
run_systems en-ja 1 bpe prenorm deep cold-init {back,transformer}{,+gated}
run_systems en-ja 1 bpe+word gated-init
