"""Tables, JSONL and TMX yield the same pairs as plain files, or an error that names the cause."""

import csv
import gzip
import io
import json

import pytest
from raw_corpus import PreparedCorpus, generate_sentences, snapshot_directory, write_file

from fairseq_dynfusion import InputError, Settings, prepare
from fairseq_dynfusion.preparing.corpus import read_mono, read_pairs, read_side

PAIRS = [('"Go," he said.', "「行け」"), ("R&D <b>", "研究 開発")]
LANGUAGES = ("en", "ja")
TMX = """<?xml version="1.0" encoding="{}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx><header><note>no text</note></header><body>
<tu><tuv xml:lang="ja-JP"><seg>「<bpt i="1">&lt;i></bpt>行け<ept i="1">&lt;/i></ept>」</seg></tuv>
    <tuv xml:lang="EN-US"><prop type="x">no text</prop><seg>"Go,"
    <hi>he</hi> said.</seg></tuv></tu>
<tu><tuv xml:lang="de"><seg>nur Deutsch</seg></tuv></tu>
<tu><tuv lang="en-GB"><seg>R&amp;D <![CDATA[<b>]]></seg></tuv>
    <tuv lang="ja"><seg>研究&#32;開発</seg></tuv></tu>
</body></tmx>"""
UTF8_TMX = TMX.format("UTF-8")
REVERSED_ROWS = [f"{ja}\t{en}" for en, ja in PAIRS]
TSV_WITH_IDS = ["id\tJA\ten", *(f"7\t{row}" for row in REVERSED_ROWS)]
JSONL = [json.dumps({"id": 1, "ja": ja, "en": en + "\n"}) for en, ja in PAIRS]


def format_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def format_tmx(*units):
    """Each unit maps language codes to segments."""
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    body = "\n".join(f"<tu>{''.join(map(variant, unit, unit.values()))}</tu>" for unit in units)
    return f"<tmx><body>{body}</body></tmx>"


