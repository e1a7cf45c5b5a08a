"""Using trained models: loading them once, then translating and scoring."""

import fairseq  # noqa: F401  (first: see the package docstring)
