"""Everything that registers with fairseq or patches it."""

import fairseq  # noqa: F401  (first: see the package docstring)
