"""Frozen target-side language models, and their adapters to the target vocabulary."""

import fairseq  # noqa: F401  (must be imported first; see the package docstring)