PATH_SETTINGS = {
    "ids.tsv": TSV_WITH_IDS,
    "compressed.tsv.gz": gzip.compress("\n".join(TSV_WITH_IDS).encode()),
    "sheet.TSV": '\ufeffsrc\ttgt\r\n"""Go,"" he said."\t「行け」\t\r\n\t\r\nR&D <b>\t研究 開発',
    "quoted.tsv": format_csv([LANGUAGES, *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "names.tsv": ["Japanese\tEnglish", *REVERSED_ROWS],
    "autonyms.tsv": ["日本語\t英語", *REVERSED_ROWS],
    "regions.tsv": ["Japanese (Japan)\tEnglish (United States)", *REVERSED_ROWS],
    "roles.tsv": ["Target text\tSource text", *REVERSED_ROWS],
    "roles_and_codes.tsv": ["Source (ja-JP)\ttext_en", *REVERSED_ROWS],
    "title.tsv": ["Client memory\t", "Exported:\t2024-01-05", "", "ja\ten", *REVERSED_ROWS],
    "concatenated.tsv": ["ja\ten", REVERSED_ROWS[0], "ja\ten", REVERSED_ROWS[1]],
    "language_columns.tsv": [f"1\tjpn\t{ja}\t2\teng\t{en}" for en, ja in PAIRS],
    "comma.csv": format_csv([LANGUAGES, *PAIRS]),
    "semicolon.csv": format_csv([LANGUAGES, *PAIRS], delimiter=";"),
    "directive.csv": "sep=;\n" + format_csv([LANGUAGES, *PAIRS], delimiter=";"),
    "line_break.csv": format_csv([LANGUAGES, PAIRS[0], ("R&D\n<b>", "研究 開発")]),
    "flat.jsonl": JSONL,
    "nested.jsonl": [json.dumps({"translation": dict(zip(LANGUAGES, p))}) for p in PAIRS] + [""],
    "memory.tmx": UTF8_TMX,
    "utf16.tmx": TMX.format("UTF-16").encode("utf-16"),
    "tmx.xml": UTF8_TMX,
    "utf16_tmx.txt": TMX.format("UTF-16").encode("utf-16"),
    "tsv.txt": TSV_WITH_IDS,
    "csv.txt": format_csv([LANGUAGES, *PAIRS]),
    "jsonl.txt": JSONL,
}


@pytest.mark.parametrize("name", PATH_SETTINGS)
def test_each_format_yields_the_same_pairs_and_targets(name, tmp_path):
    path = write_file(tmp_path / name, PATH_SETTINGS[name])
    assert list(read_pairs(path, LANGUAGES)) == PAIRS
    assert read_side(path, LANGUAGES, 0) == [source for source, _ in PAIRS]
    plain = write_file(tmp_path / "more.txt", ["猫"])
    assert list(read_mono([path, plain], "ja")) == ["「行け」", "研究 開発", "猫"]


@pytest.mark.parametrize("name", ["tsv.txt", "jsonl.txt", "tmx.xml"])
def test_format_of_standard_input_is_detected(name, tmp_path, monkeypatch):
    content = write_file(tmp_path / name, PATH_SETTINGS[name]).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert list(read_mono("-", "ja")) == ["「行け」", "研究 開発"]


@pytest.mark.parametrize(
    "content, expected",
    [
        ('"Go."\t行け\nHi\tやあ\n', [('"Go."', "行け"), ("Hi", "やあ")]),
        ('Say\t"言え\nHi\tやあ"\n', [("Say", '"言え'), ("Hi", 'やあ"')]),
        ('"Go,\nnow"\t行け\nHi\tやあ\n', [("Go, now", "行け"), ("Hi", "やあ")]),
        ('"Go\tnow"\t行け\nHi\tやあ\n', [("Go now", "行け"), ("Hi", "やあ")]),
        ('"Go, now"\t行け\n"Hi, you"\tやあ\n', [("Go, now", "行け"), ("Hi, you", "やあ")]),
        ("17\tGo\t行け\t0.9\n18\tHi\tやあ\t0.8\n", [("Go", "行け"), ("Hi", "やあ")]),
        ("Go ||| 行け\nHi ||| やあ\n", [("Go", "行け"), ("Hi", "やあ")]),
        ("English\t英語\nHi\tやあ\n", [("English", "英語"), ("Hi", "やあ")]),
        ("Japanese food\t和食\n", [("Japanese food", "和食")]),
    ],
)
def test_headerless_table(content, expected, tmp_path):
    assert list(read_pairs(write_file(tmp_path / "a.tsv", content), LANGUAGES)) == expected


def test_language_column_filters_monolingual_rows(tmp_path):
    rows = ["1\teng\tGo.\tann", "2\tjpn\t行け\tbob", "3\teng\tHi.\tann"]
    assert list(read_mono(write_file(tmp_path / "sentences.csv", rows), "en")) == ["Go.", "Hi."]
    records = [json.dumps({"lang": row.split()[1], "text": row.split()[2]}) for row in rows]
    assert list(read_mono(write_file(tmp_path / "a.jsonl", records), "en")) == ["Go.", "Hi."]


@pytest.mark.parametrize(
    "lines",
    [
        ["1.\tOpen the lid.", "2.\tPress start.", "•\tWait."],
        ["Yes, sir", "No, thanks", "English, please"],
        ["{0} files", "{name}: hello", '{"a": 1} is JSON', "[1] Smith"],
        ["<b>Bold</b>", "Export a <tmx> file."],
    ],
)
def test_plain_text_is_not_mistaken_for_another_format(lines, tmp_path):
    path = write_file(tmp_path / "a.txt", lines)
    assert list(read_mono(path, "en", normalize=False)) == lines


def test_table_yields_the_same_directory_as_plain_files(tmp_path):
    plain = PreparedCorpus(tmp_path, *generate_sentences(9))
    table = write_file(tmp_path / "pairs.txt", list(map("\t".join, zip(*generate_sentences(9)))))
    prepare(Settings(*LANGUAGES, keep_overlap=True), train=table, valid=table, out=tmp_path / "b")
    assert snapshot_directory(tmp_path / "b") == snapshot_directory(plain.out)


@pytest.mark.parametrize(
    "languages", [("en_XX", "ja_XX"), ("eng_Latn", "jpn_Jpan"), ("__en__", "__ja__")]
)
@pytest.mark.parametrize("name", ["memory.tmx", "names.tsv", "flat.jsonl"])
def test_model_language_codes(name, languages, tmp_path):
    assert list(read_pairs(write_file(tmp_path / name, PATH_SETTINGS[name]), languages)) == PAIRS


def test_regional_variants_are_distinguished(tmp_path):
    unit = {"zh-CN": "猫", "zh-TW": "貓", "pt-BR": "trem", "pt-PT": "comboio", "de-CH": "Zug"}
    path = write_file(tmp_path / "a.tmx", format_tmx(unit))
    assert list(read_pairs(path, ("zh_TW", "zh_CN"))) == [("貓", "猫")]
    assert list(read_pairs(path, ("zho_Hant", "pt_BR"))) == [("貓", "trem")]
    assert list(read_pairs(path, ("de_DE", "pt_PT"))) == [("Zug", "comboio")]
    with pytest.raises(InputError, match="no translation unit in de and zh_HK"):
        list(read_pairs(path, ("de", "zh_HK")))
    with pytest.raises(InputError, match="line 1: 'pt-BR' and 'pt-PT' each match the language pt"):
        list(read_pairs(path, ("de", "pt")))
    write_file(path, format_tmx({"zh-CN": "猫"}, {"zh-TW": "貓"}))
    with pytest.raises(InputError, match="line 2: 'zh-TW' and the earlier 'zh-CN'"):
        list(read_mono(path, "zh"))


@pytest.mark.parametrize(
    "segment, expected",
    [
        ('use<ph type="lb"/>it', "use it"),
        ("use<ph>&lt;br/></ph>it", "use it"),
        ("use<ut>\\line </ut>it", "use it"),
        ('use<ph x="1"/>it<ph x="2"/>.', "use it."),
        ('車を<ph type="lb"/>使う', "車を使う"),
        ("<ph>&lt;b></ph>n<ph>&lt;/b></ph>urse", "nurse"),
        ('<bpt type="bold">&lt;b></bpt>n<ept>&lt;/b></ept>urse', "nurse"),
    ],
)
def test_tmx_inline_codes(segment, expected, tmp_path):
    path = write_file(tmp_path / "a.tmx", format_tmx({"en": segment}))
    assert list(read_mono(path, "en")) == [expected]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.tsv", "a\t猫\nb\tc\t犬\n", "line 2: 3 column"),
        ("a.tsv", "a\t猫\nb\n", "line 2: 1 column"),
        ("a.tsv", "a\t猫\tnoun\n", "line 1: 3 column.*add a header"),
        ("a.tsv", "Report\t\ncat\t猫\n", "line 1: 'Report' may be a title"),
        ("a.tsv", "b\t犬\nja\ten\n猫\ta\n", "line 2 is a header"),
        ("a.tsv", "French\tGerman\nchat\tKatze\n", "line 1: the header.*French"),
        ("a.tsv", "English\tKommentar\ncat\tgut\n", "line 1: the header"),
        ("a.tsv", "en-US\ten-GB\tja\ncolor\tcolour\t色\n", "'en-US' and 'en-GB' each match"),
        ("a.csv", 'en,ja\n"Go," he said,行け\n', "line 2: invalid quoting"),
        ("a.csv", "en,ja\nGo,行け\nHi, you,やあ\n", "line 3: 3 column"),
        ("a.txt", "a cat\n", "is plain text, but must contain both en and ja"),
        ("a.json", '[\n {"en": "a", "ja": "猫"}\n]', "is a JSON array"),
        ("a.xml", '<?xml version="1.0"?>\n<xliff/>', "is XML other than TMX"),
        ("a.jsonl", '{"en": "a", "ja": "猫"}\n{"en": "b",', "line 2: not JSON"),
        ("a.jsonl", '{"en": "a", "de": "b"}', "line 1: no valid text for en and ja"),
        ("a.jsonl", '{"en": "a", "ja": ["猫"]}', "line 1: no valid text"),
        ("a.jsonl", '{"en": "a", "ja": "\\ud83d"}', "line 1: no valid text"),
        pytest.param("a.jsonl", '{"en":' + "[" * 10**6, "nested too deeply", id="deep JSON"),
        ("a.tmx", UTF8_TMX[:-9], "export it again, complete"),
        ("a.tmx", UTF8_TMX.replace('"ja', '"fr'), "its languages are: EN-US, de, en-GB, fr"),
        ("a.tmx", UTF8_TMX.replace("&amp;", "&nbsp;"), "the entity 'nbsp'"),
        ("a.xml", '<!DOCTYPE tmx [<!ENTITY a "aaaa">]><tmx>&a;</tmx>', "the entity 'a'"),
    ],
)
def test_error_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        list(read_pairs(write_file(tmp_path / name, content), LANGUAGES))


def test_table_is_rejected_where_plain_text_is_required(tmp_path):
    table = write_file(tmp_path / "a.en", REVERSED_ROWS)
    write_file(tmp_path / "a.ja", ["猫", "犬"])
    with pytest.raises(InputError, match=r"a\.en is a table"):
        list(read_pairs(tmp_path / "a", LANGUAGES))
    with pytest.raises(InputError, match=r"a\.en is a table"):
        read_side(table, (None, "ja"), 1)
