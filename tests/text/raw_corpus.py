"""Small raw corpora, prepared and then read back with fairseq's own classes."""

import random

from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_dynfusion import Settings, prepare
from fairseq_dynfusion.text.pipeline import Pipeline

ANIMALS = {"cat": "猫", "dog": "犬", "sparrow": "雀", "monkey": "猿", "rabbit": "兎"}
PLACES = {"garden": "庭", "library": "図書館", "station": "駅", "temple": "寺"}
VERBS = {"slept": "眠った", "played": "遊んだ", "waited": "待った"}


def generate_sentences(n, seed=0):
    """Return ``n`` English sentences and their Japanese translations."""
    rng, pairs = random.Random(seed), []
    for _ in range(n):
        (animal, a), (place, p), (verb, v) = (
            rng.choice(list(table.items())) for table in (ANIMALS, PLACES, VERBS)
        )
        year = rng.randrange(1000, 2000)
        pairs.append(
            (f"The {animal} {verb} at the {place} in {year}.", f"{year}年に{a}が{p}で{v}。")
        )
    return tuple(map(list, zip(*pairs)))


def write_file(path, content):
    """``content`` is a list of lines, or the whole file as text or bytes."""
    if isinstance(content, list):
        content = "".join(f"{line}\n" for line in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_pair(prefix, en, ja):
    write_file(prefix.with_suffix(".en"), en)
    write_file(prefix.with_suffix(".ja"), ja)
    return prefix


def snapshot_directory(directory):
    """Return the content of every file under ``directory``, including hidden files."""
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()
    }


class PreparedCorpus:
    """English to Japanese in ``directory / "out"``. Without ``valid``, it is the training set."""

    def __init__(self, directory, en, ja, valid=None, mono=None, encoding="utf-8", **settings):
        self.out = directory / "out"
        train = write_pair(directory / "train", en, ja)
        settings = {"keep_overlap": valid is None, **settings}
        self.report = prepare(
            Settings(**{"source_lang": "en", "target_lang": "ja", **settings}),
            train=train,
            valid=write_pair(directory / "dev", *valid) if valid else train,
            mono=None if mono is None else write_file(directory / "mono", mono),
            out=self.out,
            encoding=encoding,
            workers=1,
        )
        self.splits = self.report["splits"]

    def get_pipeline(self, lang):
        return Pipeline.load(self.out, lang)

    def round_trip(self, lang, text):
        pipeline = self.get_pipeline(lang)
        return pipeline.decode(pipeline.encode(text))

    def read_tokens(self, side, split="train"):
        """Return the binarized sentences of a language, or of ``lm``, without their ``</s>``."""
        if side == "lm":
            index, dictionary_path = self.out / "lm" / f"{split}.idx", self.out / "lm" / "dict.txt"
        else:
            (index,) = self.out.glob(f"translation/{split}.*.{side}.idx")
            dictionary_path = self.out / "translation" / f"dict.{side}.txt"
        dictionary = Dictionary.load(str(dictionary_path))
        dataset = MMapIndexedDataset(str(index.with_suffix("")))
        rows = [[dictionary[i] for i in dataset[n].tolist()] for n in range(len(dataset))]
        assert all(row[-1] == "</s>" for row in rows)
        return [row[:-1] for row in rows]

    def texts(self, lang, split="train"):
        return list(map(self.get_pipeline(lang).decode, self.read_tokens(lang, split)))
