"""``build_pipeline``, through which every command and both fairseq entry points decode."""

from __future__ import annotations

import logging

from ..errors import InputError
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..models.fused_model import FusedModel
from ..models.task_lm import validate_fusion_method
from .config import FUSED_LM, DecodingConfig
from .ensemble import Ensemble
from .features import BUILT_IN_FEATURES, FEATURES, Feature, FeatureContext, TextLMFeature
from .pipeline import DecodingPipeline
from .shallow_fusion import ShallowFusionModel, ShallowFusionScorer

logger = logging.getLogger(__name__)


def build_pipeline(ensemble: Ensemble, config: DecodingConfig) -> DecodingPipeline:
    """Combine loaded translators with the LMs, channel and other files that ``config`` names.

    ``ensemble`` caches those files, so a pipeline that differs only in its weights is cheap.
    In the pipeline's config, the weights of text LMs have moved from the search to reranking.
    """
    with ensemble.lock_device():
        text_lms = TextLMFeature.build(FeatureContext(ensemble, config, []))
        config = config.defer_lms([feature.name for feature in text_lms])
        models = [_build_model(model, ensemble, config) for model in ensemble.models]
        features = _build_features(FeatureContext(ensemble, config, models))
    shortlist = ensemble.load_shortlist(config.shortlist) if config.shortlist else None
    terms = None
    if config.glossary:
        terms = ensemble.load_glossary(config.glossary, config.glossary_encoding)
    return DecodingPipeline(ensemble, config, models, features, shortlist, terms)


def _build_model(
    base: FusedModel, ensemble: Ensemble, config: DecodingConfig
) -> ShallowFusionModel:
    fused_lm, fused_source = base.decoder.lm, base.lm_source
    if config.fusion_lm:
        fused_lm, fused_source = _load_replacement_lm(base, ensemble, config), config.fusion_lm
    weighted_lms, fused_weight = [], 0.0
    for _, source, dictionary, weight in config.lms:
        if source:
            if isinstance(lm := ensemble.load_shallow_lm(source, dictionary), VocabularyAdapter):
                weighted_lms.append((lm, weight))
        elif fused_weight := weight:
            if fused_lm is None:
                raise InputError(
                    f"The LM weight is {weight}, but this model has no language model. Name one "
                    "with --shallow-lm; in fairseq's commands, with --lm-path or with shallow_lm "
                    "in --model-overrides."
                )
            validate_fusion_method("shallow", fused_lm, str(fused_source))
    scorer = ShallowFusionScorer(weighted_lms, fused_weight, config.ilm_weight, base.decoder.tags)
    is_active = any(scorer.active_terms)
    return ShallowFusionModel(
        base, ensemble.task, (fused_lm, fused_source), scorer if is_active else None
    )


def _load_replacement_lm(
    base: FusedModel, ensemble: Ensemble, config: DecodingConfig
) -> VocabularyAdapter:
    """Load ``fusion_lm``, if the fusion method of ``base`` can read it."""
    trained_lm, fusion, source = base.decoder.lm, base.decoder.fusion, str(config.fusion_lm)
    if trained_lm is None or fusion is None:
        raise InputError("This model has no fused LM to replace; add one as shallow_lm.")
    if fusion.reads == "hidden":
        raise InputError(
            f"{base.fusion_method} fusion was trained on one LM's hidden state, so fusion_lm "
            "cannot replace that LM. Add the new one as shallow_lm."
        )
    lm = ensemble.load_lm(source, config.fusion_lm_dict)
    if not fusion.accepts(trained_lm, lm):
        raise InputError(
            f"{source} cannot replace {base.lm_source}: this {base.fusion_method} model needs an "
            "LM with the same vocabulary. Add it as shallow_lm instead."
        )
    return lm


def _build_features(context: FeatureContext) -> dict[str, Feature]:
    built_in = [feature for kind in BUILT_IN_FEATURES for feature in kind.build(context)]
    additional = [feature for kind in FEATURES for feature in kind.build(context)]
    features = {feature.name: feature for feature in (*built_in, *additional)}
    if len(features) < len(built_in) + len(additional):
        names = [feature.name for feature in (*built_in, *additional)]
        raise InputError(f"two features have the same name, among {', '.join(names)}.")
    known_names = [feature.name for feature in additional]
    if unknown := (context.config.feature_weights or {}).keys() - known_names:
        raise InputError(
            f"--feature-weights names {min(unknown)!r}, but the additional features are "
            f"{known_names}; import the module that defines it, with --user-dir."
        )
    if context.config.rerank_weights.get(FUSED_LM) and FUSED_LM not in features:
        raise InputError("--rerank-lm-weight needs a language model; name one with --shallow-lm.")
    return features
