"""Score and compare hypothesis files, for ``dynfusion score``."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from ..errors import InputError
from ..io.lines import PathLike, normalize, read_lines
from ..preparing.corpus import check_plain_text, read_side
from ..text.data_directory import DataDirectory
from ..text.language import detect_unspaced_language
from ..text.language_id import check_language
from ..text.tokenization_levels import sample_lines
from .bootstrap import DEFAULT_SAMPLE_COUNT, DEFAULT_SEED
from .comparison import Comparison, compare
from .generate_log import is_generate_log, parse_generate_log
from .matching import join_subwords_and_markers, match_reference_format
from .metrics import Evaluator, get_bleu_tokenizer


def score_files(
    references: Sequence[PathLike],
    hypotheses: Sequence[PathLike],
    lang: str | None = None,
    *,
    tokenized: bool = False,
    lowercase: bool = False,
    names: Sequence[str] | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = DEFAULT_SEED,
    encoding: str = "utf-8",
    data: PathLike | DataDirectory | None = None,
    as_is: bool = False,
    glossary: PathLike | Mapping[str, str] | None = None,
    glossary_encoding: str | None = None,
    source: PathLike | None = None,
    source_lang: str | None = None,
) -> Comparison:
    """Score each file in `hypotheses`, and test the others against the first.

    Subwords and tokenized text are converted to the format of `references`, with the pipeline of
    the directory `data` if given. Raise `InputError` if that is impossible. `as_is` disables the
    conversion. With ``glossary`` and the raw ``source`` file, term accuracy is measured too.
    """
    if (glossary is None) != (source is None):
        raise InputError("term accuracy requires both --glossary and --source; give both.")
    data_directory = (
        data if data is None or isinstance(data, DataDirectory) else DataDirectory(data)
    )
    if data_directory is not None:
        lang, lowercase = (
            lang or data_directory.scoring_options["lang"],
            lowercase or data_directory.scoring_options["lowercase"],
        )
        # A plain data directory without text tools does not record whether it is tokenized.
        tokenized = tokenized or (
            data_directory.reads_raw_text and data_directory.scoring_options["tokenized"]
        )
    names = _get_system_names(hypotheses, names)
    source_lang = data_directory.languages[0] if data_directory else source_lang
    reference_texts = read_references(references, encoding, (source_lang, None if as_is else lang))
    systems = {
        name: read_translations(path, encoding, as_is) for name, path in zip(names, hypotheses)
    }
    for path, lines in zip(hypotheses, systems.values()):
        if len(lines) != len(reference_texts[0]):
            raise InputError(
                f"{path} has {len(lines)} translations but {references[0]} has "
                f"{len(reference_texts[0])} lines; provide one per line, with a blank line only "
                "for an empty translation."
            )
    if not as_is:
        reference_texts = [
            join_subwords_and_markers(lines, path)
            for path, lines in zip(references, reference_texts)
        ]
        for name, lines in systems.items():
            check_language(lines, lang, name)
            systems[name] = match_reference_format(
                lines, reference_texts[0], name, data_directory, lowercase
            )
    evaluator = Evaluator(reference_texts, lang, tokenized, lowercase)
    if not (as_is or tokenized):
        _validate_language(str(lang), reference_texts[0])
    comparison = compare(evaluator, systems, samples=samples, seed=seed, as_is=as_is)
    if glossary is not None and source is not None:
        from .terms import TermAccuracy  # only a glossary needs the slow import of its patterns

        metric = TermAccuracy(
            glossary, source, reference_texts[0], (source_lang, lang), (glossary_encoding, encoding)
        )
        comparison.terms = metric.term_count
        for scores in comparison.systems:
            scores.term_accuracy = metric.score(systems[scores.name], lowercase)
    return comparison


def read_references(
    paths: Sequence[PathLike],
    encoding: str = "utf-8",
    languages: Sequence[str | None] = (None, None),
) -> list[Sequence[str]]:
    """Read the sentences of each file in `paths`, in the layout that `Evaluator` expects."""
    reference_texts: list[Sequence[str]] = [
        read_side(path, languages, 1, encoding) for path in paths
    ]
    for path, lines in zip(paths, reference_texts):
        if len(lines) != len(reference_texts[0]):
            raise InputError(
                f"{paths[0]} has {len(reference_texts[0])} lines but {path} has {len(lines)} lines"
                "; the references must match line for line."
            )
        if not any(lines):
            raise InputError(f"the reference {path} is empty; provide one translation per line.")
        if is_generate_log(lines):
            raise InputError(
                f"the reference {path} is a fairseq log, in which unknown words are masked; pass "
                "the target file of the test set."
            )
    return reference_texts


def read_translations(path: PathLike, encoding: str = "utf-8", as_is: bool = False) -> list[str]:
    """Read the lines of a plain file, or the best hypotheses of a fairseq log in test set order."""
    raw_lines = list(read_lines(path, encoding, normalize=False))
    lines = list(map(normalize, raw_lines))
    if is_generate_log(lines):
        return [candidates[0].text for candidates in parse_generate_log(lines, path)]
    if not as_is:
        check_plain_text(raw_lines, path)
    return lines


def _validate_language(lang: str, reference: Sequence[str]) -> None:
    """Reject a `lang` whose tokenizer does not match `reference`: it yields plausible scores."""
    lines, tokenizer = sample_lines(reference), get_bleu_tokenizer(lang)
    if tokenizer == "13a" or sum(map(len, lines)) < 200:
        return
    detected_language = detect_unspaced_language([re.sub("[ -~]", "", line) for line in lines])
    if detected_language is None or get_bleu_tokenizer(detected_language) != tokenizer:
        raise InputError(
            f"the reference is not in the script of {lang}; pass the target language"
            f"{f', {detected_language},' if detected_language else ''} with --lang."
        )


def _get_system_names(paths: Sequence[PathLike], names: Sequence[str] | None) -> list[str]:
    """Return `names`, or else `paths`, with a numeric suffix on duplicates."""
    if names is not None and len(names) != len(paths):
        raise InputError(
            f"--names has {len(names)} names for {len(paths)} files; pass one per --hyp file."
        )
    unique_names: list[str] = []
    for name in names or [os.fspath(path) for path in paths]:
        while name in unique_names:
            name = f"{name} ({len(unique_names) + 1})"
        unique_names.append(name)
    return unique_names
