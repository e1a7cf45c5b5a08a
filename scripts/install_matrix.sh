#!/usr/bin/env bash
# Installs the committed package in fresh environments, and trains and translates in each.
#   scripts/install_matrix.sh ["PYTHON METHOD REQUIREMENT..."]...
# METHOD is clone, wheel, editable or git. uv must be on the PATH.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
(($#)) || set -- \
  "python3.14 clone torch" "python3.14 wheel torch" "python3.14 editable torch" \
  "python3.13 git torch" "python3.12 wheel torch==2.11.*"
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

install_package() {
  local python=$1 method=$2 target
  git clone --quiet "$root" clone
  uv venv --python "$python" venv
  source venv/bin/activate
  case $method in
    clone) target=(./clone) ;;
    wheel) uv build --wheel --out-dir dist clone && target=(dist/*.whl) ;;
    editable) target=(--editable ./clone) ;;
    git) target=("git+file://$PWD/clone") ;;
    *) echo "error: METHOD is '$method'; expected clone, wheel, editable or git." >&2 && false ;;
  esac
  uv pip install --config-file clone/uv.toml "${target[@]}" "${@:3}"
  [[ $method == editable ]] || rm -rf clone
}

# The model must learn to copy a few letters.
train_and_translate() {
  local user_dir=fairseq_dynfusion
  mkdir run-directory && cd run-directory
  printf '%s\n' {a..f}\ {g..l}\ {m..r} | tee text.in >text.out
  local train=(--user-dir "$user_dir" --criterion fusion_cross_entropy --decoder-embed-dim 32
    --optimizer adam --lr 0.02 --batch-size 24 --no-epoch-checkpoints --cpu)
  fairseq-preprocess -s in -t out --trainpref text --validpref text --testpref text --destdir data
  fairseq-preprocess --only-source --trainpref text.out --validpref text.out --destdir lm-data
  fairseq-train lm-data --task language_modeling --arch fusion_lstm_lm \
    "${train[@]}" --max-epoch 1 --save-dir lm
  for epochs in 5 20; do
    fairseq-train data --arch dynamic_fusion_lstm --encoder-embed-dim 32 --save-dir model \
      --fusion-lm lm/checkpoint_last.pt "${train[@]}" --max-epoch $epochs --save-interval 5
  done
  fairseq-generate data --user-dir "$user_dir" --path model/checkpoint_last.pt --cpu >generated
  (($(grep ^H- generated | sort -V | cut -f 3 | paste - text.out | grep -cE '^(.+)\s\1$') > 200))
  python -c 'import fairseq_dynfusion; from fairseq_cli.generate import cli_main; cli_main()' \
    data --user-dir "$user_dir" --path model/checkpoint_last.pt --cpu >imported-first
  diff <(grep ^H- generated) <(grep ^H- imported-first)
  dynfusion score --ref text.out --hyp generated --tokenized
  [[ $1 != wheel ]] || dynfusion run demo "directions=en-ja en-de"
}

status=0
for row; do
  read -ra fields <<<"$row"
  mkdir "$work_directory/row"
  (
    cd "$work_directory/row"
    install_package "${fields[@]}"
    train_and_translate "${fields[1]}"
    python -c 'import platform, torch; print(platform.python_version(), torch.__version__)'
  ) >"$work_directory/log" 2>&1 &
  if wait $!; then
    echo "passed: $row ($(tail -n 1 "$work_directory/log"))"
  else
    tail -n 25 "$work_directory/log"
    echo "FAILED: $row"
    status=1
  fi
  rm -rf "$work_directory/row"
done
exit $status
