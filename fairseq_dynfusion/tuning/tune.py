"""``dynfusion tune``: selects the length penalty and the feature weights on the dev set."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from ..decoding.builder import build_pipeline
from ..decoding.config import (
    CHANNEL,
    GLOSSARY_SETTINGS,
    INTERNAL_LM,
    LENGTH,
    DecodingConfig,
    as_tuple,
    resolve_path,
    validate_setting,
)
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.model_loader import Languages, Paths
from ..decoding.pipeline import DecodingPipeline
from ..decoding.teacher_forcing import has_scoring_lm
from ..errors import InputError, format_flag
from ..inference.settings_file import get_direction
from ..io.lines import PathLike
from ..text.data_directory import TextTools
from .dev_set import DevSet, compute_statistics, encode_raw_set, read_binarized_set, read_raw_set
from .grid import LENPENS, STAGES, WEIGHTS, Point, search_grid
from .lm_metrics import LMMetrics, evaluate_lms
from .mert import NBestFeatures, fit_weights
from .selection import (
    Gain,
    Selection,
    compute_objective,
    estimate_gain,
    select_point,
    validate_metric,
)
from .shortcuts import CachingDecoder, compute_loss_rate, select_shortcuts
from .trials import Trial, TrialRunner

GRID_SETTINGS = "lenpen", "shallow_weight", "ilm_weight"
TUNED_SETTINGS = (
    *GRID_SETTINGS,
    *("rerank_lm_weight", "rerank_ilm_weight", "feature_weights", "rerank_filters"),
)
DEFAULT_MAX_LOSS = 0.2

type Grid = list[list[float]]  # the candidates of each coordinate of a Point


@dataclass
class TuningResult:
    """``dataclasses.asdict`` gives the JSON of ``dynfusion tune``."""

    decoding: DecodingConfig  # the selected settings
    fairseq_flags: list[str]
    metric: str
    best: Trial  # their scores on the dev set
    untuned: Trial
    expected_gain: dict[str, Gain]  # over the untuned model, cross-validated
    stages: dict[str, Trial]  # the selection at the end of each stage
    lms: list[LMMetrics]
    sentences: int
    searches: int
    signatures: dict[str, str]
    tuned_for: dict[str, str]  # each checkpoint's fingerprint
    direction: dict[str, str]
    trials: list[Trial]


@dataclass(frozen=True)
class TuningConfig:
    """What is tuned, and among which values. The fields are keywords of :func:`tune`."""

    up_to: str | None = None
    metric: str = "bleu"
    lenpens: Sequence[float] = LENPENS
    shallow_weights: Sequence[float] | None = None
    ilm_weights: Sequence[float] = WEIGHTS
    exhaustive: bool = False
    workers: int | None = None
    max_loss: float = DEFAULT_MAX_LOSS

    def __post_init__(self) -> None:
        validate_metric(self.metric)
        if not 0 <= self.max_loss <= 100:
            raise InputError(f"--max-loss is {self.max_loss}; expected a number from 0 to 100.")
        if self.up_to not in (None, *STAGES):
            raise InputError(f"--tune is {self.up_to!r}; choose from {', '.join(STAGES)}.")
        if not self.lenpens:
            raise InputError("--lenpens is empty; give at least one length penalty.")
        candidates = self.lenpens, self.shallow_weights or (), self.ilm_weights
        for name, values in zip(GRID_SETTINGS, candidates):
            for value in values:
                validate_setting(name, value)


def tune(
    model: Paths,
    data: PathLike | None = None,
    source: PathLike | None = None,
    references: Paths | None = None,
    *,
    tokenized: bool = False,
    up_to: str | None = None,
    metric: str = "bleu",
    lenpens: Sequence[float] = LENPENS,
    shallow_weights: Sequence[float] | None = None,
    ilm_weights: Sequence[float] = WEIGHTS,
    exhaustive: bool = False,
    max_loss: float = DEFAULT_MAX_LOSS,
    encoding: str = "utf-8",
    workers: int | None = None,
    tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
    languages: Languages = (None, None),
    cpu: bool = False,
    precision: str | None = None,
    batch_size: int | None = None,
    **settings: Any,
) -> TuningResult:
    """Maximize ``metric`` on raw files, by default the valid set of the directory ``data``.

    ``tokenized`` uses the binarized valid set, which is the default for a directory of
    ``fairseq-preprocess``. The stages run ``up_to`` the one named. Weights of 0 are always tried,
    and negative ones too if there are several LMs. Reranking gets the shortcuts that together lose
    an estimated ``max_loss`` points of ``metric`` at most. Further keywords are the fields of
    :class:`.DecodingConfig` that stay fixed, such as ``beam``, ``shallow_lm`` or ``channel_model``.
    """
    tuning = TuningConfig(
        up_to, metric, lenpens, shallow_weights, ilm_weights, exhaustive, workers, max_loss
    )
    if tokenized and (source or references):
        raise InputError(
            "--tokenized uses the binarized valid set, and excludes --input and --ref."
        )
    if given := [name for name in TUNED_SETTINGS if name in settings]:
        raise InputError(
            f"tune chooses {format_flag(given[0])} itself; give its candidates instead."
        )
    runtime: dict[str, Any] = {"cpu": cpu, "precision": precision, "batch_size": batch_size}
    ensemble = CheckpointEnsemble(model, data, tools=tools, languages=languages, **runtime)
    config = _reset_weights(ensemble.stored_config or DecodingConfig()).with_overrides(**settings)
    has_raw_set = ensemble.data.get_raw_path("valid", ensemble.data.languages[0]) is not None
    if source or references or (has_raw_set and not tokenized):
        raw = read_raw_set(ensemble.data, source, references, encoding)
        dev = encode_raw_set(ensemble, raw, config)
    else:
        dev = read_binarized_set(ensemble, config)
    return tune_ensemble(ensemble, config, dev, tuning)


def tune_ensemble(
    ensemble: CheckpointEnsemble, config: DecodingConfig, dev: DevSet, tuning: TuningConfig
) -> TuningResult:
    """:func:`tune` for loaded models. A stage's selection stands if it gains on held-out text."""
    if config.early_stop:
        raise InputError("tune compares whole n-best lists; remove early_stop.")
    pipeline = build_pipeline(ensemble, config)
    grids, search_config = _build_grids(pipeline, tuning), config
    if config.channel_model or pipeline.text_lm_names:
        # The long lists for reranking are generated once, with the weights of a small beam.
        small_beam = min(config.beam, DecodingConfig().beam)
        search_config = config.with_overrides(channel_model=None, beam=small_beam)
    runner = TrialRunner(ensemble, search_config, dev, tuning.lenpens, tuning.workers)
    point: Point = (0.0,) * len(grids["lenpen"])
    baseline = untuned = runner.evaluate_point(point)[0]
    selected = untuned_config = runner.get_config(point, runner.lenpens[0])
    selection, stages = Selection(None, untuned, untuned), {}
    for stage, grid in grids.items():
        point = _run_local_search(runner, grid, point, baseline, tuning)
        results, configs = runner.get_results()
        selection = select_point(results, selection, baseline, tuning.metric)
        if selection.point is not None:
            selected = configs[(results.points == selection.point).all(1).argmax()]
        stages[stage] = Trial.from_statistics(selected, selection.statistics)
        baseline = selection.statistics if stage == "lenpen" else baseline
    if has_rerank_stage := bool(pipeline.rerank_only_features):
        weights = {name: getattr(selected, name) for name in ("shallow_weight", "ilm_weight")}
        lists = build_pipeline(ensemble, config.with_overrides(**weights, lenpen=0.0))
        selection, reranking = _tune_reranking(runner, lists, grids, selection, baseline, tuning)
        selected = reranking or selected
        stage = "channel" if config.channel_model else "rerank"
        stages[stage] = Trial.from_statistics(selected, selection.statistics)

    portable = _make_portable(selected)
    trials = map(Trial.from_statistics, configs, results.statistics)
    return TuningResult(
        decoding=portable,
        fairseq_flags=portable.get_fairseq_flags(ensemble.precision),
        metric=tuning.metric,
        best=Trial.from_statistics(selected, selection.statistics),
        untuned=Trial.from_statistics(untuned_config, untuned),
        expected_gain=estimate_gain(selection, untuned),
        stages=stages,
        lms=evaluate_lms(pipeline, dev),
        sentences=len(dev.sources),
        searches=len(runner.statistics) + has_rerank_stage,
        signatures=dev.evaluator.signatures,
        tuned_for=dict(zip(ensemble.paths, ensemble.fingerprints)),
        direction=get_direction(ensemble),
        trials=sorted(trials, key=lambda t: (*as_tuple(t.shallow_weight), t.ilm_weight, t.lenpen)),
    )


