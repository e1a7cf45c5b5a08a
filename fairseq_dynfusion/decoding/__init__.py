"""The decoding pipeline: beam search, named features and reranking, on token IDs."""

import fairseq  # noqa: F401  (imported first: see the package docstring)
