"""Reads tuned settings, and checks that they belong to the models that are to use them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..errors import InputError
from ..io.files import read_json
from ..io.lines import PathLike

logger = logging.getLogger(__name__)


def load_config(
    ensemble: CheckpointEnsemble, settings: PathLike | DecodingConfig | None
) -> DecodingConfig:
    """Return ``settings``, or else those of an adapted directory, or else the defaults."""
    if settings is None or isinstance(settings, DecodingConfig):
        return settings or ensemble.stored_config or DecodingConfig()
    fingerprints = dict(zip(ensemble.paths, ensemble.fingerprints))
    validate_tuning_target(settings, get_direction(ensemble), fingerprints)
    return DecodingConfig.load(settings)


def get_direction(ensemble: CheckpointEnsemble) -> dict[str, str]:
    """The ``direction`` object of a file of ``dynfusion tune`` or ``dynfusion rerank``."""
    return dict(zip(("source", "target"), ensemble.data.languages))


def validate_tuning_target(
    path: PathLike, direction: Mapping[str, str], fingerprints: Mapping[str, str]
) -> None:
    """Reject a file that was tuned for another direction, and warn of one for other models.

    ``fingerprints`` maps checkpoint paths to their fingerprints. Older files record neither.
    """
    tuned_direction = _read_optional_object(path, "direction")
    if tuned_direction not in (None, direction):
        tuned, actual = (" into ".join(map(str, d.values())) for d in (tuned_direction, direction))  # type: ignore[union-attr]
        raise InputError(
            f"{path} was tuned for {tuned}, so its LMs and weights do not apply to {actual}; tune "
            "again for this direction."
        )
    tuned_for = _read_optional_object(path, "tuned_for")
    if tuned_for is not None and sorted(tuned_for.values()) != sorted(fingerprints.values()):
        logger.warning(
            "%s was tuned for %s, not for %s; its weights may not suit, so tune again",
            *(path, " and ".join(tuned_for), " and ".join(fingerprints)),
        )


def _read_optional_object(path: PathLike, key: str) -> dict[str, Any] | None:
    try:
        return read_json(path, key, "dynfusion tune")
    except InputError:  # if the file itself is at fault, reading its settings reports that
        return None
