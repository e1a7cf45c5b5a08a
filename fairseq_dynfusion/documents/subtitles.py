"""Translates the cues of SRT and WebVTT files, and keeps everything else."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..text.language import UNSPACED_LETTER
from .literals import find_tags, parse_literals

SRT, VTT = "srt", "vtt"
MAX_PAUSE_SECONDS = 1.5  # between two cues of one sentence
MAX_SENTENCE_CUES = 4
MAX_ROW_WIDTH = 42  # columns; a translation that fits in one row is not wrapped

_TIMING = re.compile(r"\s*\d+:\d\d(?::\d\d)?[,.:]\d+\s*-+ ?>\s*\d+:\d\d")
_SPEAKER = re.compile(r"(?:<[^<>]*>|\{\\[^{}]*\})*(?:[-–—](?!\d)|<v[ .])")
_PREFIX = re.compile(r"(?:\{\\[^{}]*\}|[-–—](?!\d)|♪|\s)*")
_SENTENCE_END = re.compile(r"[.!?。！？．؟।…♪)\]）」』][\"'”’»“]*$")
_CLAUSE_END = re.compile(r"[,;:、，]$")
# Between words, or between unspaced letters unless the second is a kana that continues a word.
_BREAK = re.compile(
    rf"\s+|(?<=[、。，！？])(?=\w)|(?<={UNSPACED_LETTER})(?<![\u30a1-\u30fc])"
    rf"(?={UNSPACED_LETTER})(?![\u3041-\u309f\u30fc\u0e30-\u0e3a\u0e47-\u0e4e])"
)


class Cue(NamedTuple):
    start: float  # seconds
    end: float
    rows: list[str]


class Utterance(NamedTuple):
    """The rows of one speaker in one cue."""

    cue_index: int
    prefix: str  # a dialogue dash, and the opening tags that enclose all of ``text``
    text: str
    suffix: str
    row_count: int


type TranslateLines = Callable[[list[str]], list[str]]


def detect_subtitle_format(lines: Sequence[str]) -> str | None:
    """Return ``SRT`` or ``VTT`` if the leading ``lines`` of a file are subtitles."""
    lines = [line for line in lines if line.strip()]
    if lines and re.match(r"\s*WEBVTT(\s|$)", lines[0]):
        return VTT
    return SRT if any(map(_TIMING.match, lines[:3])) else None


def translate_subtitles(
    content: str, file_format: str, translate: TranslateLines, name: object = "the input"
) -> str:
    """Return the subtitle file ``content``, with its cues' text translated by ``translate``."""
    content = re.sub(r"\r+\n?", "\n", content).lstrip("\ufeff").lstrip()
    convert = _translate_srt if file_format == SRT else _translate_vtt
    return convert(content, translate, name)


def _translate_srt(content: str, translate: TranslateLines, name: object) -> str:
    import srt

    try:
        subtitles = list(srt.parse(content))
    except srt.SRTParseError as error:
        raise _build_error(name, "SRT", error.unmatched_content.strip()) from None
    cues = []
    for subtitle in subtitles:
        rows = subtitle.content.split("\n")
        if invalid := [row for row in rows if re.search(r"\d:\d.*->.*\d:\d", row)]:
            raise _build_error(name, "SRT", invalid[0])  # srt takes it for text
        cues.append(Cue(subtitle.start.total_seconds(), subtitle.end.total_seconds(), rows))
    for index, (subtitle, rows) in enumerate(zip(subtitles, translate_cues(cues, translate)), 1):
        subtitle.content = "\n".join(rows)
        subtitle.index = index if subtitle.index is None else subtitle.index
    return srt.compose(subtitles, reindex=False)


def _translate_vtt(content: str, translate: TranslateLines, name: object) -> str:
    import webvtt

    try:
        document = webvtt.from_string(content)
    except webvtt.WebVTTError as error:
        raise InputError(f"{name} is not valid WebVTT ({error}); correct the file.") from None
    for issue in document.parse_issues:
        if "-->" not in issue.lines[-1]:  # a cue without text loses nothing
            raise _build_error(name, "WebVTT", "\n".join(issue.lines))
    cues = [
        Cue(caption.start_in_milliseconds / 1000, caption.end_in_milliseconds / 1000, caption.lines)
        for caption in document.captions
    ]
    for caption, rows in zip(document.captions, translate_cues(cues, translate)):
        caption.lines = [row.replace("-->", "--&gt;") for row in rows] or caption.lines
    return document.to_string()


def _build_error(name: object, format_name: str, block: str) -> InputError:
    return InputError(
        f"{name} is not valid {format_name} at {block[:80]!r}; correct that cue's timing, or give "
        "--format text for a file that is not subtitles."
    )


