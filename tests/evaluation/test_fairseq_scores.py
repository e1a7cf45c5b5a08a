"""fairseq's --remove-bpe and BLEU with each subword type."""

import re

import pytest
import sentencepiece
import toy
from commands import run_command
from prepared_toy import BASELINE_FLAGS, save_untrained_model
from sacrebleu.metrics import BLEU

from fairseq_dynfusion import Settings, prepare

ENGLISH = ["The cat (a pet) slept, and left.", "The dog slept in the garden."]
JAPANESE = ["猫(ペット)は眠って、 去った。", "犬は庭で眠っていました。"]
WORDS = [BLEU(tokenize="ja-mecab").tokenizer(line) for line in JAPANESE]
REFERENCE_LENGTH = len(" ".join(WORDS).split())


@pytest.fixture(scope="module")
def root_directory(tmp_path_factory):
    """A prepared and a plain sentencepiece data directory, each with a model."""
    root = tmp_path_factory.mktemp("subwords")
    for lang, lines in {"src": ENGLISH, "ja": JAPANESE}.items():
        (root / f"text.{lang}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    settings = Settings("src", "ja", subword="sentencepiece", subword_size=30, keep_overlap=True)
    splits = dict.fromkeys(("train", "valid", "test"), root / "text")
    prepare(settings, **splits, out=root / "prepared", workers=1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(ENGLISH + JAPANESE),
        model_prefix=str(root / "sp"),
        model_type="char",
        character_coverage=1.0,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(str(root / "sp.model"))
    for lang, lines in {"src": ENGLISH, "ja": JAPANESE}.items():
        subword_lines = (" ".join(row) + "\n" for row in processor.encode(lines, out_type=str))
        (root / f"subwords.{lang}").write_text("".join(subword_lines), encoding="utf-8")
    splits = [f"--{split}pref={root / 'subwords'}" for split in ("train", "valid", "test")]
    run_command("fairseq-preprocess", "-s src -t ja --destdir", root / "plain/translation", splits)
    for data in (root / "prepared", root / "plain"):
        (data / "translation/dict.tgt.txt").symlink_to("dict.ja.txt")
        save_untrained_model(data, BASELINE_FLAGS, data / "model.pt")
    return root


@pytest.mark.parametrize(
    "directory_name, flags, expected",
    [
        ("prepared", "--remove-bpe", WORDS),
        ("prepared", "", None),
        ("prepared", "--remove-bpe --tokenizer dynfusion --scoring sacrebleu", JAPANESE),
        ("plain", "--remove-bpe", JAPANESE),
        ("plain", "--remove-bpe --bpe sentencepiece --sentencepiece-model {}/sp.model", JAPANESE),
    ],
)
def test_generate_prints_and_counts_words(root_directory, directory_name, flags, expected):
    model = ["--path", root_directory / directory_name / "model.pt", "--score-reference"]
    output = run_command(
        "fairseq-generate",
        root_directory / directory_name / "translation",
        model,
        flags.format(root_directory),
    )
    if expected:
        assert [text for _, text in output.get_fields("D")] == expected
        assert [text for (text,) in output.get_fields("T")] == expected
    result = output.stdout.splitlines()[-1]
    assert (
        "= 100.00" in result
        and int(re.search(r"ref_?len ?= ?(\d+)", result)[1]) == REFERENCE_LENGTH
    )


@pytest.mark.parametrize("remove_bpe", [None, "@@ "])
@pytest.mark.parametrize("directory_name", ["prepared", "plain"])
def test_validation_bleu_counts_words(root_directory, directory_name, remove_bpe):
    _, task, _ = toy.build_model(
        root_directory / directory_name / "translation", f"{BASELINE_FLAGS} --eval-bleu"
    )
    task.cfg.eval_bleu_remove_bpe, task.cfg.target_lang = remove_bpe, "ja"
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    batch = dataset.collater([dataset[0], dataset[1]])
    first_target = dataset[0]["target"]
    task.inference_step = lambda *_, **__: [[{"tokens": first_target}]] * 2
    references = [JAPANESE[i] for i in batch["id"]]
    expected = BLEU(tokenize="ja-mecab").corpus_score([JAPANESE[0]] * 2, [references])
    assert task._inference_with_bleu(None, batch, None).score == pytest.approx(expected.score)
