"""The schema of a recipe: its keys, their types and defaults, and their cross-references."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from ..errors import InputError, validate_choice
from ..io.schema import ConfigModel, Name, NamedValues, Nullable, ValueList, require_pattern
from ..jobs.config import ExecutorConfig
from . import DEFAULT_BASELINES, VOCABULARIES

MAX_DEPTH = 50  # of nested keys, and of chains of references, `extends`, `like`, `init` or `back`
DEFAULT_LM = "lstm"


def _split_flags(value: Any) -> Any:
    if not isinstance(value, str) or value.lstrip()[:1] not in ("", "-"):
        raise ValueError("expected flags, which start with --")
    return value.split()


def _require_nonempty(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("expected at least one value")
    return values


type NonEmptyList[T] = Annotated[ValueList[T], AfterValidator(_require_nonempty)]
Flags = Annotated[tuple[str, ...], BeforeValidator(_split_flags)]
Direction = Annotated[
    str, require_pattern(r"(\w+)-(?!\1$)\w+", "pairs of two languages, such as 'en-ja ja-en'")
]
Vocabulary = Annotated[
    str, require_pattern("|".join(map(re.escape, VOCABULARIES)), " or ".join(VOCABULARIES))
]


class LanguageModelConfig(ConfigModel, frozen=True):
    kind: Literal["neural", "ngram"] = "neural"
    flags: Flags = ()  # for fairseq-train, or --order for an n-gram model
    text: Literal["mono", "train", "both"] = "mono"


class SystemConfig(ConfigModel, frozen=True):
    """One table row. ``init``, ``back`` and ``channel`` name another system's trained model."""

    title: str = ""
    translator: Nullable[Name] = None
    fusion: Nullable[Name] = "none"  # None for a stock fairseq model
    lm: Name = DEFAULT_LM
    flags: Flags = ()
    init: Nullable[Name] = None
    back: Nullable[Name] = None
    prior: Nullable[Name] = None
    average: Nullable[NonNegativeInt] = None
    ensemble: int = Field(1, ge=1, le=100)
    channel: Nullable[Name] = None
    decoding_lms: ValueList[Name] | None = None
    tune: Nullable[Literal["lenpen", "shallow", "ilm"]] = None
    tune_flags: Flags = ()
    only: ValueList[Vocabulary] = ()

    @property
    def has_fused_lm(self) -> bool:
        return self.fusion not in (None, "none")

    @property
    def tuning_level(self) -> str:
        return self.tune or ("shallow" if self.decoding_lms else "lenpen")

    @property
    def candidate_lms(self) -> tuple[str, ...]:
        """The LMs whose shallow fusion weights are tuned, in addition to a fused LM."""
        if self.decoding_lms is not None:
            return self.decoding_lms
        return () if self.has_fused_lm or self.tuning_level == "lenpen" else (self.lm,)


class Recipe(ExecutorConfig, frozen=True):
    """docs/recipes.md describes each key."""

    systems: NonEmptyList[Name] = ("none", "dynamic")
    baselines: ValueList[Name] = DEFAULT_BASELINES
    directions: NonEmptyList[Direction] = ("en-ja",)
    vocabularies: NonEmptyList[Vocabulary] = ("bpe",)
    seeds: NonEmptyList[NonNegativeInt] = (1,)
    lm_seed: Nullable[NonNegativeInt] = None
    translator: Name = "lstm"
    average: NonNegativeInt = 0
    keep_epochs: NonNegativeInt = 0
    until: Literal["prepare", "dev", "tables"] = "tables"
    samples: NonNegativeInt = 0
    work: Annotated[str, require_pattern(".+", "a directory")] = "runs/recipe"

    corpus_flags: Flags = ()
    prepare_flags: Flags = ()
    train_flags: Flags = ()
    back_flags: Flags = ()
    tune_flags: Flags = ()
    decode_flags: Flags = ()
    run_flags: Flags = ()

    translators: NamedValues[Flags] = {}
    language_models: NamedValues[LanguageModelConfig] = {}
    variants: NamedValues[SystemConfig] = {}

    def supports_vocabulary(self, system_name: str, vocabulary: str) -> bool:
        return vocabulary in (self.variants[system_name].only or VOCABULARIES)

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name in self.baselines:
            self._get_system(name)
        depths: dict[str, int] = {}
        for name in self.systems:
            self._validate_training(name, depths)
            system = self.variants[name]
            self._validate_lms(name, system.candidate_lms)
            if system.channel:
                self._validate_training(system.channel, depths)
            if system.decoding_lms and system.tune == "lenpen":
                raise InputError(
                    f"system {name}: with tune=lenpen, decoding_lms would get no weight; set tune "
                    "to shallow or ilm."
                )
        if not any(self.supports_vocabulary(s, v) for s in self.systems for v in self.vocabularies):
            raise InputError("the key `only` of every system excludes all of the vocabularies.")
        return self

    def _get_system(self, name: str) -> SystemConfig:
        validate_choice(name, self.variants, f"unknown system {name!r}")
        return self.variants[name]

    def _validate_training(
        self, name: str, depths: dict[str, int], dependents: tuple[str, ...] = ()
    ) -> int:
        """Return the length of the longest ``init``/``back`` chain, memoized in ``depths``."""
        system = self._get_system(name)
        if name in dependents:
            raise InputError(f"system {name} depends on itself; change its init or back.")
        if len(dependents) + depths.get(name, 1) > MAX_DEPTH:
            raise InputError(f"init and back chain more than {MAX_DEPTH} systems, at {name}.")
        if name not in depths:
            model = system.translator or self.translator
            validate_choice(model, self.translators, f"system {name}: unknown translator {model!r}")
            requires_lm = system.has_fused_lm or system.lm != DEFAULT_LM
            self._validate_lms(name, [system.lm if requires_lm else None, system.prior])
            parents = filter(None, (system.init, system.back))
            chain = *dependents, name
            parent_depths = [self._validate_training(x, depths, chain) for x in parents]
            depths[name] = 1 + max(parent_depths, default=0)
        return depths[name]

    def _validate_lms(self, system_name: str, lm_names: Iterable[str | None]) -> None:
        for name in filter(None, lm_names):
            message = f"system {system_name}: unknown language model {name!r}"
            validate_choice(name, self.language_models, message)
