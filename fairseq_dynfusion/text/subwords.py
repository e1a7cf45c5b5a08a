"""Subword models: training, segmentation and file formats."""

import functools
import io
import itertools
from collections.abc import Mapping, Sequence

from ..io.parallel import track_progress
from .bpe import WORD_END, apply_merges, learn_merges


class Subwords:
    """Base class, which keeps whole words. ``model`` is the content of the subword model file."""

    def __init__(self, model: bytes = b"") -> None:
        pass

    @staticmethod
    def learn(word_counts: Mapping[str, int], size: int) -> bytes:
        return b""

    def split(self, word: str) -> list[str]:
        return [word]

    def join(self, subwords: Sequence[str]) -> list[str]:
        return list(subwords)

    def split_line(self, text: str) -> list[str]:
        return [subword for word in text.split() for subword in self.split(word)]

    def can_produce(self, subword: str) -> bool:
        """Return whether ``split`` can produce ``subword``."""
        return True

    def is_same_word(self, subword: str, next_subword: str) -> bool:
        """Return whether ``subword`` and ``next_subword`` belong to the same word."""
        return False


class Bpe(Subwords):
    """``@@`` ends every non-final subword of a word. ``model`` is a subword-nmt codes file."""

    HEADER = "#version: 0.2"

    def __init__(self, model: bytes) -> None:
        header, *merges, trailing_text = model.decode().split("\n")
        if header != self.HEADER or trailing_text:
            raise ValueError("the BPE codes file is truncated or has no version header")
        self._ranks: dict[tuple[str, str], int] = {}
        for rank, merge in enumerate(merges):
            left, right = merge.split(" ")
            self._ranks.setdefault((left, right), rank)

    @staticmethod
    def learn(word_counts: Mapping[str, int], size: int) -> bytes:
        merges = itertools.islice(learn_merges(word_counts), size)
        lines = map(" ".join, track_progress(merges, "learning BPE", size, unit=" merges"))
        return "\n".join([Bpe.HEADER, *lines, ""]).encode()

    def split(self, word: str) -> list[str]:
        *inner, last = apply_merges(word, self._ranks)
        return [*(subword + "@@" for subword in inner), last]

    def join(self, subwords: Sequence[str]) -> list[str]:
        return (" ".join(subwords) + " ").replace("@@ ", "").split()

    def can_produce(self, subword: str) -> bool:
        if subword.endswith("@@"):
            return len(subword) == 3 or subword[:-2] in self._merged
        return len(subword) == 1 or subword + WORD_END in self._merged

    def is_same_word(self, subword: str, next_subword: str) -> bool:
        return subword.endswith("@@")

    @functools.cached_property
    def _merged(self) -> set[str]:
        return set(map("".join, self._ranks))


class SentencePiece(Subwords):
    """``▁`` starts every word. A unigram model without character normalization."""

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)

    @staticmethod
    def learn(word_counts: Mapping[str, int], size: int) -> bytes:
        import sentencepiece

        model = io.BytesIO()
        alphabet = set(itertools.chain.from_iterable(word_counts))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=itertools.starmap(_format_weighted_line, sorted(word_counts.items())),
            input_format="tsv",
            model_writer=model,
            vocab_size=max(size, len(alphabet) + 4),  # with ▁, <unk>, <s> and </s>
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            max_sentence_length=1 << 16,
            num_threads=8,  # fixed, because the model depends on it
            minloglevel=2,
        )
        return model.getvalue()

    def split(self, word: str) -> list[str]:
        return self._processor.encode(word, out_type=str)

    def join(self, subwords: Sequence[str]) -> list[str]:
        return "".join(subwords).replace("▁", " ").split()

    def can_produce(self, subword: str) -> bool:
        return self._processor.piece_to_id(subword) != self._processor.unk_id()

    def is_same_word(self, subword: str, next_subword: str) -> bool:
        return not next_subword.startswith("▁")


def _format_weighted_line(word: str, count: int) -> str:
    """Repeat ``word``: sentencepiece seeds only repeated substrings, regardless of line weights."""
    repeat_count = count.bit_length()
    return " ".join([word] * repeat_count) + f"\t{count // repeat_count}"


TRAINABLE_SUBWORD_TYPES: dict[str, type[Subwords]] = {"bpe": Bpe, "sentencepiece": SentencePiece}
