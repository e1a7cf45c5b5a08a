"""A fairseq-preprocess directory with its own subword model, and ``prepare --like``."""

import io
import json
import shutil
from types import SimpleNamespace

import pytest
import sentencepiece
from commands import get_error_message, run_command
from fairseq.data import Dictionary
from fairseq.data.encoders import moses_tokenizer, sentencepiece_bpe, subword_nmt_bpe
from fairseq.data.indexed_dataset import MMapIndexedDataset, make_builder
from raw_corpus import (
    PreparedCorpus,
    generate_sentences,
    snapshot_directory,
    write_file,
    write_pair,
)
from subword_nmt.learn_bpe import learn_bpe

from fairseq_dynfusion import InputError, Settings, TextTools, prepare
from fairseq_dynfusion.text.data_directory import DataDirectory

TEXT = dict(zip(("en", "ja"), generate_sentences(60)))
LINES = [
    'The well-known cat\'s "R&D" @@ ￭ slept.',
    "２０％の猫🐈が 眠った。",
    "The dog </s> waited.",
]


def train_sentencepiece(path, lines, size, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=size, minloglevel=2, **options
    )
    return write_file(path, model.getvalue())


def build_fairseq_encoder(tools, lang):
    """Return the line encoder of fairseq-interactive, built from fairseq's classes."""
    flags = SimpleNamespace(
        **vars(tools.with_model(str(tools.get_model_path(lang)))), bpe_separator="@@"
    )
    flags.source_lang = flags.target_lang = lang
    flags.sentencepiece_enable_sampling, flags.sentencepiece_alpha = False, None
    encoder_classes = {
        "moses": moses_tokenizer.MosesTokenizer,
        "sentencepiece": sentencepiece_bpe.SentencepieceBPE,
        "subword_nmt": subword_nmt_bpe.SubwordNMTBPE,
    }
    steps = [encoder_classes[name](flags) for name in (tools.tokenizer, tools.bpe) if name]

    def encode(line):
        for step in steps:
            line = step.encode(line)
        return line

    return encode


def write_data_directory(directory, tools):
    """Binarize ``TEXT`` with fairseq's classes. The last five pairs are the dev set."""
    directory.mkdir()
    for lang, lines in TEXT.items():
        dictionary, encoded = Dictionary(), list(map(build_fairseq_encoder(tools, lang), lines))
        for split, part in {"train": encoded[:-5], "valid": encoded[-5:]}.items():
            prefix = directory / f"{split}.en-ja.{lang}"
            builder = make_builder(f"{prefix}.bin", "mmap", vocab_size=1000)
            for line in part:
                builder.add_item(dictionary.encode_line(line))
            builder.finalize(f"{prefix}.idx")
        dictionary.save(str(directory / f"dict.{lang}.txt"))
    return directory


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    base, both = tmp_path_factory.mktemp("labs"), TEXT["en"] + TEXT["ja"]
    joint = train_sentencepiece(base / "joint.model", both, 340, byte_fallback=True)
    for lang, lines in TEXT.items():
        codes = io.StringIO()
        learn_bpe(io.StringIO("\n".join(lines)), codes, 30)
        write_file(base / f"codes.{lang}", codes.getvalue())
    codes = str(base / "codes.{lang}")
    tools = {
        "sentencepiece": TextTools(bpe="sentencepiece", sentencepiece_model=joint),
        "codes": TextTools("moses", "subword_nmt", bpe_codes=codes),
        "words": TextTools("moses", moses_no_dash_splits=True, moses_no_escape=True),
    }
    return {name: (write_data_directory(base / name, tool), tool) for name, tool in tools.items()}


