"""The cached stages of ``adapt``: LM building, channel training, back-translation and tuning."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..decoding.builder import build_pipeline
from ..decoding.config import DecodingConfig, resolve_path
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.text_lm import PretrainedTextLM, TextLM
from ..errors import InputError
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.files import atomic_write, read_json, write_json
from ..io.lines import PathLike
from ..lm.hf.text_model import PretrainedTextModel
from ..ngram.building import build_ngram_lm
from ..preparing.prepare import prepare
from ..text.data_directory import TextTools
from ..text.manifest import HF_PREFIX, LM
from ..tuning.dev_set import RawSet, encode_raw_set
from ..tuning.tune import TuningConfig, tune_ensemble
from . import lm_fine_tuning, training
from .directory import hash_data, hash_system
from .training import Trainer, hash_flags

DEFAULT_ORDER = 4


@dataclasses.dataclass(frozen=True)
class LMBuildConfig:
    """The LM to build from the files ``mono``. ``flags`` are passed to ``fairseq-train``."""

    kind: str
    mono: list[PathLike]
    order: int | None
    flags: Sequence[str]


class Stages:
    """Each stage caches its output in the work directory, under a digest of its inputs' content."""

    def __init__(
        self, trainer: Trainer, translator: TextTranslator, encoding: str, workers: int | None
    ) -> None:
        self._trainer, self._work_directory = trainer, trainer.work_directory
        self._encoding, self._workers = encoding, workers
        self.ensemble, self.data = translator.ensemble, translator.data
        self._data_digest = hash_data(self.data)

    def hash_lm_inputs(self, config: LMBuildConfig, held_out: dict[str, RawSet]) -> str:
        texts = {name: hash_pairs(pairs) for name, pairs in held_out.items()}
        options = config.kind, config.order, hash_flags(config.flags), self._encoding
        return compute_digest(self._data_digest, options, texts, paths=config.mono)

    def hash_channel_inputs(self, flags: Sequence[str]) -> str:
        return compute_digest(self._data_digest, hash_flags(flags))

    def build_lm(
        self, config: LMBuildConfig, held_out: dict[str, RawSet]
    ) -> tuple[str, dict[str, Any]]:
        """Build an LM that excludes ``held_out``, and return its path and its line counts."""
        prefix = self._work_directory / f"lm-{self.hash_lm_inputs(config, held_out)}"
        path, summary_path = prefix.with_suffix(".arpa"), prefix.with_suffix(".json")
        if not summary_path.exists() or not (path if config.kind == "ngram" else prefix).exists():
            options: dict[str, Any] = {"encoding": self._encoding, "workers": self._workers}
            if config.kind == "ngram":
                statistics = build_ngram_lm(
                    self.data.root,
                    config.mono,
                    path,
                    order=DEFAULT_ORDER if config.order is None else config.order,
                    tools=TextTools() if self.data.is_prepared else self.data.tools or TextTools(),
                    languages=self.data.languages,
                    exclude=[line for pairs in held_out.values() for line in pairs.references[0]],
                    overwrite=True,
                    **options,
                )["files"]
            else:
                for name in held_out.keys() & {"valid", "test"}:
                    options[name] = self._write_pairs(f"lm-{name}", held_out[name])
                report = prepare(
                    like=self.data, mono=config.mono, out=prefix, overwrite=True, **options
                )
                statistics = [report["splits"]["mono"]]
            counts = {name: sum(file[name] for file in statistics) for name in ("read", "kept")}
            write_json(summary_path, {"lm": {"kind": config.kind, **counts}})
        if config.kind == "neural":
            path = training.train_lm(self._trainer, f"{prefix.name}.run", prefix / LM, config.flags)
        return str(path), read_json(summary_path, "lm", "dynfusion adapt")

    def validate_lm(self, config: LMBuildConfig, decoding: DecodingConfig) -> None:
        """Apply the checks of ``--shallow-lm`` to the built LM, which ``decoding`` names."""
        try:
            build_pipeline(self.ensemble, decoding)
        except InputError as error:
            files = " ".join(map(str, config.mono))
            raise InputError(f"the LM built from --mono {files} is unusable. {error}") from None

    def fine_tune_lm(
        self,
        source: str,
        texts: Sequence[str],
        dev_texts: Sequence[str],
        token_budget: int,
    ) -> tuple[str, dict[str, Any]]:
        """Fine-tune the Hugging Face LM ``source``; return the adapter's source and its summary."""
        ensemble, name = self.ensemble, resolve_path(source).removeprefix(HF_PREFIX)
        precision = "bf16" if ensemble.precision == "bf16" else "fp32"  # int8 has no gradient
        options = self._data_digest, name, token_budget, precision
        digest = compute_digest(options, texts, dev_texts, paths=[source])
        directory = self._work_directory / f"lm-adapter-{digest}"
        if (summary := lm_fine_tuning.read_summary(directory)) is None:
            is_text_lm = isinstance(ensemble.load_shallow_lm(source, None), TextLM)
            ensemble.clear_cache()  # frees the memory of that copy
            model = PretrainedTextModel(name, ensemble.device, precision)
            if is_text_lm:
                lm = PretrainedTextLM(model, self.data, ensemble.target_dictionary.symbols)
                texts, dev_texts = (list(map(lm.restore_text, x)) for x in (texts, dev_texts))
            summary = lm_fine_tuning.fine_tune_lm(model, texts, dev_texts, token_budget, directory)
        return f"{HF_PREFIX}{directory / lm_fine_tuning.ADAPTER}", summary

    def train_channel(self, flags: Sequence[str]) -> str:
        """Train a channel model on the parallel training set, and return its path."""
        name = (
            f"channel-{compute_digest(self.hash_channel_inputs(flags), self.ensemble.fingerprints)}"
        )
        return str(training.train_channel(self._trainer, name, self.ensemble, flags))

    def tune_weights(
        self,
        ensemble: CheckpointEnsemble,
        decoding: DecodingConfig,
        valid: RawSet,
        config: TuningConfig,
    ) -> tuple[DecodingConfig, dict[str, Any]]:
        """Return the best settings of ``ensemble`` on ``valid``, and the tuning report."""
        options = dataclasses.replace(config, workers=None)
        digest = compute_digest(hash_system(ensemble, decoding), hash_pairs(valid), options)
        path = self._work_directory / f"tuning-{digest}.json"
        if not path.exists():
            dev = encode_raw_set(ensemble, valid, decoding)
            write_json(path, dataclasses.asdict(tune_ensemble(ensemble, decoding, dev, config)))
        report = {x: read_json(path, x, "dynfusion tune") for x in ("stages", "best", "untuned")}
        selected = _replace_paths(DecodingConfig.load(path), decoding)
        return selected, {**report, "sentences": len(valid.sources)}

    def write_lines(self, path: Path, lines: Sequence[str]) -> Path:
        """Write ``lines`` in the encoding of the user's files, with which they are read."""
        with atomic_write(path, "wb") as file:
            file.write("".join(f"{line}\n" for line in lines).encode(self._encoding, "replace"))
        return path

    def _write_pairs(self, name: str, pairs: RawSet) -> Path:
        """Write ``pairs`` as ``PREFIX.LANG`` files, and return the prefix."""
        prefix = self._work_directory / f"{name}-{hash_pairs(pairs)}"
        for lang, lines in zip(self.data.languages, (pairs.sources, pairs.references[0])):
            self.write_lines(Path(f"{prefix}.{lang}"), lines)
        return prefix


def hash_pairs(pairs: RawSet) -> str:
    return compute_digest(pairs.sources, pairs.references)


def _replace_paths(cached: DecodingConfig, current: DecodingConfig) -> DecodingConfig:
    """Return ``cached`` with the model paths of ``current``, since the files may have moved."""
    fields = ["shallow_lm", "shallow_lm_dict"] * bool(cached.shallow_lm)
    fields += ["channel_model", "channel_data"] * bool(cached.channel_model) + ["glossary"]
    return dataclasses.replace(cached, **{field: getattr(current, field) for field in fields})
