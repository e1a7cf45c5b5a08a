"""Routes each sentence of an adapted directory to its adapted system or its original model."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

from ..decoding.batching import TokenIds
from ..decoding.builder import build_pipeline
from ..decoding.config import RERANK_SETTINGS, DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.pipeline import DecodingPipeline, Scores
from ..errors import InputError
from ..text.domain_classifier import DomainClassifier

AUTO, DOMAIN, GENERAL, MEMORY = "auto", "domain", "general", "memory"
ROUTES = AUTO, DOMAIN, GENERAL  # the values of --route

# Settings of the adapted system alone. All others, such as max_length, apply to both routes.
DOMAIN_SETTINGS = (
    *("shallow_lm", "shallow_lm_dict", "shallow_weight", "ilm_weight", "feature_weights"),
    *("fusion_lm", "fusion_lm_dict", "channel_model", "channel_data", "channel_weight"),
    *("channel_vocabulary", "rerank_filters", *RERANK_SETTINGS),
)
# Settings whose stored values suit only the domain.
_SHARED_IF_OVERRIDDEN = "beam", "beam_margin", "lenpen", "no_repeat_ngram_size"


class Router:
    """Selects routes, and loads the original model when a sentence first needs it.

    ``route`` is one of ``ROUTES``. ``overrides`` names the settings that the user gave.
    """

    def __init__(self, ensemble: CheckpointEnsemble, route: str, overrides: Collection[str]):
        if route not in ROUTES:
            raise InputError(f"--route is {route!r}; choose from {', '.join(ROUTES)}.")
        adapted = ensemble.adapted
        if route != AUTO and adapted is None:
            raise InputError(f"--route {route} requires an adapted directory as --model.")
        self._ensemble, self._route, self._overrides = ensemble, route, set(overrides)
        path = adapted.router if adapted and route == AUTO else None
        self._classifier = DomainClassifier.load(path) if path else None
        self._original_paths = adapted.original_models if adapted else []
        self._original = None if self._original_paths else ensemble
        self._lock = threading.Lock()

    def build_pipeline(
        self, config: DecodingConfig, overrides: Collection[str] = ()
    ) -> DecodingPipeline:
        """Build the pipeline of ``config``, which is routed if this router has a second route."""
        pipeline = build_pipeline(self._ensemble, config)
        if self._classifier is None and self._route != GENERAL:
            return pipeline
        general_config = get_general_config(config, {*self._overrides, *overrides})
        fields = {x.name: getattr(pipeline, x.name) for x in dataclasses.fields(pipeline)}
        return RoutedPipeline(**fields, router=self, general_config=general_config)

    def select_routes(self, sources: Sequence[TokenIds]) -> list[str]:
        if self._classifier is None:
            return [self._route] * len(sources)
        in_domain = self._classifier.is_in_domain(sources)
        return [DOMAIN if x or not ids else GENERAL for x, ids in zip(in_domain, sources)]

    def load_original(self) -> CheckpointEnsemble:
        ensemble = self._ensemble
        with ensemble.lock_device(), self._lock:
            self._original = self._original or CheckpointEnsemble(
                self._original_paths,
                ensemble.data,
                cpu=ensemble.device.type == "cpu",
                precision=ensemble.precision,
                batch_size=ensemble.batch_size,
            )
            return self._original


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutedPipeline(DecodingPipeline):
    """The adapted system's pipeline, with what :func:`map_routes` needs for the general route."""

    router: Router
    general_config: DecodingConfig

    def score(self, sources: Sequence[TokenIds], targets: Sequence[TokenIds]) -> list[Scores]:
        """Score each target with the system that translates its source."""
        if len(sources) != len(targets):
            return super().score(sources, targets)  # raises InputError

        def score_route(_: str | None, pipeline: DecodingPipeline, rows: list[int]) -> list[Scores]:
            pairs = [sources[i] for i in rows], [targets[i] for i in rows]
            return DecodingPipeline.score(pipeline, *pairs)

        return map_routes(score_route, self, sources)


def get_general_config(config: DecodingConfig, overrides: Collection[str] = ()) -> DecodingConfig:
    """Return ``config`` without the adapted system's LMs, channel and tuned values."""
    excluded = {*DOMAIN_SETTINGS, *(x for x in _SHARED_IF_OVERRIDDEN if x not in overrides)}
    return DecodingConfig(**{k: v for k, v in vars(config).items() if k not in excluded})


def map_routes[T](
    function: Callable[[str | None, DecodingPipeline, list[int]], Sequence[T]],
    pipeline: DecodingPipeline,
    sources: Sequence[TokenIds],
    min_beam: int = 1,
) -> list[T]:
    """Call ``function(route, its pipeline, indices)`` for each route; merge in source order.

    The route is None if ``pipeline`` is not routed.
    """
    results: dict[int, T] = {}
    for route, route_pipeline, indices in _group_by_route(pipeline, sources, min_beam):
        results.update(zip(indices, function(route, route_pipeline, indices), strict=True))
    return [results[i] for i in range(len(sources))]


def _group_by_route(
    pipeline: DecodingPipeline, sources: Sequence[TokenIds], min_beam: int
) -> Iterator[tuple[str | None, DecodingPipeline, list[int]]]:
    if not isinstance(pipeline, RoutedPipeline):
        yield None, pipeline, list(range(len(sources)))
        return
    routes = pipeline.router.select_routes(sources)
    if indices := [i for i, route in enumerate(routes) if route == DOMAIN]:
        yield DOMAIN, pipeline, indices
    if indices := [i for i, route in enumerate(routes) if route == GENERAL]:
        config = pipeline.general_config
        config = config.with_overrides(beam=max(config.beam, min_beam)).for_nbest(min_beam)
        yield GENERAL, build_pipeline(pipeline.router.load_original(), config), indices