def _run_local_search(
    runner: TrialRunner, grid: Grid, start: Point, baseline: np.ndarray, tuning: TuningConfig
) -> Point:
    with tqdm(desc="tuning", unit=" searches", delay=1, leave=False, disable=None) as bar:

        def evaluate_point(point: Point) -> float:
            bar.update(point not in runner.statistics)
            totals = runner.evaluate_point(point).sum(1)
            return float(compute_objective(totals, baseline.sum(0), tuning.metric).max())

        return search_grid(evaluate_point, grid, start, tuning.exhaustive)


def _tune_reranking(
    runner: TrialRunner,
    pipeline: DecodingPipeline,
    grids: dict[str, Grid],
    previous: Selection,
    baseline: np.ndarray,
    tuning: TuningConfig,
) -> tuple[Selection, DecodingConfig | None]:
    """Tune all the rerank weights together, on the n-best lists that ``pipeline`` generates."""
    dev, config = runner.dev, pipeline.config
    names = [lm.name for lm in config.lms if lm.name not in pipeline.text_lm_names]
    names *= "shallow" in grids
    if "ilm" in grids and not config.channel_model:  # a channel already discounts likely targets
        names.append(INTERNAL_LM)
    decoder = CachingDecoder(runner.ensemble, dev)
    nbest = decoder.generate_nbest(config)
    features = decoder.compute_features(config, [*names, *pipeline.rerank_only_features, LENGTH])
    outputs = [(i, h.ids) for i, hypotheses in enumerate(nbest) for h in hypotheses]
    with_ribes = tuning.metric == "ribes"
    rows = compute_statistics(dev.evaluator, outputs, runner.detokenize, tuning.workers, with_ribes)
    table = NBestFeatures(features, rows, list(map(len, nbest)))
    fixed = {} if config.channel_weight is None else {CHANNEL: config.channel_weight}
    selection = fit_weights(table, previous, baseline, tuning.metric, fixed)
    if selection.point is None:
        return selection, None
    weights = selection.point.round(4) + 0.0  # not -0.0
    statistics = runner.score_outputs([outputs[i] for i in table.find_best_candidates(weights)])
    reranking = config.with_rerank_weights(dict(zip(table.names, weights.tolist())))
    if tuning.max_loss and (loss_rate := compute_loss_rate(table, weights, tuning.metric)) > 0:
        faster = select_shortcuts(decoder, reranking, tuning.max_loss / loss_rate)
        faster_statistics = runner.score_outputs(list(enumerate(decoder.translate(faster))))
        faster_score, previous_score = (
            compute_objective(x.sum(0), baseline.sum(0), tuning.metric)
            for x in (faster_statistics, previous.statistics)
        )
        if faster_score > previous_score:
            reranking, statistics = faster, faster_statistics
    return selection._replace(statistics=statistics), reranking


