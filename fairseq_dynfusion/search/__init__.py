"""The fast beam search."""

import fairseq  # noqa: F401  (first: see the package docstring)
