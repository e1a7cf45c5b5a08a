"""Rebuilds the dictionaries and language tags of a multilingual checkpoint from its options."""

from pathlib import Path
from typing import Any

from fairseq.data.multilingual.multilingual_utils import augment_dictionary, get_lang_tok

from ..checkpoint.dictionaries import read_dictionary
from ..checkpoint.published import add_data_source_tags
from ..errors import InputError
from ..io.lines import PathLike, read_lines
from ..models.language_tags import LanguageTags
from ..text.binarized import SIDE_NAMES
from ..text.data_directory import DataDirectory
from ..text.integrity import TEXT_TAG

MULTILINGUAL = "translation_multi_simple_epoch"


def find_fixed_dictionary(
    data: DataDirectory, task_options: dict[str, Any], vocabulary_size: int | None
) -> Path | None:
    """Return the ``--fixed-dictionary`` of a model whose embedding has ``vocabulary_size`` rows."""
    if data.is_prepared or task_options.get("_name") != MULTILINGUAL:
        return None
    if path := _find_stored_file(task_options.get("fixed_dictionary"), data.root):
        return path
    path = data.shared_dictionary  # M2M-100 takes its dictionary as a flag of fairseq-generate
    return path if path and len(read_dictionary(path)) == vocabulary_size else None


def get_tagged_languages(task_options: dict[str, Any], directory: PathLike) -> list[str]:
    """Return a model's languages in the order of their tags; [] if its --lang-dict is missing."""
    if languages := task_options.get("langs"):
        return _split_commas(languages)
    if stored_path := task_options.get("lang_dict"):
        published = list(Path(directory).glob("ML50_langs.txt"))  # mBART-50's name for the file
        path = _find_stored_file(stored_path, directory) or next(iter(published), None)
        return list(filter(None, read_lines(path))) if path else []
    pairs = _split_commas(task_options.get("lang_pairs") or [])
    return sorted({lang for pair in pairs for lang in pair.split("-")})


def add_language_tags(
    task: Any, task_options: dict[str, Any], vocabulary_size: int | None, path: PathLike
) -> None:
    """Extend the dictionaries of ``task`` and set its ``language_tags``, as training did."""
    style = task_options.get("lang_tok_style") or "multilingual"
    if len(task.source_dictionary) != vocabulary_size:  # a fixed dictionary has its tags already
        if not (languages := get_tagged_languages(task_options, task.cfg.data)):
            raise InputError(
                f"the language list of {path}, {task_options.get('lang_dict')}, does not exist; "
                f"copy it into {task.cfg.data}."
            )
        specs = _split_commas(task_options.get("langtoks_specs") or "main")
        for dictionary in (task.source_dictionary, task.target_dictionary):
            augment_dictionary(dictionary, languages, style, specs, task_options.get("extra_data"))
        if task_options.get("add_data_source_prefix_tags"):
            add_data_source_tags(task)

    source, target = task.cfg.source_lang, task.cfg.target_lang
    defaults = task_options.get("encoder_langtok"), task_options.get("decoder_langtok") and "tgt"
    encoder_spec, decoder_spec = (task_options.get("langtoks") or {}).get("main", defaults)
    if not all(get_lang_tok(lang, style) in task.target_dictionary for lang in (source, target)):
        known = ", ".join(get_tagged_languages(task_options, task.cfg.data)) or "other languages"
        raise InputError(
            f"{path} knows {known}, and not {source} into {target}; name two of those with "
            "--source-lang and --target-lang."
        )

    def get_tag_id(dictionary: Any, spec: str | None) -> int | None:
        lang = source if str(spec).startswith("src") else target
        return dictionary.index(get_lang_tok(lang, style, spec)) if spec else None

    task.language_tags = LanguageTags(
        get_tag_id(task.source_dictionary, encoder_spec),
        get_tag_id(task.target_dictionary, decoder_spec),
        bool(task_options.get("lang_tok_replacing_bos_eos")),
    )


def add_text_tags(task: Any, data: DataDirectory) -> None:
    """Set the ``language_tags`` of a SRC-TGT model whose source text starts with two tags.

    Binarized text contains the tags already, but raw text cannot be encoded without them.
    """
    dictionary = task.source_dictionary
    if data.languages == SIDE_NAMES:
        tags = list(filter(TEXT_TAG.fullmatch, dictionary.symbols))
        if data.reads_raw_text and len(tags) > 1:
            raise InputError(
                f"the model of {data.root} needs language tags; give --source-lang and "
                f"--target-lang from {', '.join(tags)}."
            )
    elif all(TEXT_TAG.fullmatch(lang) and lang in dictionary for lang in data.languages):
        task.language_tags = LanguageTags(text_tags=tuple(map(dictionary.index, data.languages)))


def check_adapted_direction(adapted_data: Path, task: Any) -> None:
    """Reject another direction than that of the adapted directory's LM and tuned weights."""
    expected = DataDirectory(adapted_data).languages
    requested = task.cfg.source_lang, task.cfg.target_lang
    if requested != expected and LanguageTags.from_task(task) != LanguageTags():
        raise InputError(
            f"{adapted_data.parent} was adapted for {' into '.join(expected)}, and not for "
            f"{' into '.join(requested)}; run dynfusion adapt for that direction, or give the "
            "original checkpoint."
        )


def _find_stored_file(stored_path: str | None, directory: PathLike) -> Path | None:
    """Return the file that a checkpoint names, preferring a copy in ``directory``."""
    candidates = (Path(directory, Path(stored_path).name), Path(stored_path)) if stored_path else ()
    return next(filter(Path.is_file, candidates), None)


def _split_commas(value: str | list[str]) -> list[str]:
    return value.split(",") if isinstance(value, str) else list(value)
