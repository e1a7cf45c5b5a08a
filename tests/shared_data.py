"""Real corpora that are stored beside the checkout and never committed."""

from pathlib import Path

import pytest

SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def get_shared_path(name):
    """Return the path of the real data file or directory `name`; skip the test if it is missing."""
    if not (SHARED_DATA_DIRECTORY / name).exists():
        pytest.skip(f"real data not found: ../shared/data/{name}")
    return SHARED_DATA_DIRECTORY / name
