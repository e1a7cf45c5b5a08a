"""A hypothesis gets the same score at every tokenization level, or is rejected."""

import itertools

import pytest
from sacrebleu.metrics import BLEU, CHRF

from fairseq_dynfusion import InputError, Settings, prepare
from fairseq_dynfusion.evaluation import statistics
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.evaluation.score_files import score_files
from fairseq_dynfusion.text import tokenization_levels
from fairseq_dynfusion.text.language import get_language_code
from fairseq_dynfusion.text.pipeline import Pipeline
from fairseq_dynfusion.text.postprocessing import detect_tokenization_level
from fairseq_dynfusion.tuning.nbest_forms import parse_candidate

ANIMALS = {"cat": "猫", "sparrow": "雀", "rabbit": "兎"}
LOCATIONS = {"garden": "庭", "library": "図書館", "station": "駅"}
PAIRS = list(itertools.product(ANIMALS, LOCATIONS))
TEXT = {
    "en": [f"The {a}'s friend (a {a}) slept, and left the {p}." for a, p in PAIRS],
    "ja": [f"{ANIMALS[a]}の友達は、{LOCATIONS[p]}で眠っていました。" for a, p in PAIRS],
}
OUTPUT = {
    "en": [line.replace("slept", "left") for line in TEXT["en"]],
    "ja": [line.replace("友達", "猫") for line in TEXT["ja"]],
}


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def prepare_pipeline(directory, lang, text=TEXT, **settings):
    for side, lines in text.items():
        write_lines(directory / f"text.{side}", lines)
    (source,) = set(text) - {lang}
    settings = Settings(source, lang, subword_size=40, keep_overlap=True, **settings)
    splits = dict.fromkeys(("train", "valid"), directory / "text")
    prepare(settings, **splits, out=directory / "data", workers=1)
    return Pipeline.load(directory / "data", lang)


@pytest.fixture
def score(tmp_path):
    def run(lines, reference, lang=None, **options):
        files = [write_lines(tmp_path / "ref", reference)], [write_lines(tmp_path / "hyp", lines)]
        (system,) = score_files(*files, lang, **options).systems
        return system.bleu, system.chrf

    return run


def compute_sacrebleu_scores(lines, reference, tokenizer):
    metrics = BLEU(tokenize=tokenizer), CHRF()
    return pytest.approx([metric.corpus_score(lines, [reference]).score for metric in metrics])


