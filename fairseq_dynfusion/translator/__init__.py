"""The translation model's encoders, attention and decoders. Independent of language models."""

import fairseq  # noqa: F401  (must be imported first; see the package docstring)