def translate_cues(cues: Sequence[Cue], translate: TranslateLines) -> list[list[str]]:
    """Return the translated rows of each cue.

    A sentence that spans cues is translated whole, and divided in proportion to their lengths.
    """
    utterances = [x for i, cue in enumerate(cues) for x in _find_utterances(i, cue.rows)]
    groups = _group_utterances(utterances, cues)
    translations = translate([_join_rows([x.text for x in group]) for group in groups])
    texts: list[str | None] = []
    for group, translation in zip(groups, translations):
        parts = divide_text(translation, [len(x.text) for x in group])
        texts += parts or [None] * len(group)
    # A translation with fewer words than cues is replaced by one for each cue.
    separate = iter(translate([x.text for x, text in zip(utterances, texts) if text is None]))
    rows: list[list[str]] = [[] for _ in cues]
    for utterance, text in zip(utterances, texts):
        text = next(separate) if text is None else text
        row_count = max(utterance.row_count, 2) if _get_width(text) > MAX_ROW_WIDTH else 1
        wrapped = "\n".join(divide_text(text, [1] * row_count) or [text])
        rows[utterance.cue_index] += (utterance.prefix + wrapped + utterance.suffix).splitlines()
    return rows


def divide_text(text: str, weights: Sequence[int]) -> list[str] | None:
    """Split ``text`` outside its tags, in proportion to ``weights``; None if it is too short."""
    breaks = [
        match
        for match in _BREAK.finditer(text if len(weights) > 1 else "")
        if not _is_inside_element(text, match.start())
    ]
    if len(breaks) < len(weights) - 1:
        return None
    parts, position = [], 0
    for index, weight in enumerate(itertools.accumulate(weights[:-1])):
        expected_offset = len(text) * weight / sum(weights)
        # A break after punctuation, or else after a kana, may be further from the expected offset.
        costs = [
            abs(match.start() - expected_offset)
            - len(text) / len(weights) * _get_break_bonus(text[match.start() - 1])
            for match in breaks[: len(breaks) - (len(weights) - 2 - index)]
        ]
        match, *breaks = breaks[costs.index(min(costs)) :]
        parts.append(text[position : match.start()])
        position = match.end()
    return [*parts, text[position:]]


def _get_break_bonus(character: str) -> float:
    return 0.35 if character in ".,;!?、。，！？" else 0.2 * ("\u3041" <= character <= "\u309f")


def _is_inside_element(text: str, offset: int) -> bool:
    """Whether cutting ``text`` at ``offset`` would destroy a literal or separate a pair of tags."""
    if "<" not in text and "{" not in text and "/" not in text:
        return False

    def summarize(*parts: str) -> list[str]:
        parsed = list(map(parse_literals, parts))
        tags = [x.opening + x.closing for line in parsed for x in line.elements]
        return tags + [x for line in parsed for x in line.placeholders.values()]

    return summarize(text[:offset], text[offset:]) != summarize(text)


def _find_utterances(cue_index: int, rows: Sequence[str]) -> Iterator[Utterance]:
    """A row that starts with a dash or a voice tag begins another speaker's utterance."""
    rows = [row.strip() for row in rows if row.strip()]
    starts = [i for i, row in enumerate(rows) if i == 0 or _SPEAKER.match(row)]
    for start, end in itertools.pairwise([*starts, len(rows)]):
        prefix, text, suffix = "", _join_rows(rows[start:end]), ""
        while True:
            length = _PREFIX.match(text).end()  # type: ignore[union-attr]
            prefix, text = prefix + text[:length], text[length:]
            parsed, tags = parse_literals(text), find_tags(text)
            if not tags or tags[0].start():
                break
            first = parsed.elements[0]
            if first.closing and (len(parsed.elements) > 1 or first.end < len(parsed.text)):
                break
            prefix, suffix = prefix + first.opening, first.closing + suffix
            text = text[len(first.opening) : len(text) - len(first.closing)]
        yield Utterance(cue_index, prefix, text, suffix, end - start)


def _group_utterances(
    utterances: Sequence[Utterance], cues: Sequence[Cue]
) -> list[list[Utterance]]:
    """Group the utterances of each sentence. Without final punctuation, only a comma joins two."""
    texts = [parse_literals(x.text).text.strip() for x in utterances]
    is_punctuated = 4 * sum(bool(_SENTENCE_END.search(text)) for text in texts) >= len(texts)
    groups: list[list[Utterance]] = []
    for index, utterance in enumerate(utterances):
        previous, text = utterances[index - 1], texts[index - 1]
        is_unfinished = _CLAUSE_END.search(text) or (
            is_punctuated and text and not _SENTENCE_END.search(text)
        )
        is_same_speaker = not _SPEAKER.match(utterance.prefix) or (
            "<v" in utterance.prefix and utterance.prefix == previous.prefix
        )
        pause = cues[utterance.cue_index].start - cues[previous.cue_index].end
        if (
            groups
            and texts[index]
            and is_unfinished
            and is_same_speaker
            and abs(pause) <= MAX_PAUSE_SECONDS
            and len(groups[-1]) < MAX_SENTENCE_CUES
        ):
            groups[-1].append(utterance)
        else:
            groups.append([utterance])
    return groups


def _join_rows(rows: Sequence[str]) -> str:
    """Join ``rows`` with spaces, except between two characters of Chinese or Japanese."""
    wide = "[\u3001-\u30ff\u3400-\u9fff\uff01-\uff65]"
    return re.sub(f"(?<={wide})\n(?={wide})", "", "\n".join(rows)).replace("\n", " ")


def _get_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in parse_literals(text).text)