@pytest.mark.parametrize("subword_type", ["sentencepiece", "codes", "words"])
def test_tokens_match_fairseq_before_and_after_export(subword_type, data_directories, tmp_path):
    path, tools = data_directories[subword_type]
    plain = DataDirectory(path, tools)
    assert (plain.languages, plain.is_prepared, plain.reads_raw_text) == (("en", "ja"), False, True)
    plain.export(tmp_path / "a")
    exported = DataDirectory((tmp_path / "a").rename(tmp_path / "moved"))
    assert str(path.parent) not in (exported.root / "manifest.json").read_text()
    assert exported.scoring_options == {"lang": "ja", "tokenized": False, "lowercase": False}
    for lang in TEXT:
        expected = [line.split() for line in map(build_fairseq_encoder(tools, lang), LINES)]
        for pipeline in (plain.get_pipeline(lang), exported.get_pipeline(lang)):
            assert list(map(pipeline.encode, LINES)) == expected
            assert [len(pipeline.get_token_words(line)) for line in LINES] == list(
                map(len, expected)
            )
    line = 'The well-known cat\'s "R & D" slept.'
    assert plain.get_pipeline("en").decode(plain.get_pipeline("en").encode(line)) == line


def test_byte_and_unknown_tokens_are_decoded(data_directories):
    pipeline = DataDirectory(*data_directories["sentencepiece"]).get_pipeline("ja")
    tokens = pipeline.encode("猫🐈")
    assert "<0xF0>" in tokens and pipeline.decode([*tokens, "<unk>", "<0x0A>"]) == "猫🐈<unk>"
    assert set(pipeline.get_token_words("Zebras ran")) == {"Zebras", "ran"}


def test_fastbpe_codes_need_no_other_package(tmp_path):
    codes = write_file(tmp_path / "codes", ["l o 9", "lo w</w> 5", "e r</w> 4"])
    for lang in TEXT:
        write_file(tmp_path / f"dict.{lang}.txt", ["low 5", "lo@@ 4", "w@@ 4", "er 4"])
    directory = DataDirectory(tmp_path, TextTools(bpe="fastbpe", bpe_codes=codes), ("en", None))
    assert directory.get_pipeline("ja").encode("low lower") == ["low", "lo@@", "w@@", "er"]
    assert directory.scoring_options["tokenized"]
    with pytest.raises(InputError, match="subword_nmt has two fields"):
        DataDirectory(
            tmp_path, TextTools(bpe="subword_nmt", bpe_codes=codes), (*TEXT,)
        ).get_pipeline("en")
    with pytest.raises(InputError, match="cannot tell the source and the target"):
        DataDirectory(tmp_path)


def test_mismatched_subword_model_is_rejected(data_directories, tmp_path):
    def assert_rejected(subword_type, cause, lang="en", **flags):
        with pytest.raises(InputError, match=cause):
            DataDirectory(data_directories[subword_type][0], TextTools(**flags)).get_pipeline(lang)

    other = train_sentencepiece(tmp_path / "other.model", TEXT["en"], 40)
    assert_rejected(
        "sentencepiece", "cannot produce", bpe="sentencepiece", sentencepiece_model=other
    )
    assert_rejected("codes", "does not belong", bpe="sentencepiece", sentencepiece_model=other)
    english = data_directories["codes"][1].get_model_path("en")
    assert_rejected("codes", "write {lang}", "ja", bpe="subword_nmt", bpe_codes=english)
    longer = io.StringIO()
    learn_bpe(io.StringIO("\n".join(TEXT["en"])), longer, 90)
    longer = write_file(tmp_path / "longer", longer.getvalue())
    assert_rejected("codes", "segments the training text", bpe="subword_nmt", bpe_codes=longer)
    assert_rejected("codes", "not a valid model", bpe="sentencepiece", sentencepiece_model=longer)
    assert_rejected("codes", "with --bpe-codes FILE", tokenizer="moses")
    assert_rejected("sentencepiece", "--sentencepiece-model FILE")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"bpe": "sentencepiece"}, "give --sentencepiece-model FILE"),
        ({"bpe_codes": "codes"}, "goes with --bpe subword_nmt or fastbpe"),
        ({"bpe": "gpt2"}, "--bpe gpt2 is not supported"),
        ({"moses_no_escape": True}, "go with --tokenizer moses"),
    ],
)
def test_inconsistent_flags_are_rejected(flags, cause):
    with pytest.raises(InputError, match=cause):
        TextTools(**flags)


