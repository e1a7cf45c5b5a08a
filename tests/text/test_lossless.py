"""Lossless tokenization round-trips every normalized line, in any script."""

import pytest
import torch
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_corpus import PreparedCorpus, generate_sentences

from fairseq_dynfusion import Settings
from fairseq_dynfusion.io.lines import normalize
from fairseq_dynfusion.lm.vocabulary_adapters.detokenized_text import detokenize_marked_word
from fairseq_dynfusion.lm.vocabulary_adapters.factory import build_vocabulary_adapter
from fairseq_dynfusion.text.data_directory import DataDirectory
from fairseq_dynfusion.text.escaping import SPECIAL_TOKENS
from fairseq_dynfusion.text.markers import has_markers, strip_markers
from fairseq_dynfusion.text.pipeline import Pipeline

LINES = {
    "th": "แม่ซื้อข้าวที่ตลาด (เมื่อวาน) ๒๕ บาท",
    "fa": "من کتاب\u200cها را می\u200cخوانم، تو چطور؟",
    "ar": "قالَ: «مرحبًا»، ثم ذهب إلى الـ3 محطات.",
    "ru": "Он сказал: «кто-то пришёл» — и т. д.",
    "uk": "Кіт з’їв м'ясо.",
    "tr": "Yarın İzmir'e gidiyorum.",
    "hi": "मैं क्\u200dया पढ़ूँ? वह घर गया।",
    "zh": "他说：“你好”，用 iPhone 15 拍了3.5张。",
    "ko": "서울(首爾)에 갔다.",
    "fr": "L'été : « très » chaud , n'est-ce pas ?",
    "ja": "Ðà Nẵng へ 10 km と10km、 Ｎｅｗ Ｙｏｒｋ 👩\u200d🔬👋🏽。",
}
EDGE_CASE_TOKENS = [
    "￭",
    "￮",
    "￬",
    "&#65517;",
    "&#64;",
    "&",
    "</s>",
    "<unk>",
    "@@",
    "@",
    "▁",
    "</w>",
    "DOTMULTI",
]
EDGE_CASE_TOKENS += ["the", "The", "we", "..", "'", '"', "(", "Ð", "ß", "ǆ", "a" * 30]
ALPHABET = "".join(sorted(set("".join(LINES.values()))))
TEXT = st.lists(
    st.one_of(
        st.sampled_from(EDGE_CASE_TOKENS),
        st.just(" "),
        st.text(ALPHABET, min_size=1, max_size=5),
        st.characters(exclude_categories=["Cs"]),
    ),
    max_size=14,
).map("".join)


@pytest.fixture(scope="module")
def data_directories(tmp_path_factory):
    en, ja = generate_sentences(30)
    extra_lines = [*LINES.values(), "Then we left.", " ".join(EDGE_CASE_TOKENS)] * 2
    subword_types = ("none", "bpe", "sentencepiece")
    return [
        PreparedCorpus(
            tmp_path_factory.mktemp(name), en + extra_lines, ja + extra_lines, subword=name
        )
        for name in subword_types
    ]


@pytest.fixture(scope="module")
def pipelines(data_directories):
    return [data.get_pipeline(lang) for data in data_directories for lang in ("en", "ja")]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(TEXT)
def test_any_line_round_trips(pipelines, text):
    for pipeline in pipelines:
        subwords = pipeline.encode(text)
        assert pipeline.decode(subwords) == normalize(text)
        assert " ".join(subwords).split() == subwords and not set(subwords) & set(SPECIAL_TOKENS)
        assert pipeline.join(subwords) == pipeline.words(text)
        assert len(pipeline.get_token_words(text)) == len(subwords)


@pytest.mark.parametrize("lang", LINES)
def test_each_language_round_trips_with_its_tokenizer(lang):
    pipeline = Pipeline(Settings("en", lang), lang)
    assert pipeline.decode(pipeline.encode(LINES[lang])) == LINES[lang]


def test_stored_token_ids_decode_to_training_text(data_directories):
    for data in data_directories:
        for lang in ("en", "ja"):
            assert data.texts(lang)[30:41] == list(map(normalize, LINES.values()))


