"""The output directory of ``adapt``: its cache of stage outputs, and the published translator."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.files import read_checkpoint, save_checkpoint
from ..checkpoint.stored import get_options, unpack_metadata
from ..checkpoint.vocabulary_validation import TrainingRecord
from ..decoding.adapted import ADAPTED_FILE, DATA, WORK, read_translator_section, write_adapted
from ..decoding.builder import build_pipeline
from ..decoding.config import PATH_SETTINGS, DecodingConfig, LMConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.multilingual import MULTILINGUAL, get_tagged_languages
from ..errors import InputError
from ..io.digest import compute_digest
from ..io.files import LOCK_FILE, atomic_write, lock_directory, read_json
from ..io.lines import PathLike
from ..io.transaction import DirectoryTransaction
from ..lm.hf.adapter import find_base_model, find_root_model, set_base_model
from ..lm.loading import get_dictionary_path, is_checkpoint
from ..preparing.staging import list_data_files
from ..text.data_directory import DataDirectory, TextTools
from ..text.domain_classifier import DomainClassifier
from ..text.manifest import HF_PREFIX, MANIFEST, Manifest
from ..text.translation_memory import TranslationMemory

MODELS = "models"  # the translators, the LMs and the channel model
CHANNEL_DATA = "channel-data"
BASE_LM = "base"  # within an adapter's directory
TRANSLATIONS = "test"
REPORT_PAGE = "report.html"
ROUTER, MEMORY = f"{MODELS}/router.npz", f"{MODELS}/memory.json"


class AdaptedSystem(NamedTuple):
    """What an adapted directory stores."""

    ensemble: CheckpointEnsemble
    decoding: DecodingConfig
    original_paths: Sequence[str]  # empty unless ``ensemble`` is fine-tuned
    classifier: DomainClassifier | None
    memory: TranslationMemory


class AdaptedDirectory:
    """Only the files that ``adapted.json`` lists are ever replaced or deleted."""

    def __init__(self, root: Path) -> None:
        self.root, self.work_directory = root, root / WORK
        self._transaction = DirectoryTransaction(root, ADAPTED_FILE)

    @staticmethod
    @contextlib.contextmanager
    def lock(root: PathLike) -> Iterator[AdaptedDirectory]:
        """Lock ``root``, which must be new, empty, or the output of an earlier run."""
        with lock_directory(root) as path:
            directory = AdaptedDirectory(path)
            directory._transaction.recover()
            if not any((x / ADAPTED_FILE).is_file() for x in (path, path / WORK)):
                entries = {*path.iterdir(), *path.glob(f"{WORK}/*")}
                if entries - {path / LOCK_FILE, path / WORK}:
                    raise InputError(f"{root} contains other files; give --out a new directory.")
            yield directory

    def read_report(self) -> dict[str, Any] | None:
        """Return the report of the published translator, or None if there is none."""
        path = self.root / ADAPTED_FILE
        return read_json(path, "report", "dynfusion adapt") if path.is_file() else None

    def has_all_files(self) -> bool:
        return all((self.root / name).exists() for name in list_published_files(self.root))

    def check_not_published(self, inputs: Iterable[PathLike]) -> None:
        """Raise ``InputError`` if publishing could replace or delete one of ``inputs``."""
        published = [self.root.resolve() / name for name in list_published_files(self.root)]
        for path in inputs:
            resolved = Path(os.fspath(path).removeprefix(HF_PREFIX)).resolve()
            if any(file.is_relative_to(resolved) for file in published):
                raise InputError(
                    f"--overwrite would replace the input {path}; copy it out of {self.root}, or "
                    "give --out a new directory."
                )

    def create_work_directory(self) -> None:
        """Create ``work/`` with a marker file, by which a rerun recognizes the directory."""
        self.work_directory.mkdir(exist_ok=True)
        (self.work_directory / ADAPTED_FILE).touch()

    @contextlib.contextmanager
    def stage(
        self, system: AdaptedSystem, dev_lines: Sequence[Sequence[str]]
    ) -> Iterator[StagedDirectory]:
        """Yield a loadable copy of ``system``, which is published atomically as the block exits."""
        with self._transaction.stage(list_published_files(self.root)) as staging:
            yield StagedDirectory(staging, system, dev_lines)


class StagedDirectory:
    """Copies all that ``system`` needs into the empty directory ``root``."""

    def __init__(
        self, root: Path, system: AdaptedSystem, dev_lines: Sequence[Sequence[str]]
    ) -> None:
        self.root, self._data = root, system.ensemble.data
        (root / MODELS).mkdir()
        self._data.export(root / DATA, dev_lines)
        self.downloads = _list_downloads(system.decoding)
        self._components: dict[str, Any] = {
            "models": self._copy_translators(system.ensemble.paths, "translator"),
            "original_models": self._copy_translators(system.original_paths, "original"),
            "router": None,
            "memory": None,
            "downloads": self.downloads,
        }
        if system.classifier:
            system.classifier.save(root / ROUTER)
            self._components["router"] = ROUTER
        if system.memory.entries:
            system.memory.save(root / MEMORY)
            self._components["memory"] = MEMORY
        self.decoding = self._copy_setting_files(system.ensemble, system.decoding)
        self.write_metadata({})  # makes the directory loadable

    def write_translations(self, outputs: Mapping[str, Sequence[str]]) -> None:
        for system, lines in outputs.items():
            path = self.root / TRANSLATIONS / f"{system}.{self._data.languages[1]}"
            with atomic_write(path) as file:
                file.writelines(f"{line}\n" for line in lines)

    def write_metadata(self, report: dict[str, Any]) -> None:
        """Write ``adapted.json``. It lists the files that exist, so call this last."""
        (self.root / ADAPTED_FILE).unlink(missing_ok=True)
        write_adapted(self.root, self._components, self.decoding, report)

    def _copy_translators(self, paths: Sequence[str], name: str) -> list[str]:
        return [
            _copy_checkpoint(path, self.root, f"{name}{index}", self._data)
            for index, path in enumerate(paths, 1)
        ]

    def _copy_setting_files(
        self, ensemble: CheckpointEnsemble, decoding: DecodingConfig
    ) -> DecodingConfig:
        """Copy the files that ``decoding`` names, and return it with their relative paths."""
        files: dict[str, Any] = {}
        if decoding.shallow_lm:
            copies = [_copy_lm(lm, self.root, i) for i, lm in enumerate(decoding.lms, 1)]
            files["shallow_lm"] = [name for name, _ in copies]
            files["shallow_lm_dict"] = [dictionary for _, dictionary in copies if dictionary]
        if channel := build_pipeline(ensemble, decoding).channel:
            path = str(decoding.channel_model)
            files["channel_model"] = _copy_checkpoint(path, self.root, "channel", channel.data)
            if decoding.channel_data:
                _copy_data(channel.data, self.root / CHANNEL_DATA)
                files["channel_data"] = CHANNEL_DATA
        for setting in PATH_SETTINGS:
            if setting not in files and decoding.get_paths(setting):
                paths = enumerate(decoding.get_paths(setting), 1)
                files[setting] = [_copy_file(x, self.root, f"{setting}{i}") for i, x in paths]
        return dataclasses.replace(decoding, **files)


def hash_system(ensemble: CheckpointEnsemble, decoding: DecodingConfig) -> str:
    """Return a digest of the settings, and of the content of the models and their data."""
    channel = build_pipeline(ensemble, decoding).channel
    paths: list[str | None] = [x for name in PATH_SETTINGS for x in decoding.get_paths(name)]
    paths = [path for path in paths if path != decoding.channel_data]
    paths += [find_lm_dictionary(lm) for lm in decoding.lms if lm.source]
    return compute_digest(
        hash_data(ensemble.data),
        hash_data(channel.data) if channel and decoding.channel_data else None,
        ensemble.precision,
        decoding.map_paths(lambda _: "file"),
        paths=[*ensemble.paths, *paths],
    )


def hash_data(data: DataDirectory) -> str:
    """Hash the data files only: the directory may also contain logs, checkpoints or ``--out``."""
    tools = data.tools or TextTools()
    paths: list[PathLike | None] = [*map(data.get_dictionary_path, data.languages)]
    paths += list_data_files(data.root)
    if not data.is_prepared:
        paths += map(data.get_subword_model_path, data.languages)
    return compute_digest(data.settings, tools.with_model(""), paths=paths)


def list_published_files(root: Path) -> set[str]:
    """Return the relative paths of the files that ``adapt`` published in ``root``."""
    if not (root / ADAPTED_FILE).is_file():
        return set()
    translator = read_translator_section(root)
    if "files" in translator:
        return {ADAPTED_FILE, *translator["files"]}
    # Earlier releases stored no list, so derive it from the files that the metadata refers to.
    decoding = DecodingConfig.load(root / ADAPTED_FILE)
    paths = [path for field in PATH_SETTINGS for path in decoding.get_paths(field)]
    names = {ADAPTED_FILE, *translator["models"], *(x.removeprefix(HF_PREFIX) for x in paths)}
    test = read_json(root / ADAPTED_FILE, "report", "dynfusion adapt")["test"]
    languages = Manifest.read(root / DATA).settings.languages
    names |= (
        {f"{TRANSLATIONS}/{x['name']}.{languages[1]}" for x in test["systems"]} if test else set()
    )
    for part in names & {CHANNEL_DATA} | {DATA}:
        if (root / part / MANIFEST).is_file():
            manifest = Manifest.read(root / part)
            names |= {f"{part}/{x}" for x in (MANIFEST, *manifest.files, *manifest.checksums)}
    return names


def find_lm_dictionary(lm: LMConfig) -> str | None:
    """Return the dictionary file that ``lm`` needs, or None if it contains its vocabulary."""
    source = str(lm.source)
    if lm.dictionary or source.startswith(HF_PREFIX) or not is_checkpoint(source):
        return lm.dictionary
    state = read_checkpoint(source)
    if get_options(state, "model").get("stored"):
        return None
    return get_dictionary_path(TrainingRecord.from_checkpoint(state, source).data)


def _copy_checkpoint(path: str, staging: Path, name: str, data: DataDirectory | None = None) -> str:
    """Copy a checkpoint without optimizer state and data paths, and return its relative path."""
    state = read_checkpoint(path)
    state.pop("last_optimizer_state", None)
    task = get_options(state, "task")
    overrides: dict[str, Any] = {"data": None}
    if data and task.get("_name") == MULTILINGUAL:
        overrides.update(langs=get_tagged_languages(task, data.binarized), lang_dict=None)
    config = state["args"] if state.get("cfg") is None else state["cfg"]["task"]
    (vars(config) if isinstance(config, Namespace) else config).update(overrides)
    save_checkpoint(state, staging / MODELS / f"{name}.pt")
    return f"{MODELS}/{name}.pt"


def _copy_lm(lm: LMConfig, staging: Path, index: int) -> tuple[str, str | None]:
    """Copy ``lm``, and return the relative paths of the copy and of its dictionary, if any."""
    source, name = str(lm.source), f"{MODELS}/lm{index}"
    if source.startswith(HF_PREFIX):
        is_copied = _copy_pretrained_lm(source.removeprefix(HF_PREFIX), staging / name)
        return HF_PREFIX + name if is_copied else source, None
    if not is_checkpoint(source):
        shutil.copyfile(source, staging / f"{name}.arpa")
        return f"{name}.arpa", None
    if dictionary := find_lm_dictionary(lm):
        shutil.copyfile(dictionary, staging / f"{name}.dict.txt")
    else:
        tokens = unpack_metadata(get_options(read_checkpoint(source), "model")["stored"])["lm"][
            "symbols"
        ]
        text = "".join(f"{token} 1 #fairseq:overwrite\n" for token in tokens[4:])
        (staging / f"{name}.dict.txt").write_text(text, encoding="utf-8")
    return _copy_checkpoint(source, staging, f"lm{index}"), f"{name}.dict.txt"


def _copy_pretrained_lm(name: str, output_directory: Path) -> bool:
    """Copy a model's or an adapter's directory. Return False if ``name`` is on the hub instead."""
    if not (directory := Path(name).expanduser()).is_dir():
        return False
    output_directory.mkdir()
    for path in filter(Path.is_file, directory.glob("[!.]*")):
        shutil.copyfile(path, output_directory / path.name)
    if (base := find_base_model(name)) and _copy_pretrained_lm(base, output_directory / BASE_LM):
        set_base_model(output_directory, BASE_LM)
    return True


def _list_downloads(decoding: DecodingConfig) -> list[str]:
    """Return the hub names of the LMs of ``decoding``, and of the bases of its adapters."""
    sources = [x for x in decoding.get_paths("shallow_lm") if x.startswith(HF_PREFIX)]
    names = dict.fromkeys(find_root_model(source.removeprefix(HF_PREFIX)) for source in sources)
    return [name for name in names if not Path(name).expanduser().is_dir()]


def _copy_file(path: str, staging: Path, name: str) -> str:
    """Copy a file with its suffixes, which may select its format, and return its relative path."""
    relative_path = f"{MODELS}/{name}{''.join(Path(path).suffixes)}"
    shutil.copyfile(path, staging / relative_path)
    return relative_path


def _copy_data(data: DataDirectory, output_directory: Path) -> None:
    if data.reads_raw_text:
        data.export(output_directory)
        return
    output_directory.mkdir()
    for path in map(data.get_dictionary_path, data.languages):
        shutil.copyfile(path, output_directory / path.name)
