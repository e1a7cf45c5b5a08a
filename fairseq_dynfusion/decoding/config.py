"""The decoding settings, as ``tune`` writes them and ``translate --settings`` reads them."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from ..errors import InputError, format_flag
from ..io.files import read_json
from ..io.lines import PathLike
from ..lm.loading import is_checkpoint
from ..text.manifest import HF_PREFIX

MAX_BEAM = 1000
DEFAULT_SHALLOW_WEIGHT = 0.1
DEFAULT_CHANNEL_WEIGHT = 1.0
# The default weight of the text LMs together. They favor short translations, which is offset by
# subtracting the internal LM with the same weight or, with a channel, by a length bonus.
DEFAULT_TEXT_WEIGHT = 0.2
TEXT_WEIGHT_WITH_CHANNEL, TEXT_LENGTH_BONUS = 0.3, 1.0
BASE_MAX_LENGTH = 200  # fairseq's default --max-len-b
LENGTH_STEP = 64  # sources within one such range of lengths have the same maximum length

# The names of the built-in features. The added LMs are lm1, lm2 and so on.
TRANSLATOR, FUSED_LM, INTERNAL_LM = "translator", "fused_lm", "internal_lm"
CHANNEL, LENGTH, NUMBERS = "channel", "tokens", "numbers"

FAIRSEQ_FLAGS = {"beam": "--beam", "lenpen": "--lenpen", "unkpen": "--unkpen"}
FAIRSEQ_FLAGS |= {"max_length": "--max-len-b", "no_repeat_ngram_size": "--no-repeat-ngram-size"}
PATH_SETTINGS = (
    *("shallow_lm", "shallow_lm_dict", "fusion_lm", "fusion_lm_dict"),
    *("channel_model", "channel_data", "shortlist", "glossary"),
)
GLOSSARY_SETTINGS = "glossary", "glossary_encoding"
RERANK_SETTINGS = "length_bonus", "rerank_lm_weight", "rerank_ilm_weight"
# The settings from which ``rerank_filters`` was fitted.
_FILTERED_SETTINGS = (
    *("shallow_lm", "shallow_weight", "ilm_weight", "channel_model", "channel_weight"),
    *("feature_weights", "lenpen", *RERANK_SETTINGS),
)
# A setting, and those that are invalid without it.
_DEPENDENT_SETTINGS = {
    "shallow_lm": ("shallow_lm_dict",),
    "fusion_lm": ("fusion_lm_dict",),
    "channel_model": ("channel_data", "channel_weight", "channel_vocabulary"),
    "glossary": ("glossary_encoding",),
}

_Number = Annotated[float, Field(ge=-1000, le=1000)]
_WEIGHT = Field(description="a number from -1000 to 1000, without quotes")
Path = Annotated[str | None, Field(description="a path")]
Paths = Annotated[str | tuple[str, ...] | None, Field(description="a path, or a list of paths")]
Weight = Annotated[_Number, _WEIGHT]
OptionalWeight = Annotated[_Number | None, _WEIGHT]
Weights = Annotated[_Number | tuple[_Number, ...] | None, _WEIGHT]
Beam = Annotated[int, Field(ge=1, le=MAX_BEAM, description=f"an integer from 1 to {MAX_BEAM}")]
Lenpen = Annotated[float, Field(ge=-10, le=10, description="a number from -10 to 10")]
_DEPENDS_ON_CHANNEL: Any = None


class LMConfig(NamedTuple):
    name: str  # of its feature
    source: str | None  # None is the model's fused LM
    dictionary: str | None
    weight: float  # in the search


@dataclass(frozen=True)
class DecodingConfig:
    """Each field is a Python keyword, a flag of ``dynfusion`` and a key of ``--model-overrides``.

    A hypothesis's score is a weighted sum of named features. The beam search uses
    :attr:`search_weights`, and its n-best list is then ranked by :attr:`rerank_weights`.
    """

    shallow_lm: Paths = None
    shallow_lm_dict: Paths = None
    shallow_weight: Weights = None  # for each shallow_lm; without one, for the fused LM
    ilm_weight: Weight = 0.0
    fusion_lm: Path = None  # replaces the LM in the checkpoint
    fusion_lm_dict: Path = None
    beam: Beam = _DEPENDS_ON_CHANNEL  # 5, or 20 with a channel or a Hugging Face LM
    beam_margin: Annotated[
        float | None, Field(gt=0, le=1000, description="a number above 0, up to 1000")
    ] = None  # in nats: hypotheses further below their sentence's best are dropped
    lenpen: Lenpen = _DEPENDS_ON_CHANNEL  # 1, or 0 with a channel
    unkpen: Annotated[float, Field(ge=-1000, description="a number, or inf")] = 0.0
    max_length: Annotated[
        int | None, Field(ge=1, le=10_000, description="an integer from 1 to 10000")
    ] = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, description="0 or a positive integer")] = 0
    shortlist: Path = None
    early_stop: Annotated[bool, Field(description="True or False")] = False
    keep_numbers: Annotated[bool, Field(description="True or False")] = True  # needs raw sources
    channel_model: Path = None
    channel_data: Path = None
    channel_weight: OptionalWeight = None
    channel_vocabulary: Annotated[int | None, Field(ge=1, description="a positive integer")] = (
        None  # the channel's softmax covers only this many frequent tokens, and the one it scores
    )
    length_bonus: Weight = 0.0
    rerank_lm_weight: Weights = None  # by default shallow_weight
    rerank_ilm_weight: OptionalWeight = None  # by default ilm_weight
    feature_weights: Annotated[
        dict[str, _Number] | None, Field(description="a mapping from feature names to numbers")
    ] = None  # of the features that have no setting of their own
    rerank_filters: Annotated[
        dict[str, dict[str, _Number]] | None,
        Field(description="a mapping from feature names to weights by name, as tune writes it"),
    ] = None  # a feature is computed only where this weighted sum is within 1 of the list's best
    glossary: Annotated[
        str | dict[str, str] | None, Field(description="a path, or a mapping of strings")
    ] = None
    glossary_encoding: Annotated[str | None, Field(description="an encoding's name")] = None

    def __post_init__(self) -> None:
        defaults = {"beam": 20, "lenpen": 0.0} if self.channel_model else {"beam": 5, "lenpen": 1.0}
        if _has_pretrained_lm(self.shallow_lm):
            defaults["beam"] = 20
        for name, value in vars(self).items():
            value = defaults.get(name) if value is None else value
            object.__setattr__(self, name, validate_setting(name, value))
        self._validate_combination()

    def _validate_combination(self) -> None:
        lm_count = len(as_tuple(self.shallow_lm)) or 1
        for name in ("shallow_weight", "rerank_lm_weight"):
            if (weight_count := len(as_tuple(getattr(self, name)))) not in (0, lm_count):
                raise InputError(
                    f"{format_flag(name)} has {weight_count} values for {lm_count} LMs; give one "
                    "for each --shallow-lm, in the same order."
                )
        requirements = {name: key for key, names in _DEPENDENT_SETTINGS.items() for name in names}
        if not (self.feature_weights or self.shallow_lm):
            requirements |= dict.fromkeys(RERANK_SETTINGS, "channel_model")
        for name, required in requirements.items():
            if (value := getattr(self, name)) and not getattr(self, required):
                raise InputError(f"{format_flag(name)}={value} requires {format_flag(required)}.")
        if self.early_stop and self.reranks:
            raise InputError("--early-stop leaves no n-best list to rerank; remove that flag.")
        if self.rerank_filters:
            self._validate_filters(self.rerank_filters)

    def _validate_filters(self, filters: dict[str, dict[str, float]]) -> None:
        known = {TRANSLATOR, *self.rerank_names} - filters.keys()
        for name, weights in filters.items():
            is_rerank_only = name in self.rerank_names and not self.search_weights.get(name)
            if not (is_rerank_only and weights and weights.keys() <= known):
                raise InputError(
                    f"the rerank_filters entry {name!r} does not match the features of these "
                    "settings; remove rerank_filters, or run tune again."
                )
            known.add(name)

    @staticmethod
    def load(path: PathLike) -> DecodingConfig:
        """Read the settings in a file of ``dynfusion tune`` or ``dynfusion adapt``."""
        settings = read_json(path, "decoding", "dynfusion tune")
        try:
            return DecodingConfig().with_overrides(**settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def with_overrides(self, /, **overrides: Any) -> DecodingConfig:
        """Apply a user's settings on top of stored ones.

        Unlike :func:`dataclasses.replace`, this resets each setting that an override invalidates,
        such as the dictionary of a replaced LM.
        """
        if unknown := overrides.keys() - SETTING_NAMES:
            raise InputError(f"unknown setting {min(unknown)!r}; use {', '.join(SETTING_NAMES)}.")
        invalidated = self._find_invalidated_settings(overrides)
        kept = {name: value for name, value in vars(self).items() if name not in invalidated}
        return DecodingConfig(**kept | overrides)

    def _find_invalidated_settings(self, overrides: dict[str, Any]) -> set[str]:
        new = {name: as_tuple(overrides.get(name, value)) for name, value in vars(self).items()}
        replaced = [key for key in _DEPENDENT_SETTINGS if new[key] != as_tuple(getattr(self, key))]
        names = {name for key in replaced for name in _DEPENDENT_SETTINGS[key]}
        if "channel_model" in replaced:
            if not self.channel_model:
                names |= {"beam", "lenpen"}
            elif new["channel_model"]:
                names.remove("channel_weight")  # a channel that has moved keeps its weight
            else:
                names |= set(RERANK_SETTINGS)
        if _has_pretrained_lm(new["shallow_lm"]) and self.beam == DecodingConfig().beam:
            names |= set() if _has_pretrained_lm(self.shallow_lm) else {"beam"}
        if not (new["channel_model"] or overrides.get("feature_weights", True)) or not any(
            new[name] for name in ("channel_model", "feature_weights", "shallow_lm")
        ):
            names |= set(RERANK_SETTINGS)
        if len(new["shallow_lm"]) != len(as_tuple(self.shallow_lm)):
            has_stale_weight = self.shallow_weight is not None and "shallow_weight" not in overrides
            if new["shallow_lm"] and has_stale_weight:
                raise InputError(
                    "the settings have no weight for this --shallow-lm, since they were tuned "
                    "without it; give --shallow-weight too, or tune again with that LM."
                )
            names |= {"shallow_weight", "rerank_lm_weight"}
        if "shallow_weight" in overrides:
            names.add("rerank_lm_weight")
        if "ilm_weight" in overrides:
            names.add("rerank_ilm_weight")
        if any(x in names or new[x] != as_tuple(getattr(self, x)) for x in _FILTERED_SETTINGS):
            names.add("rerank_filters")
        return names

    @property
    def lms(self) -> list[LMConfig]:
        """Each ``shallow_lm``, or else the fused LM."""
        sources, weights = as_tuple(self.shallow_lm), as_tuple(self.shallow_weight)
        if not sources:
            return [LMConfig(FUSED_LM, None, None, *weights or (0.0,))]
        dictionaries = _assign_dictionaries(sources, as_tuple(self.shallow_lm_dict))
        rows = zip(sources, dictionaries, weights or [DEFAULT_SHALLOW_WEIGHT] * len(sources))
        return [LMConfig(f"lm{number}", *row) for number, row in enumerate(rows, 1)]

    @property
    def reranks(self) -> bool:
        """Whether the final ranking can differ from that of the search."""
        return self.rerank_weights != self.search_weights | {LENGTH: 0.0}

    @property
    def fast_search_settings(self) -> list[str]:
        """The names of the settings in use that fairseq's own search does not support."""
        names = "beam_margin", "early_stop", "glossary", "shortlist"
        return [name for name in names if getattr(self, name)]

    @property
    def search_weights(self) -> dict[str, float]:
        """The weight of each feature in the beam search."""
        lm_weights = {lm.name: lm.weight for lm in self.lms}
        return {TRANSLATOR: 1.0, **lm_weights, INTERNAL_LM: -self.ilm_weight}

    @property
    def rerank_weights(self) -> dict[str, float]:
        """The weight of each feature in the final ranking."""
        weights = self.search_weights
        weights.update(zip((lm.name for lm in self.lms), as_tuple(self.rerank_lm_weight)))
        if self.rerank_ilm_weight is not None:
            weights[INTERNAL_LM] = -self.rerank_ilm_weight
        if self.channel_model:
            is_default = self.channel_weight is None
            weights[CHANNEL] = DEFAULT_CHANNEL_WEIGHT if is_default else self.channel_weight  # type: ignore[assignment]
        return weights | {LENGTH: self.length_bonus} | (self.feature_weights or {})

    @property
    def rerank_names(self) -> list[str]:
        """The features that reranking computes, since their weights differ from the search's."""
        search_weights = self.search_weights
        return [
            x for x, weight in self.rerank_weights.items() if weight != search_weights.get(x, 0)
        ]

    def with_rerank_weights(self, weights: Mapping[str, float]) -> DecodingConfig:
        """The inverse of :attr:`rerank_weights`. The translator's weight must be 1.

        If ``weights`` omits the internal LM, that keeps its weight in the search.
        """
        remaining = {name: weight for name, weight in weights.items() if name != TRANSLATOR}
        return dataclasses.replace(
            self,
            rerank_lm_weight=tuple(remaining.pop(lm.name, 0.0) for lm in self.lms),
            rerank_ilm_weight=0.0 - remaining.pop(INTERNAL_LM, -self.ilm_weight),
            channel_weight=remaining.pop(CHANNEL, None),
            length_bonus=remaining.pop(LENGTH, 0.0),
            feature_weights=remaining or None,
        )

    def defer_lms(self, names: Collection[str]) -> DecodingConfig:
        """Return these settings with the weights of the text LMs ``names`` moved to reranking."""
        if not any(self.search_weights[name] for name in names):
            return self
        weights = self.rerank_weights
        if self.shallow_weight is None and self.rerank_lm_weight is None:
            total = TEXT_WEIGHT_WITH_CHANNEL if self.channel_model else DEFAULT_TEXT_WEIGHT
            weights |= dict.fromkeys(names, total / len(names))
            if self.channel_model:
                weights[LENGTH] = self.length_bonus or TEXT_LENGTH_BONUS
            elif self.rerank_ilm_weight is None:
                weights[INTERNAL_LM] -= total
        return dataclasses.replace(
            self,
            shallow_weight=tuple(0.0 if lm.name in names else lm.weight for lm in self.lms),
            rerank_lm_weight=tuple(weights[lm.name] for lm in self.lms),
            rerank_ilm_weight=0.0 - weights[INTERNAL_LM],
            length_bonus=weights[LENGTH],
        )

    def get_paths(self, name: str) -> tuple[str, ...]:
        """The paths in the setting ``name``. A glossary that is a mapping has none."""
        return tuple(value for value in as_tuple(getattr(self, name)) if isinstance(value, str))

    def map_paths(self, function: Callable[[str], str]) -> DecodingConfig:
        """Return the same settings with ``function`` applied to each path."""
        paths: dict[str, Any] = {
            name: tuple(map(function, values))
            for name in PATH_SETTINGS
            if (values := self.get_paths(name))
        }
        return dataclasses.replace(self, **paths)

    def validate_nbest(self, nbest: int) -> None:
        if not 1 <= nbest <= self.beam:
            raise InputError(f"--nbest is {nbest}; expected 1 to the --beam, {self.beam}.")
        if nbest > 1 and self.early_stop:
            raise InputError(f"--early-stop finds only the best translation, not --nbest {nbest}.")

    def for_nbest(self, nbest: int) -> DecodingConfig:
        """Return these settings, without the pruning that would leave fewer than ``nbest``."""
        if nbest == 1:
            return self
        return dataclasses.replace(self, beam_margin=None, rerank_filters=None)

    def get_max_length(self, source_length: int) -> int:
        """The maximum token count of a translation. It rises in steps, so that batches share it."""
        step_count = max(source_length - 1, 0) // LENGTH_STEP
        return self.max_length or BASE_MAX_LENGTH + 2 * LENGTH_STEP * step_count

    def get_fairseq_flags(self, precision: str | None = None) -> list[str]:
        """The arguments with which ``fairseq-generate`` decodes in the same way."""
        flags = ["--beam", str(self.beam), f"--lenpen={self.lenpen:g}"]
        if self.unkpen:
            flags.append(f"--unkpen={self.unkpen:g}")
        if self.max_length:
            flags += ["--max-len-b", str(self.max_length)]
        if self.no_repeat_ngram_size:
            flags += ["--no-repeat-ngram-size", str(self.no_repeat_ngram_size)]
        overrides = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if name not in FAIRSEQ_FLAGS and value != getattr(DecodingConfig, name)
        }
        if not self.shallow_lm and not self.shallow_weight:
            overrides.pop("shallow_weight", None)
        if precision:
            overrides["precision"] = precision
        return [*flags, "--model-overrides", repr(overrides)] if overrides else flags


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(DecodingConfig))