@pytest.mark.parametrize(
    "side, line, words",
    [
        (0, 'The cat (a "stray") isn\'t in.', 'the cat (￭ a "￭ stray ￭" ￭) isn ￭\'t in ￭.'),
        (0, "the cat , The end", "￬ the cat , The end"),
        (0, "ข้าว کتاب\u200cها 👋🏽", "ข้าว کتاب\u200cها 👋🏽"),
        (1, "猫はNew Yorkで3.5万円。", "猫 は New York で 3 ￭.￭ 5 万 円 。"),
        (1, "京都 奈良の寺", "京都 ￮ 奈良 の 寺"),
        (1, "猫 が 寝 た 。", "猫 ￮が ￮寝 ￮た ￮。"),
    ],
)
def test_only_non_default_spacing_and_case_get_markers(pipelines, side, line, words):
    assert pipelines[side].words(line) == words.split()


def test_scored_words_match_thesis_tokenization(data_directories, tmp_path):
    thesis = PreparedCorpus(
        tmp_path, *generate_sentences(30), tokenization="thesis", subword="none"
    )
    lines = {"en": "The cat (a stray) isn't in.", "ja": "京都 奈良で3.5万円。"}
    for lang, line in lines.items():
        for pipeline in (data.get_pipeline(lang) for data in data_directories):
            words = thesis.get_pipeline(lang).words(line)
            assert pipeline.get_scored_words(pipeline.encode(line)) == words
            assert strip_markers(pipeline.words(line)) == words and not has_markers("".join(words))


def test_misplaced_markers_are_removed_from_output(pipelines):
    subwords = ["￭,", "￮", "￮", "Tom", "￬", "sat", "￭", "￭.￭", "￮"]
    assert pipelines[0].decode(subwords) == ", Tom sat."


def test_out_of_vocabulary_marker_is_dropped_from_model_input(tmp_path):
    valid = ["the cat slept."], ["猫が 庭で眠った。"]
    data = PreparedCorpus(tmp_path, *generate_sentences(30), valid=valid, subword="none")
    assert data.splits["valid"]["unknown"] == {"source": 0, "target": 0, "lm": 0}
    for lang, (line,) in zip(("en", "ja"), valid):
        assert [DataDirectory(data.out).get_pipeline(lang).encode(line)] == data.read_tokens(
            lang, "valid"
        )


def test_unknown_word_replacement_phrase_round_trips(pipelines):
    for pipeline in pipelines:
        for phrase in ("New York", "京都 駅", "a￭b@@"):
            assert pipeline.decode(pipeline.encode_phrase(phrase)) == phrase


@pytest.mark.parametrize("line", ['"The end," we said (R&D ￭).', "the cat 猫 , 犬と"])
def test_pretrained_lm_input_equals_original_line(pipelines, line):
    words = pipelines[0].words(line)
    assert (
        "".join(detokenize_marked_word(words[:i], word)[0] for i, word in enumerate(words)) == line
    )


def test_pretrained_lm_output_is_equal_with_and_without_markers(tmp_path):
    pytest.importorskip("transformers")
    import tiny_hf

    source, lm_outputs = tiny_hf.save_model(tmp_path), []
    for subwords in ("sa@@ kura ￭, ka ￭.", "sa@@ kura , ka ."):
        target = toy.build_dictionary(subwords.split())
        tokens = torch.tensor([[target.eos(), *map(target.index, subwords.split())]])
        lm_outputs.append(build_vocabulary_adapter(source, None, target)(tokens))
    torch.testing.assert_close(*lm_outputs)


def test_pretokenized_text_keeps_literal_markers(tmp_path):
    data = PreparedCorpus(tmp_path, ["a ￭, b"], ["猫 ￮ 犬"], subword="none", pretokenized=True)
    assert data.read_tokens("en") + data.read_tokens("ja") == [["a", "￭,", "b"], ["猫", "￮", "犬"]]
    assert data.texts("en") == ["a ￭, b"]
