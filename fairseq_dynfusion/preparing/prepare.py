"""Converts raw corpora into fairseq data for a translation model and its LM."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.lines import PathLike, to_path_list
from ..io.parallel import count_available_cores, parallel_map, track_progress
from ..text.data_directory import DataDirectory, TextTools
from ..text.huggingface import load_tokenizer
from ..text.manifest import (
    LM,
    RAW,
    TRANSLATION,
    Settings,
    get_dictionary_path,
    get_model_path,
    write_manifest,
)
from ..text.pipeline import MAX_LINE_CHARS, create_text_pipeline
from ..text.subwords import Subwords
from .binarizing import BinarizedSplit, EncodedBatch, Vocabulary, encode_rows, write_split
from .filtering import TOO_LONG, OverlapFilter, hash_lines, pretokenize_rows
from .learning import TextModelLearner
from .like import check_vocabulary_coverage, get_overrides, inherit_settings, read_held_out_lines
from .splits import BATCH_SIZE, Reject, Row, Split, format_reasons
from .staging import stage_prepared_directory

_MAX_SERIAL_PAIRS = 2000  # up to this many pairs, worker start-up costs more than it saves
MAX_DEFAULT_WORKERS = 16  # one process feeds them, so more would only use memory


def prepare(
    settings: Settings | None = None,
    *,
    out: PathLike,
    train: PathLike | None = None,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    mono: PathLike | Iterable[PathLike] | None = None,
    like: PathLike | DataDirectory | None = None,
    tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
    encoding: str = "utf-8",
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a prepared directory to ``out``, and return the report that ``--json`` prints.

    ``train``, ``valid`` and ``test`` are each the prefix of ``PREFIX.LANG`` files, or a TSV, CSV,
    JSONL or TMX file; ``mono`` is one or more files. ``like`` reuses the settings, text models and
    dictionaries of that directory, and makes ``train`` optional. ``tools`` describes the
    tokenization of a ``like`` directory that ``fairseq-preprocess`` wrote.
    """
    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; give at least 1.")
    workers = workers or min(count_available_cores(), MAX_DEFAULT_WORKERS)
    settings, like = _resolve_settings(settings, like, tools)
    mono = to_path_list(mono)
    if train is None and not (like and mono):
        raise InputError("give --train, or --mono with --like DIR to reuse a vocabulary.")
    if train is not None and valid is None:
        raise InputError("--train needs a dev set; give --valid.")
    if like and like.root.resolve() == Path(out).resolve():
        raise InputError(f"{out} is the directory of --like; pass a different --out.")
    with stage_prepared_directory(Path(out), overwrite) as output_directory:
        splits = {
            name: Split.from_option(name, path, settings.languages, encoding, lm_only=train is None)
            for name, path in {"train": train, "valid": valid, "test": test}.items()
            if path is not None
        }
        if mono:
            splits["mono"] = Split("mono", [[p] for p in mono], settings.languages[1:], encoding)
        copied_tools = like.copy_models(output_directory, settings) if like else None
        report = _Preparation(settings, output_directory, workers, like).run(splits)
        write_manifest(output_directory, settings, report, copied_tools)
    return report


def format_report(report: dict[str, Any]) -> str:
    lines = []
    for name, statistics in report["splits"].items():
        lines.append(f"{name}: kept {statistics['kept']:,} of {statistics['read']:,} lines")
        for outcome in filter(statistics.get, ("dropped", "blanked")):
            lines.append(f"  {outcome} {format_reasons(statistics, outcome)}")
        for dataset, count in statistics["tokens"].items():
            lines.append(
                f"  {dataset}: {count:,} tokens, {statistics['unknown'][dataset]:,} unknown"
            )
    if "mono" not in report["splits"]:
        lines.append("no --mono: the LM's training text is the target side of train")
    if "held_out" in report:
        lines.append(f"no --valid: {report['held_out']:,} lines of --mono were held out for it")
    sizes = ", ".join(f"{name} {size:,}" for name, size in report["dictionaries"].items())
    return "\n".join([*lines, f"dictionaries: {sizes}"])


def _resolve_settings(
    settings: Settings | None, like: PathLike | DataDirectory | None, tools: TextTools
) -> tuple[Settings, DataDirectory | None]:
    if tools and (like is None or isinstance(like, DataDirectory)):
        raise InputError(
            f"{tools} describes a fairseq-preprocess directory; pass that with --like."
        )
    if like is None:
        if settings is None:
            raise InputError("give the languages, as Settings, or an existing directory as like.")
        return settings, None
    if not isinstance(like, DataDirectory):
        like = DataDirectory(like, tools, usual=settings.languages if settings else (None, None))
    return inherit_settings(like, get_overrides(settings) if settings else {}), like


