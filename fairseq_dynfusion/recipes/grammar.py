"""Writes a generated English-Japanese-German corpus from a small grammar. It is not real text.

No sentence occurs twice, so dev and test hold only sentences that no model has seen. The
subdirectory domain/ has the text of a client, whose compound nouns the general corpus lacks.
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from typing import NamedTuple

from ..io.files import atomic_write

SPLIT_SIZES = {"dev": 100, "test": 200, "train": 3000, "mono": 8000}
DOMAIN_SPLIT_SIZES = {"dev": 100, "test": 200, "memory": 300, "mono": 1000}


class Phrase(NamedTuple):
    en: str = ""
    ja: str = ""
    de: str = ""


LANGUAGES = Phrase._fields


def parse_phrases(text: str) -> list[Phrase]:
    return [Phrase(*entry.strip().split("=")) for entry in text.split(",")]


PEOPLE = parse_phrases(
    "teacher=先生=der Lehrer, student=学生=die Studentin, doctor=医者=die Ärztin,"
    "child=子供=das Kind, writer=作家=der Autor, singer=歌手=die Sängerin, farmer=農家=der Bauer,"
    "lawyer=弁護士=die Anwältin, painter=画家=der Maler, nurse=看護師=der Pfleger"
)
LOCATIONS = parse_phrases(
    "in Kyoto=京都=in Kyoto, in Tokyo=東京=in Tokio, at the station=駅=am Bahnhof,"
    "in the park=公園=im Park, at school=学校=in der Schule,"
    "in the library=図書館=in der Bibliothek, at the hospital=病院=im Krankenhaus"
)
# Nouns, with the German article in the accusative, and the adjectives that go with them.
TEXTS = (
    parse_phrases(
        "book=本=das Buch, letter=手紙=den Brief, novel=小説=den Roman, poem=詩=das Gedicht,"
        "report=報告書=den Bericht"
    ),
    parse_phrases(
        "long=長い=lange, short=短い=kurze, difficult=難しい=schwierige, famous=有名な=berühmte"
    ),
)
FOODS = (
    parse_phrases(
        "fish=魚=den Fisch, bread=パン=das Brot, rice=ご飯=den Reis, meat=肉=das Fleisch,"
        "soup=スープ=die Suppe"
    ),
    parse_phrases(
        "hot=熱い=heiße, cold=冷たい=kalte, delicious=おいしい=leckere, cheap=安い=billige"
    ),
)
GOODS = (
    parse_phrases(
        "car=車=das Auto, watch=時計=die Uhr, camera=カメラ=die Kamera, bag=鞄=die Tasche,"
        "desk=机=den Tisch"
    ),
    parse_phrases("new=新しい=neue, old=古い=alte, red=赤い=rote, small=小さい=kleine"),
)
VERBS = [  # the plain form, the past, and the objects that it takes
    (parse_phrases("read=読み=lesen, read=読み=gelesen"), TEXTS),
    (parse_phrases("write=書き=schreiben, wrote=書き=geschrieben"), TEXTS),
    (parse_phrases("eat=食べ=essen, ate=食べ=gegessen"), FOODS),
    (parse_phrases("make=作り=machen, made=作り=gemacht"), FOODS),
    (parse_phrases("buy=買い=kaufen, bought=買い=gekauft"), GOODS),
    (parse_phrases("sell=売り=verkaufen, sold=売り=verkauft"), GOODS),
    (parse_phrases("use=使い=benutzen, used=使い=benutzt"), GOODS),
]
# The client's domain. Its compounds consist of general words, so that no token is unknown.
DOMAIN_PEOPLE = parse_phrases(
    "student writer=学生作家=der Jungautor, student painter=学生画家=die Kunststudentin,"
    "child singer=子供歌手=der Kindersänger, student lawyer=学生弁護士=die Jurastudentin,"
    "hospital nurse=病院看護師=der Krankenpfleger"
)
DOMAIN_TEXTS = parse_phrases(
    "school report=学校報告書=den Schulbericht, hospital report=病院報告書=den Klinikbericht,"
    "library report=図書館報告書=den Bibliotheksbericht, Kyoto novel=京都小説=den Kyoto-Roman,"
    "Tokyo novel=東京小説=den Tokio-Roman"
)
DOMAIN_VERBS = [(forms, (DOMAIN_TEXTS, TEXTS[1])) for forms, objects in VERBS if objects is TEXTS]
PAST = parse_phrases(
    "yesterday=昨日=gestern, last week=先週=letzte Woche, last year=去年=letztes Jahr"
)
FUTURE = parse_phrases(
    "tomorrow=明日=morgen, next week=来週=nächste Woche, next year=来年=nächstes Jahr"
)
TEMPLATES = [  # English, the Japanese ending, German, and the times that go with them
    ("{who} {past} {rest}.", "ました。", "{who} hat {rest} {past}.", PAST),
    ("{who} did not {plain} {rest}.", "ませんでした。", "{who} hat {rest} nicht {past}.", PAST),
    ("did {who} {plain} {rest}?", "ましたか。", "hat {who} {rest} {past}?", PAST),
    ("{who} will {plain} {rest}.", "ます。", "{who} wird {rest} {plain}.", FUTURE),
    ("{who} will not {plain} {rest}.", "ません。", "{who} wird {rest} nicht {plain}.", FUTURE),
    ("will {who} {plain} {rest}?", "ますか。", "wird {who} {rest} {plain}?", FUTURE),
]


def generate_sentence(rng: random.Random, in_domain: bool = False) -> Phrase:
    def sample_optional(choices: list[Phrase], particle: str = "") -> Phrase:
        en, ja, de = rng.choice(choices)
        return Phrase(f" {en}", ja + particle, f" {de}") if rng.random() < 0.6 else Phrase()

    (plain, past), (nouns, adjectives) = rng.choice(DOMAIN_VERBS if in_domain else VERBS)
    english, ending, german, times = rng.choice(TEMPLATES)
    person, noun = rng.choice(DOMAIN_PEOPLE if in_domain else PEOPLE), rng.choice(nouns)
    adjective, location, time = (
        sample_optional(adjectives),
        sample_optional(LOCATIONS, "で"),
        sample_optional(times, "、"),
    )

    rest = f"the{adjective.en} {noun.en}{location.en}{time.en}"
    en = english.format(who=f"the {person.en}", plain=plain.en, past=past.en, rest=rest)
    ja = f"{time.ja}{person.ja}は{location.ja}{adjective.ja}{noun.ja}を{plain.ja}{ending}"
    article, head_noun = noun.de.split()
    inflection = "n" if adjective.de and article == "den" else ""
    rest = f"{article}{adjective.de}{inflection} {head_noun}{time.de}{location.de}"
    de = german.format(who=person.de, plain=plain.de, past=past.de, rest=rest)
    return Phrase(en[0].upper() + en[1:], ja, de[0].upper() + de[1:])


def write_corpus(output_directory: Path) -> None:
    """Write SPLIT.LANG and domain/SPLIT.LANG to ``output_directory``, deterministically."""
    rng, seen = random.Random(0), set()
    texts = {"README": [str(__doc__).strip()]}
    domain_sizes = {f"domain/{split}": size for split, size in DOMAIN_SPLIT_SIZES.items()}
    for split, size in (SPLIT_SIZES | domain_sizes).items():
        rows: list[Phrase] = []
        while len(rows) < size:
            if (row := generate_sentence(rng, split in domain_sizes)) not in seen:
                seen.add(row)
                rows.append(row)
        texts.update({f"{split}.{x}": [getattr(row, x) for row in rows] for x in LANGUAGES})
    for name, lines in texts.items():
        with atomic_write(output_directory / name) as file:
            file.writelines(f"{line}\n" for line in lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    write_corpus(parser.parse_args().output_directory)
