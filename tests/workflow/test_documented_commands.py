"""Runs the commands and code of the README and the manual verbatim."""

import re
import subprocess
import sys
from pathlib import Path

import combinations
import pytest
import torch
import toy
from commands import USER_DIR

from fairseq_dynfusion.cli import main
from fairseq_dynfusion.decoding import builder, features
from fairseq_dynfusion.fusion import FUSIONS

ROOT = USER_DIR.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Only the size of the training is changed: a later flag takes precedence.
SMALL_TRAINING_PREAMBLE = """
fairseq-train() {
  command fairseq-train "$@" --decoder-embed-dim 32 --max-tokens 500 --lr 0.02 --dropout 0 \
    --max-epoch 3 $([[ $1 == */lm ]] && echo --max-update 20 || echo --encoder-embed-dim 32)
}
"""
# A user's existing files: a partly trained stock Transformer and its sentencepiece model.
# Most of its training text uses a different particle than the new domain, which the LM corrects.
# Its valid set does not: no router could separate it from the domain, which has the same sources.
STOCK_MODEL_PREAMBLE = """
python - <<END
import sentencepiece
sentencepiece.SentencePieceTrainer.train(input="corpus/train.en,corpus/train.ja", vocab_size=700,
    model_prefix="sp", model_type="bpe", byte_fallback=True, minloglevel=2)
model = sentencepiece.SentencePieceProcessor(model_file="sp.model")
for name in ("train.en", "train.ja", "dev.en", "dev.ja"):
    with open(f"corpus/{name}", encoding="utf-8") as text, open(name, "w", encoding="utf-8") as out:
        particle = "で" if name == "train.ja" else "を"
        lines = (line.replace("を", particle) if i % 3 else line for i, line in enumerate(text))
        out.writelines(" ".join(model.encode(line, out_type=str)) + "\\n" for line in lines)
END
fairseq-preprocess -s en -t ja --trainpref train --validpref dev --joined-dictionary
fairseq-train data-bin --arch transformer --share-all-embeddings --dropout 0 --max-tokens 500 \
  --{en,de}coder-{layers=1,embed-dim=32,ffn-embed-dim=32,attention-heads=2} --optimizer adam \
  --lr 0.01 --max-epoch 2 --no-epoch-checkpoints --num-workers 0 --distributed-world-size 1
cp checkpoints/checkpoint_best.pt stock.pt
dynfusion() {
  [[ $1 != adapt ]] || set -- "$@" --beam 4 --{channel,train}-flags="--max-update 20"
  command dynfusion "$@"
}
"""


def extract_code_block(page, heading, language):
    text = (ROOT / page).read_text(encoding="utf-8").partition(f"\n## {heading}\n")[2]
    return re.search(f"```{language}\n(.*?)```", text, re.DOTALL)[1]


def run_readme(heading, directory, preamble):
    """Run the shell code ``preamble``, then the commands under ``heading``; return stdout."""
    grammar = [sys.executable, "-m", "fairseq_dynfusion.recipes.grammar", directory / "corpus"]
    subprocess.run(grammar, check=True)
    script = (
        f'set -e; PATH="$0:$PATH"; {preamble}\n{extract_code_block("README.md", heading, "sh")}'
    )
    command = ["bash", "-c", script, Path(sys.executable).parent]
    process = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def test_readme_training_example(tmp_path):
    stdout = run_readme("Train with Dynamic Fusion", tmp_path, SMALL_TRAINING_PREAMBLE)
    for system in ("baseline.log", "output.ja"):
        assert float(re.search(rf"^{system} +([\d.]+)", stdout, re.MULTILINE)[1]) > 20
    assert "<table" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_readme_adaptation_example(tmp_path):
    stdout = run_readme("Adapt a trained model", tmp_path, STOCK_MODEL_PREAMBLE)
    gain = re.search(r"Gain over plain model: \+([\d.]+) BLEU \(p = ([\d.]+)", stdout)
    assert float(gain[1]) > 1 and float(gain[2]) < 0.05
    files = tmp_path / "output.ja", tmp_path / "adapted" / "test" / "adapted.ja"
    assert files[0].read_bytes() == files[1].read_bytes()


def test_readme_recipe_dry_run(tmp_path):
    dry_run_preamble = 'dynfusion() { command dynfusion "$@" --dry-run; }'
    stdout = run_readme("Train the recommended system", tmp_path, dry_run_preamble)
    assert all(part in stdout for part in ("backtranslate", "--channel-model", "--shallow-lm"))


def test_feature_example_loads_from_user_directory(tmp_path, monkeypatch, capsys):
    registry = []
    for module in (features, builder):
        monkeypatch.setattr(module, "FEATURES", registry)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    user_directory, stored = tmp_path / "my_features", ROOT / "tests/stored/format-1"
    user_directory.mkdir()
    code = extract_code_block("docs/extending.md", "A decoding feature", "python")
    (user_directory / "__init__.py").write_text(code, encoding="utf-8")

    def get_totals(*flags):
        arguments = ["translate", "--model", stored / "dynamic.pt", "--data", stored / "data"]
        arguments += ["--input", stored / "data/raw/test.en", "--nbest", 5, "--cpu", *flags]
        assert main(list(map(str, arguments))) == 0
        rows = re.findall(r"(\d+) \|{3} (.*) \|{3} total= (\S+)", capsys.readouterr().out)
        return {(index, text): float(total) for index, text, total in reversed(rows)}

    expected = {key: total - 2 * len(key[1]) for key, total in get_totals().items()}
    actual = get_totals("--user-dir", user_directory, "--feature-weights", "characters=-2")
    assert len(actual) > 8 and actual == pytest.approx(expected, abs=1e-3)


def test_fusion_method_example_matches_shallow_fusion(tmp_path, monkeypatch):
    build, example = combinations.ModelBuilder(tmp_path), {}
    shallow, task, _ = build("shallow", "lstm", "words")
    exec(extract_code_block("docs/extending.md", "A fusion method", "python"), example)
    monkeypatch.setitem(FUSIONS, "shallow", example["LearnedWeightFusion"])
    learned, _, _ = build("shallow", "lstm", "words")
    learned.load_state_dict({**shallow.state_dict(), "decoder.fusion.weight": torch.tensor(0.1)})
    torch.testing.assert_close(
        *(toy.compute_log_probs(m, toy.build_batch(task)) for m in (learned, shallow))
    )


def test_paths_in_extension_guide_exist():
    text = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"`(\w+/[\w./]*)`", text)) - {"my_features/__init__.py"}
    missing = [path for path in paths if not ((USER_DIR / path).exists() or (ROOT / path).exists())]
    assert paths and not missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