@pytest.mark.parametrize("tokenization", ["lossless", "thesis"])
@pytest.mark.parametrize("subword", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("lang, tokenizer", [("en", "13a"), ("ja", "ja-mecab")])
def test_data_directory_detokenizes_every_tokenization_level(
    score, tmp_path, lang, tokenizer, subword, tokenization
):
    pipeline = prepare_pipeline(tmp_path, lang, subword=subword, tokenization=tokenization)
    subwords = [pipeline.encode(line) for line in OUTPUT[lang]]
    words = [pipeline.get_scored_words(row) for row in subwords]
    external_subwords = [["@@ ".join(word) for word in row] for row in words]
    detokenized = [line.split() for line in OUTPUT[lang]]
    for rows in (subwords, [*map(pipeline.join, subwords)], words, external_subwords, detokenized):
        lines = [" ".join(row) for row in rows]
        log = [f"D-{i}\t-0.5\t{line}" for i, line in enumerate(lines)]
        expected = compute_sacrebleu_scores(OUTPUT[lang], TEXT[lang], tokenizer)
        assert score(log, TEXT[lang], data=tmp_path / "data") == expected, lines[0]
        level = detect_tokenization_level(
            lines, pipeline, {subword for row in subwords for subword in row}
        )
        assert parse_candidate(lines[0], level, pipeline) == (subwords[0], OUTPUT[lang][0])


def test_presegmented_corpus_keeps_its_spaces(score, tmp_path):
    segmented = [BLEU(tokenize="ja-mecab").tokenizer(line) for line in TEXT["ja"]]
    pipeline = prepare_pipeline(tmp_path, "ja", {"en": TEXT["en"], "ja": segmented})
    vocabulary = {subword for line in segmented for subword in pipeline.encode(line)}
    assert detect_tokenization_level(segmented, pipeline, vocabulary) == "raw"
    assert score(segmented, segmented, data=tmp_path / "data") == pytest.approx((100, 100))


def test_words_without_required_spacing_markers_are_rejected(score, tmp_path):
    irregular_lines = [line.replace(", ", "…").replace("friend", "1→2") for line in TEXT["en"]]
    pipeline = prepare_pipeline(tmp_path, "en", {"en": irregular_lines, "ja": TEXT["ja"]})
    words = [" ".join(pipeline.get_scored_words(pipeline.encode(line))) for line in irregular_lines]
    with pytest.raises(InputError, match="without --remove-bpe"):
        score(words, irregular_lines, data=tmp_path / "data")


@pytest.mark.parametrize(
    "line, reference",
    [
        ("▁The ▁c at ▁sat ▁on ▁it .", "The cat sat on it."),
        ("▁ <0xE7> <0x8C> <0xAB> が 庭に いる 。", "猫が庭にいる。"),
        ("The Ġcaf Ã© Ġis Ġnear Ġit .", "The café is near it."),
        ("The c ##at sat on it .", "The cat sat on it ."),
        ("The c@@ at sat on it .", "The cat sat on it ."),
        ("The cat (￭ sat ￭) on it ￭.", "The cat (sat) on it."),
        ("猫 が New York に い@@ る 。", "猫がNew Yorkにいる。"),
    ],
)
def test_unambiguous_formats_are_converted_without_data_directory(score, line, reference):
    assert score([line], [reference], "ja" if "猫" in reference else "en") == pytest.approx(
        (100, 100)
    )


@pytest.mark.parametrize(
    "transform, cause",
    [
        (lambda line: line.replace(".", " .").replace(",", " ,"), "is tokenized and the ref"),
        (lambda line: line.replace("The", "the"), "truecased"),
        (lambda line: line.replace("'", "&apos;"), "with Moses escapes"),
        (lambda line: line.replace("'", " '"), "at its apostrophes"),
        (lambda line: f"-0.5312\t{line}", "is a table"),
        (lambda line: line + " ||| 0-0 1-1", "is a table"),
        (lambda line: f'{{"text": "{line}"}}', "is JSONL"),
    ],
)
def test_format_mismatch_is_rejected_unless_as_is(score, transform, cause):
    lines = [*map(transform, OUTPUT["en"])]
    with pytest.raises(InputError, match=cause):
        score(lines, TEXT["en"], "en")
    assert score(lines, TEXT["en"], "en", as_is=True) == compute_sacrebleu_scores(
        lines, TEXT["en"], "13a"
    )


def test_unsegmented_hypotheses_are_rejected_for_segmented_references(score):
    with pytest.raises(InputError, match="is unsegmented and the reference is segmented"):
        score(TEXT["ja"], [" ".join(line) for line in TEXT["ja"]], tokenized=True)


@pytest.mark.parametrize("lang, text", [("ja", TEXT["en"]), ("zh", TEXT["ja"] * 2)])
def test_language_that_mismatches_reference_script_is_rejected(score, lang, text):
    with pytest.raises(InputError, match=f"its language should be {lang}"):
        score(text, text, lang)


def test_thai_is_scored_by_characters(score):
    reference, output = ["แมวนอนอยู่ในสวน ตอนบ่าย"], ["หมานอนอยู่ในสวน ตอนบ่าย"]
    assert score(output, reference, "tha") == compute_sacrebleu_scores(output, reference, "char")
    with pytest.raises(InputError, match="pass --lang th"):
        score(output, reference, "en")


def test_language_code_variants_are_normalized():
    variants = {
        "ja": "ja JA jp jpn ja_JP ja_XX jpn_Jpan ja_tgt",
        "zh": "zh_CN zh-TW zho chi cmn zho_Hans",
        "de": "deu ger de_DE",
        "src": "src",
        "x": "x",
    }
    for code, names in variants.items():
        assert set(map(get_language_code, names.split())) == {code}


@pytest.mark.parametrize(
    "subwords, tokenizer",
    [
        ("▁ 猫 が 庭に いる <<unk>> 。", "ja-mecab"),
        ("▁猫 ▁が ▁ 庭 ▁に ▁いる ▁。", "none"),
        ("▁The ▁c at ▁sat ▁on ▁it .", "13a"),
        ("the c@@ at &apos;s on it .", "none"),
    ],
)
def test_evaluator_detects_tokenizer_for_joined_subwords(subwords, tokenizer):
    line = " ".join(
        tokenization_levels.join_subwords(
            subwords.split(), tokenization_levels.detect_subword_type(subwords.split())
        )
    )
    evaluator = Evaluator.for_text([[line]], "tgt")
    assert f"tok:{tokenizer}" in evaluator.signatures["bleu"]
    (row,) = evaluator.statistics([line.replace("<<unk>>", "")], ribes=False)
    assert row[statistics.REFERENCE_WORDS] - row[statistics.MATCHES][0] == ("unk" in line)