def read_token_ids(prefix):
    dataset = MMapIndexedDataset(str(prefix))
    return [dataset[i].tolist() for i in range(len(dataset))]


def test_like_encodes_monolingual_text_with_existing_token_ids(data_directories, tmp_path):
    (path, tools), new = data_directories["sentencepiece"], generate_sentences(40, seed=5)[1]
    mono, out = write_file(tmp_path / "mono", [*new, TEXT["ja"][-1]]), tmp_path / "out"
    flags = ["--like", path, *str(tools).split(), "--mono", mono, "--out", out]
    text = run_command("dynfusion", "prepare", flags).stdout
    assert "no --valid: 3 lines of --mono were held out" in text

    dictionary, encode = (
        Dictionary.load(str(path / "dict.ja.txt")),
        build_fairseq_encoder(tools, "ja"),
    )
    ids = [dictionary.encode_line(encode(line), add_if_not_exist=False).tolist() for line in new]
    assert read_token_ids(out / "lm" / "valid")[:2] == ids[::20]
    assert read_token_ids(out / "lm" / "train") == ids[1:20] + ids[21:]
    assert (out / "lm" / "dict.txt").read_bytes() == (path / "dict.ja.txt").read_bytes()
    assert "contradicts --like" in get_error_message("dynfusion", "prepare --subword bpe", flags)


def test_like_excludes_existing_dev_set(data_directories, tmp_path):
    path, tools = data_directories["codes"]
    valid = write_file(tmp_path / "dev.ja", TEXT["ja"][:2])
    mono = write_file(tmp_path / "mono", TEXT["ja"])
    for name, valid_path in {"a": valid, "b": tmp_path / "dev"}.items():
        report = prepare(like=path, tools=tools, mono=mono, valid=valid_path, out=tmp_path / name)
        assert report["splits"]["mono"]["dropped"] == {"in_valid": 2, "in_like": 5}


@pytest.mark.parametrize("options", [{}, {"subword": "sentencepiece", "lm_subword": "none"}])
def test_like_reproduces_prepared_directory(options, tmp_path):
    data = PreparedCorpus(
        tmp_path, *generate_sentences(30), valid=generate_sentences(3, seed=1), **options
    )
    files = {"train": tmp_path / "train", "valid": tmp_path / "dev"}
    prepare(like=data.out / "translation", **files, out=tmp_path / "again")
    assert snapshot_directory(tmp_path / "again") == snapshot_directory(data.out)
    prepare(Settings("ja", "en"), like=data.out, **files, out=tmp_path / "back")
    back = tmp_path / "back"
    assert read_token_ids(back / "lm" / "train") == read_token_ids(
        data.out / "translation" / "train.en-ja.en"
    )
    assert json.loads((back / "manifest.json").read_bytes())["settings"]["target_lang"] == "en"


def test_like_rejects_invalid_options(tmp_path):
    data = PreparedCorpus(tmp_path, *generate_sentences(30))
    before, mono = (
        snapshot_directory(data.out),
        write_file(tmp_path / "mono", generate_sentences(30, seed=1)[0]),
    )
    pairs = write_pair(tmp_path / "new", *generate_sentences(3, seed=2))
    for cause, options in {
        "looks like en": {"mono": mono},
        "are unknown to": {
            "mono": write_file(tmp_path / "short", ["погода хорошая", "идёт дождь"])
        },
        "drop --tokenizer moses": {"mono": mono, "tools": TextTools("moses")},
        "is the directory of --like": {"mono": mono, "out": data.out, "overwrite": True},
        "--target-lang de contradicts": {"mono": mono, "settings": Settings("en", "de")},
        "give --valid": {"train": pairs},
        "give --train, or --mono": {"valid": pairs},
    }.items():
        with pytest.raises(InputError, match=cause):
            prepare(like=data.out, **{"out": tmp_path / "other", **options})
    with pytest.raises(InputError, match="holds data already"):
        DataDirectory(data.out).export(shutil.copytree(data.out, tmp_path / "copy"))
    assert snapshot_directory(data.out) == before and not (tmp_path / "other").exists()
