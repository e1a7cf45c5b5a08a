"""``dynfusion translate``: translates a file or a pipe in chunks of lines."""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import select
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from ..decoding.pipeline import DecodingPipeline, Scores
from ..documents.subtitles import detect_subtitle_format, translate_subtitles
from ..errors import InputError
from ..io.lines import PathLike
from ..io.parallel import track_progress
from ..preparing.corpus import stream_sources
from .line_encoder import EncodedLine
from .line_translator import LineTranslation
from .text_translator import TextTranslator, Translation

logger = logging.getLogger(__name__)

CHUNK_SIZE = {"cpu": 1000, "cuda": 5000}  # sentences that are sorted by length together, at beam 5


def translate_stream(
    translator: TextTranslator,
    path: PathLike,
    out: IO[str],
    *,
    encoding: str = "utf-8",
    nbest: int | None = None,
    as_json: bool = False,
    file_format: str | None = None,
    **overrides: Any,
) -> list[int]:
    """Write one line to ``out`` for each line of ``path``, where ``-`` is standard input.

    A line that is too long is logged and left empty; the numbers of such lines are returned.
    With ``nbest`` the output is a Moses n-best list; ``as_json`` writes an object a translation.
    ``file_format`` is "text", "srt" or "vtt"; by default, the leading lines determine it.
    """
    pipeline, count = translator.get_pipeline(**overrides), 1 if nbest is None else nbest
    pipeline.config.validate_nbest(count)
    is_stdin = os.fspath(path) == "-"
    head, source = stream_sources(path, translator.data.languages, encoding, _is_stdin_ready)
    if (file_format := file_format or detect_subtitle_format(head) or "text") != "text":
        name = "standard input" if is_stdin else path
        if nbest or as_json:
            raise InputError(f"{name} is subtitles, for which --nbest and --json do not apply.")
        translate = functools.partial(translator.translate, **overrides)
        out.write(translate_subtitles("\n".join(source), file_format, translate, name))
        return []
    rejected_lines: list[int] = []
    offset = 0
    for chunk in _read_chunks(translator, pipeline, source, is_stdin, rejected_lines):
        results = translator.line_translator.translate_lines(pipeline, chunk, count)
        rows = [(i, item) for i, items in enumerate(results, offset) for item in items]
        if as_json:
            lines = _format_json_lines(pipeline, rows)
        else:
            lines = [_format_nbest_line(i, best) if nbest else best.text for i, (best, _) in rows]
        out.writelines(line + "\n" for line in lines)
        out.flush()
        offset += len(chunk)
    return rejected_lines


def format_moses_line(index: int, text: str, features: Mapping[str, float], score: float) -> str:
    """A line of a Moses n-best list, for the sentence ``index``."""
    values = " ".join(f"{name}= {value:.7g}" for name, value in features.items())
    return f"{index} ||| {text} ||| {values} ||| {score:.7g}"


def _read_chunks(
    translator: TextTranslator,
    pipeline: DecodingPipeline,
    lines: Iterable[str],
    is_stdin: bool,
    rejected_lines: list[int],
) -> Iterator[list[EncodedLine]]:
    """A chunk ends when it is full, when the input pauses, and before unreadable input."""
    size = CHUNK_SIZE[pipeline.ensemble.device.type] * 5 // max(pipeline.config.beam, 5)
    size = max(size, pipeline.ensemble.batch_size or 1)
    chunk: list[EncodedLine] = []
    sentence_count = 0
    try:
        for number, line in enumerate(
            lines if is_stdin else track_progress(lines, "reading", None), 1
        ):
            try:
                encoded = translator.line_encoder.encode_line(line)
                for sentence in encoded.sentences:
                    pipeline.validate_source(sentence.source)
            except InputError as error:
                logger.warning("line %d is left empty: %s", number, error)
                rejected_lines.append(number)
                encoded = EncodedLine()
            chunk.append(encoded)
            sentence_count += len(encoded.sentences) or 1
            if sentence_count >= size or (is_stdin and not _is_stdin_ready()):
                yield chunk
                chunk, sentence_count = [], 0
    except InputError:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def _is_stdin_ready() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], 0)[0])
    except (OSError, ValueError):  # it has no file descriptor, so it is not interactive
        return True


def _format_nbest_line(index: int, translation: Translation) -> str:
    features = {"total": translation.hypothesis.total, "tokens": translation.hypothesis.length}
    return format_moses_line(index, translation.text, features, translation.score)


def _format_json_lines(
    pipeline: DecodingPipeline, rows: Sequence[tuple[int, LineTranslation]]
) -> list[str]:
    pairs = [pair for _, item in rows for pair in item.pairs]
    all_scores = iter(pipeline.score([x for x, _ in pairs], [y for _, y in pairs]))
    lines = []
    for i, (translation, sentence_pairs) in rows:
        record = {"line": i + 1, "text": translation.text}
        record |= dict.fromkeys(("score", *Scores._fields))
        if scores := list(itertools.islice(all_scores, len(sentence_pairs))):
            record["score"] = translation.score
            record.update(zip(Scores._fields, map(_sum_scores, zip(*scores))))
        record |= {"route": translation.route} if translation.route else {}
        lines.append(json.dumps(record, ensure_ascii=False))
    return lines


def _sum_scores(values: Sequence[Any]) -> Any:
    """Sum one field of ``Scores`` over the sentences of a line; None if one of them lacks it."""
    if None in values:
        return None
    return tuple(map(sum, zip(*values))) if isinstance(values[0], tuple) else sum(values)