class _Preparation:
    """Makes two passes over the parallel text, to count and to binarize, and one over the rest.

    The valid and test sets are read first, so that their duplicates never influence the models.
    """

    def __init__(
        self, settings: Settings, output_directory: Path, workers: int, like: DataDirectory | None
    ) -> None:
        self.settings = settings
        self.output_directory = output_directory
        self.workers = workers
        self.like = like
        if like:
            self.pipelines = list(map(like.get_pipeline, settings.languages))
        else:
            if settings.hf_name:
                copy = get_model_path(output_directory, "hf", settings.target_lang)
                load_tokenizer(settings.hf_name).save_pretrained(copy)
            self.pipelines = [
                create_text_pipeline(settings, lang, output_directory)
                for lang in settings.languages
            ]
        self.overlap = OverlapFilter()
        self.spool = output_directory / "train.tokenized"

    def run(self, splits: dict[str, Split]) -> dict[str, Any]:
        train, mono = splits.get("train"), splits.get("mono")
        for pipeline in self.pipelines[0 if train else 1 :]:
            pipeline.pretokenize(".")  # loads the tokenizer once, before the workers fork
        excluded_splits: tuple[str, ...] = () if self.settings.keep_overlap else ("valid", "test")
        if samples_valid := "valid" not in splits:
            splits = {"valid": splits["mono"].hold_out(), **splits}
            excluded_splits = "valid", *excluded_splits
        held_out: dict[str, list[Row]] = {}
        for name in ("test", "valid") if samples_valid else ("valid", "test"):
            if name in splits:
                is_sampled = samples_valid and name == "valid"
                held_out[name] = self._read_held_out(
                    splits[name], name in excluded_splits, is_sampled
                )
        if self.like and not self.settings.keep_overlap:
            for side, lang in zip((0, -1), self.settings.languages):
                if train or side:
                    self.overlap.add_held_out("in_like", side, read_held_out_lines(self.like, lang))
        if train:
            self._read_train(train)

        datasets = self._build_datasets()
        encoded = {x: self._write_held_out(splits[x], held_out[x], datasets) for x in held_out}
        for name in filter(encoded.__contains__, excluded_splits):
            for dataset, sentences in encoded[name]:
                dataset.held_out.update(dict.fromkeys(sentences, f"in_{name}"))
        if train:
            self._write_train(train, datasets[:2] if mono else datasets)
        if mono:
            self._write_mono(mono, datasets[2])
        for split in filter(None, (train, mono)):
            split.require_lines()
            if self.like:
                check_vocabulary_coverage(split, self.like)
        return {
            "splits": {name: dataclasses.asdict(x.statistics) for name, x in splits.items()},
            "dictionaries": {dataset.name: dataset.vocabulary.size for dataset in datasets},
            **({"held_out": splits["valid"].statistics.read} if samples_valid else {}),
        }

    def _read_held_out(self, split: Split, is_excluded: bool, is_sampled: bool) -> list[Row]:
        """Read ``split``, save its raw text and, if ``is_excluded``, exclude it from training."""
        rows = [row for batch in split.batches() for row in batch]
        if is_sampled:  # from --mono: test sentences must not select the LM's best checkpoint
            self.overlap.freeze()
            rows, _ = self.overlap.filter_overlap(rows)
            split.statistics.read = len(rows)
        for side, lang in zip((-1, 0), reversed(split.languages)):
            lines = [record[side] for _, record in rows]
            text = "".join(f"{line}\n" for line in lines)
            (self.output_directory / RAW / f"{split.name}.{lang}").write_bytes(text.encode())
            if is_excluded:
                self.overlap.add_held_out(f"in_{split.name}", side, lines)
        return rows

    def _read_train(self, train: Split) -> None:
        """Tokenize the pairs into the spool file and, without ``like``, learn the text models."""
        untrained_pipelines = [] if self.like else self.pipelines
        learners = [TextModelLearner(p, self.output_directory) for p in untrained_pipelines]

        def tokenize(raw_rows: Sequence[Row]) -> tuple[bytes, list[Any], Any, list[Reject]]:
            rows, rejects = self._filter_and_pretokenize(raw_rows)
            text = "".join(f"{n}\t{source}\t{target}\n" for n, (source, target) in rows)
            sides = [[texts[side] for _, texts in rows] for side in (0, 1)]
            counts, kept = list(map(TextModelLearner.count_words, learners, sides)), dict(rows)
            targets = hash_lines(target for n, (_, target) in raw_rows if n in kept)
            return text.encode(), counts, targets, rejects

        self.overlap.freeze()
        results = parallel_map(tokenize, train.batches(), self.workers)
        with open(self.spool, "wb") as spool:
            for text, counts, targets, rejects in results:
                train.statistics.add_rejects(rejects)
                spool.write(text)
                for learner, side_counts in zip(learners, counts):
                    learner.add_counts(*side_counts)
                if not self.settings.keep_overlap:
                    self.overlap.add("in_train", -1, targets)
        train.require_lines()
        if learners:
            is_large = train.statistics.kept > _MAX_SERIAL_PAIRS
            self._learn_models(learners, self.workers if is_large else 1)

    def _learn_models(self, learners: list[TextModelLearner], workers: int) -> None:
        """Save the text models and the dictionaries."""
        models = list(parallel_map(lambda side: learners[side].learn_models(), (0, 1), workers))
        for learner, side_models, lang in zip(learners, models, self.settings.languages):
            learner.save_models(side_models)
            get_dictionary_path(self.output_directory, lang).write_bytes(learner.build_dictionary())
        target = get_dictionary_path(self.output_directory, self.settings.target_lang).read_bytes()
        # fairseq's --lm-path loads its dictionary from this path.
        (self.output_directory / TRANSLATION / "dict.txt").write_bytes(target)
        lm = learners[1].build_word_dictionary() if self.settings.lm_subword == "none" else target
        (self.output_directory / LM / "dict.txt").write_bytes(lm)

    def _build_datasets(self) -> list[BinarizedSplit]:
        """Return the source, target and LM datasets."""
        pair, datasets = "-".join(self.settings.languages), []
        for name, side, pipeline in zip(("source", "target"), (0, -1), self.pipelines):
            subwords = Subwords() if pipeline.pretokenizes_subwords else pipeline.subwords
            dictionary_path = get_dictionary_path(self.output_directory, pipeline.lang)
            vocabulary = Vocabulary(dictionary_path, subwords)
            pipeline.omit_unknown_markers(vocabulary.ids)
            prefix = f"{TRANSLATION}/{{}}.{pair}.{pipeline.lang}"
            datasets.append(BinarizedSplit(name, prefix, side, pipeline, vocabulary, {}))
        lm = datasets[1]._replace(name="lm", prefix=f"{LM}/{{}}", held_out={})
        if self.settings.lm_subword == "none":
            words = Vocabulary(self.output_directory / LM / "dict.txt", Subwords())
            lm = lm._replace(vocabulary=words)
        return [*datasets, lm]

    def _write_held_out(
        self, split: Split, rows: list[Row], datasets: list[BinarizedSplit]
    ) -> list[tuple[BinarizedSplit, tuple[bytes, ...]]]:
        """Write ``rows`` without dropping any. Return each dataset with its encoded sentences."""
        pretokenized_rows, pipelines = [], self.pipelines[-len(split.languages) :]
        for line_number, lines in rows:
            usable = tuple(line if len(line) <= MAX_LINE_CHARS else "" for line in lines)
            if usable != lines:
                split.statistics.add_rejects([(line_number, TOO_LONG)], blanked=True)
            texts = tuple(p.pretokenize(line).text for p, line in zip(pipelines, usable))
            pretokenized_rows.append((line_number, texts))
        datasets = datasets if len(pipelines) == 2 else datasets[2:]
        encoded = encode_rows(pretokenized_rows, datasets, blank=True)
        write_split(
            self.output_directory, split.name, datasets, [encoded], split.statistics, blank=True
        )
        split.require_lines()
        return list(zip(datasets, zip(*encoded.rows)))

    def _write_train(self, train: Split, datasets: list[BinarizedSplit]) -> None:
        def encode_batch(lines: Sequence[str]) -> EncodedBatch:
            fields = (line.split("\t") for line in lines)
            return encode_rows(((int(n), tuple(texts)) for n, *texts in fields), datasets)

        with open(self.spool, encoding="utf-8", newline="\n") as spool:
            lines = track_progress(spool, "binarizing train", train.statistics.kept)
            encoded = parallel_map(encode_batch, itertools.batched(lines, BATCH_SIZE), self.workers)
            write_split(self.output_directory, "train", datasets, encoded, train.statistics)
        self.spool.unlink()

    def _write_mono(self, mono: Split, lm: BinarizedSplit) -> None:
        def encode_batch(raw_rows: Sequence[Row]) -> EncodedBatch:
            rows, rejects = self._filter_and_pretokenize(raw_rows)
            encoded = encode_rows(rows, [lm])
            return EncodedBatch(encoded.rows, rejects + encoded.rejects)

        self.overlap.freeze()
        encoded = parallel_map(encode_batch, mono.batches(), self.workers)
        write_split(self.output_directory, "train", [lm], encoded, mono.statistics)

    def _filter_and_pretokenize(self, raw_rows: Sequence[Row]) -> tuple[list[Row], list[Reject]]:
        """Filter ``raw_rows`` by overlap and length, and pretokenize the remaining ones."""
        pipelines = self.pipelines[-len(raw_rows[0][1]) :]
        rows, overlap_rejects = self.overlap.filter_overlap(raw_rows)
        rows, length_rejects = pretokenize_rows(rows, pipelines, self.settings.max_length)
        return rows, length_rejects + overlap_rejects
