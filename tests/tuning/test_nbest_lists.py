"""Reading n-best lists, and fitting weights to them."""

import contextlib
import json
import random

import pytest

from fairseq_dynfusion import InputError, Settings, prepare
from fairseq_dynfusion.text.pipeline import Pipeline
from fairseq_dynfusion.text.postprocessing import detect_tokenization_level
from fairseq_dynfusion.tuning.nbest import read_nbest
from fairseq_dynfusion.tuning.nbest_forms import parse_candidate

TOKENS = ["the", "猫", "が", "|", "|||", "3.5", "-1", "nan", "H-0", "LM0=", "&amp;", "<unk>", "@@"]
FEATURES = ["LM0= -1.5 TM0= -2 -3e-05", "lm: -1 d: 0 0", "Glue=1", "-1 -2", "-7", ""]
EXTRAS = ["", " ||| 0-0 1-1", " ||| 0=0 1-2=1 ||| 0-0 2-1", " |||"]


def generate_random_list(rng):
    """Each sentence's distinct (text, score), best first."""
    sentences = []
    for _ in range(rng.randint(1, 6)):
        texts = {" ".join(rng.choices(TOKENS, k=rng.randint(0, 5))) for _ in range(5)}
        scores = [n * 10.0 ** rng.randint(-7, 2) for n in rng.sample(range(-999, 99), len(texts))]
        sentences.append(sorted(zip(sorted(texts), scores), key=lambda pair: -pair[1]))
    return sentences


def format_moses_lines(sentences, rng):
    for i, candidates in rng.sample(list(enumerate(sentences)), len(sentences)):
        repeated = [*candidates, (candidates[0][0], candidates[-1][1] - 1)]
        for text, score in rng.sample(repeated, len(repeated)):
            yield f"{i} ||| {text}  ||| {rng.choice(FEATURES)} ||| {score!r}{rng.choice(EXTRAS)}"


def format_fairseq_lines(sentences, rng):
    yield "2022-06-27 | INFO | fairseq_cli.generate | loading model(s)"
    for i, candidates in rng.sample(list(enumerate(sentences)), len(sentences)):
        yield f"S-{i}\tsource"
        for text, score in candidates:
            yield from (f"H-{i}\t{score!r}\tpieces", f"D-{i}\t{score!r}\t{text}", f"P-{i}\t-1.0")


def format_sockeye_lines(sentences, rng):
    for i, candidates in enumerate(sentences, 1):
        texts, costs = [text for text, _ in candidates], [-score for _, score in candidates]
        scores = rng.choice([costs, [[cost] for cost in costs]])
        best = {"sentence_id": i, "translation": texts[0], "score": costs[0]}
        yield json.dumps({**best, "translations": texts, "scores": scores})


@pytest.mark.parametrize(
    "layout",
    [
        "{i} ||| {text} ||| 0-0 1-1 ||| F0= -9 F1= -8 ||| {score}",
        "{i} ||| {text} |||  ||| WordScores= -0.5 -2.0 ||| F0= -9 ||| {score}",
        "{i} ||| {text} ||| 0.9,0.1 1e-05,1 ||| F0= -9 ||| {score}",
        "{i} ||| {text} |0-1|  ||| LM0= -9 ||| {score} ||| 0-0",
        "{score} ||| {text}",
        "{score} ||| {text} ||| 0-0 1-1",
        "{text}\t{score}",
        "{text}\t{score}\t1.0",
        '{{"line": {line}, "text": "{text}", "score": {score}}}',
    ],
)
def test_other_toolkit_formats_are_parsed(tmp_path, layout):
    expected = [[("a 1", -0.5), ("1-2", -1.5)], [("猫", -0.25), ("", -3.0)]]
    lines = [
        layout.format(i=i, line=i + 1, text=text, score=score)
        for i, candidates in enumerate(expected)
        for text, score in candidates
    ]
    (tmp_path / "list").write_text("\n".join(lines), encoding="utf-8")
    assert read_nbest(tmp_path / "list", sentences=2) == expected


@pytest.mark.parametrize("sentences", [None, 1, 3, 5])
def test_unnumbered_list_requires_matching_source_count(tmp_path, sentences):
    (tmp_path / "list").write_text("a\t-1\nb\t-2\nc\t-1\nd\t-2\n")
    with pytest.raises(InputError, match="does not number its sentences"):
        read_nbest(tmp_path / "list", sentences=sentences)


@pytest.mark.parametrize(
    "lines_of", [format_moses_lines, format_fairseq_lines, format_sockeye_lines]
)
def test_random_lists_round_trip(tmp_path, lines_of):
    for seed in range(150):
        rng = random.Random(seed)
        sentences, end = generate_random_list(rng), rng.choice(["\n", "\r\n", "\n\n"])
        text = (
            rng.choice(["", "\ufeff"]) + end.join(lines_of(sentences, rng)) + rng.choice(["", end])
        )
        (tmp_path / "list").write_bytes(text.encode())
        assert read_nbest(tmp_path / "list") == sentences, seed


@pytest.mark.parametrize(
    "lines_of", [format_moses_lines, format_fairseq_lines, format_sockeye_lines]
)
def test_corrupted_list_parses_or_raises_input_error(tmp_path, lines_of):
    for seed in range(300):
        rng = random.Random(seed)
        data = bytearray("\n".join(lines_of(generate_random_list(rng), rng)).encode())
        start = rng.randrange(len(data))
        data[start : start + rng.choice([1, 9, 9999])] = rng.choice(
            [b"", b"\n", b"9" * 30, b"\xff"]
        )
        (tmp_path / "list").write_bytes(data)
        with contextlib.suppress(InputError):
            assert all(read_nbest(tmp_path / "list")), seed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "is empty"),
        ("a plain translation\n", "line 1: 'a plain translation' is not NUMBER"),
        ("0 ||| a ||| f= 1 ||| 1\n0 ||| cut sh", "line 2"),
        ("1 ||| a ||| f= 1 ||| 1\n", "no candidate for sentence 0"),
        ("0 ||| a ||| ||| 1\n999999999999 ||| a ||| ||| 1\n", "no candidate for sentence 1"),
        ("0 ||| a ||| ||| 1\n1 ||| a ||| ||| 1\n0 ||| b ||| ||| 1\n", "line 3.*second time"),
        ("0 ||| a ||| ||| nan\n", "not finite"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match=message):
        read_nbest(tmp_path / "list")


@pytest.mark.parametrize(
    ("lang", "natural", "words"),
    [
        ("en", "The cat's <unk> & the dog.", "the cat &apos;s <unk> &amp; the dog ."),
        ("ja", "猫は<unk>に行った。", "猫 は <unk> に 行っ た 。"),
    ],
)
def test_tokenization_levels_parse_equally(tmp_path, lang, natural, words):
    (tmp_path / "text.en").write_text("The cat's & the dog, the end.\n" * 2)
    (tmp_path / "text.ja").write_text("猫は京都に行った。\n" * 2, encoding="utf-8")
    splits = dict.fromkeys(("train", "valid", "test"), tmp_path / "text")
    prepare(
        Settings("en", "ja", subword="sentencepiece", keep_overlap=True),
        **splits,
        out=tmp_path / "data",
        workers=1,
    )
    pipeline = Pipeline.load(tmp_path / "data", lang)
    tokens = parse_candidate(natural, "raw", pipeline).tokens
    assert tokens.count("<unk>") == 1
    for form, text in (("raw", natural), ("words", words), ("pieces", " ".join(tokens))):
        assert detect_tokenization_level([text], pipeline, set(tokens)) == form
        assert parse_candidate(text, form, pipeline) == (tokens, natural)