def _build_grids(pipeline: DecodingPipeline, tuning: TuningConfig) -> dict[str, Grid]:
    """For each stage, the candidates of each LM's weight and of the internal LM's."""
    config = pipeline.config
    has_lm = config.shallow_lm or all(map(has_scoring_lm, pipeline.models))
    if tuning.up_to == "shallow" and not has_lm:
        raise InputError(
            "--tune shallow needs an LM over the translator's tokens, and not every model here "
            "has one; name it with --shallow-lm."
        )
    if tuning.up_to == "lenpen" and config.shallow_lm:
        raise InputError("--tune lenpen would leave --shallow-lm unused; give --tune shallow.")
    lm_count = len(config.lms)
    search_lm_count = lm_count - len(pipeline.text_lm_names)
    defaults = [sign * weight for weight in WEIGHTS for sign in (1, -1)[:search_lm_count]]
    candidates = [0.0, *(tuning.shallow_weights or defaults)] if has_lm else [0.0]
    shallow = [[0.0] if lm.name in pipeline.text_lm_names else candidates for lm in config.lms]
    grids = {
        "lenpen": [[0.0]] * (lm_count + 1),
        "shallow": [*shallow, [0.0]],
        "ilm": [*shallow, [0.0, *tuning.ilm_weights]],
    }
    stages = STAGES[: STAGES.index(tuning.up_to or STAGES[-1]) + 1]
    return {stage: grids[stage] for stage in stages if stage != "shallow" or has_lm}


def _reset_weights(config: DecodingConfig) -> DecodingConfig:
    """Keep only the beam size, the LMs, the channel and the glossary of ``config``."""
    names = ["beam", "shallow_lm", "shallow_lm_dict", "channel_model", "channel_data"]
    names += GLOSSARY_SETTINGS
    return DecodingConfig(**{name: getattr(config, name) for name in names})


def _make_portable(config: DecodingConfig) -> DecodingConfig:
    """Make the paths absolute, and remove the LMs if all their weights are 0."""
    needs_lms = config.reranks and not (config.channel_model or config.feature_weights)
    if not (needs_lms or any(as_tuple(config.shallow_weight) + as_tuple(config.rerank_lm_weight))):
        lm_settings: dict[str, Any] = dict.fromkeys(
            ("shallow_lm", "shallow_lm_dict", "rerank_lm_weight")
        )
        config = dataclasses.replace(config, **lm_settings, shallow_weight=0.0)
    return config.map_paths(resolve_path)