def validate_setting(name: str, value: Any) -> Any:
    """Return ``value`` in canonical form: a path as ``str``, and a list of one as its element."""
    value = dict(value) if isinstance(value, Mapping) else value
    values = tuple(x.item() if isinstance(x, np.generic) else x for x in as_tuple(value))
    canonical = values if len(values) > 1 else values[0] if values else None
    if canonical is None:
        return getattr(DecodingConfig, name)
    annotation, adapter = _get_type_adapter(name)
    try:
        return adapter.validate_python(canonical, strict=True)
    except ValidationError:
        expected = get_args(annotation)[-1].description
        raise InputError(f"{format_flag(name)} is {value!r}; expected {expected}.") from None


@functools.cache
def _get_type_adapter(name: str) -> tuple[Any, TypeAdapter[Any]]:
    annotation = get_type_hints(DecodingConfig, include_extras=True)[name]
    return annotation, TypeAdapter(annotation)


def as_tuple(setting: Any) -> tuple[Any, ...]:
    """Convert None, one value or a sequence of values to a tuple. Paths become strings."""
    is_list = isinstance(setting, Sequence) and not isinstance(setting, str | bytes)
    values = setting if is_list else () if setting is None else (setting,)
    return tuple(os.fspath(value) if isinstance(value, os.PathLike) else value for value in values)


def resolve_path(source: str, directory: PathLike = ".") -> str:
    """Make a path or ``hf:DIRECTORY`` absolute, if it exists. A Hub name is returned unchanged."""
    path = source.removeprefix(HF_PREFIX)
    resolved = os.path.abspath(os.path.join(directory, path))
    return source.removesuffix(path) + resolved if os.path.exists(resolved) else source


def _has_pretrained_lm(shallow_lm: Any) -> bool:
    return any(str(source).startswith(HF_PREFIX) for source in as_tuple(shallow_lm))


def _assign_dictionaries(sources: Sequence[str], dictionaries: Sequence[str]) -> list[str | None]:
    """Give the fairseq checkpoints among ``sources`` one dictionary for all, or one each."""
    if not dictionaries:
        return [None] * len(sources)
    indices = [i for i, source in enumerate(sources) if is_checkpoint(source)] or [0]
    if len(dictionaries) not in (1, len(indices)):
        raise InputError(
            f"there are {len(dictionaries)} dictionaries for {len(indices)} fairseq LMs; give one "
            "for all, or one for each."
        )
    assigned = dict(zip(indices, list(dictionaries) * len(indices)))
    return [assigned.get(i) for i in range(len(sources))]
