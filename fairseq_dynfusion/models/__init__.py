"""fairseq models that combine a translator, an LM and a fusion method."""

import fairseq  # noqa: F401  (first: see the package docstring)
