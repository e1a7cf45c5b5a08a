#!/usr/bin/env bash
# Creates .venv with the package installed; does nothing when it is up to date.
#   PYTHON  the interpreter to build on (default: that of .python-version, or else python3)
#   TORCH   the torch requirement (default: the latest)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

recipe=$(cat .python-version setup.py scripts/setup.sh fairseq_dynfusion_compat.pth | cksum)
expected="$PWD ${TORCH:-} $recipe"
[[ -f .venv/ready && "$(<.venv/ready)" == "$expected" ]] && exit 0

if [[ -n "${PYTHON:-}" || ! -x .venv/bin/pip ]]; then
  "${PYTHON:-$(command -v "python$(<.python-version)" || echo python3)}" -m venv .venv
fi
source .venv/bin/activate
pip install --quiet uv  # pip rejects the metadata of omegaconf 2.0, which uv.toml corrects
uv pip install --quiet --compile-bytecode "${TORCH:-torch}" --editable '.[hf,plots,test]'

# The tests compare n-gram LMs with KenLM, whose generated C++ is too old for Python 3.13.
kenlm=$(mktemp -d)
trap 'rm -rf "$kenlm"' EXIT
pip download --quiet --no-deps --no-binary kenlm --dest "$kenlm" kenlm
tar --extract --strip-components 1 --directory "$kenlm" --file "$kenlm"/*.tar.gz
cython --cplus -3 "$kenlm/python/kenlm.pyx"
uv pip install --quiet "$kenlm"
echo "$expected" > .venv/ready
