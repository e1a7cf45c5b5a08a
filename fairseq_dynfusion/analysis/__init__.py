"""Inspect a model's attention and the effect of its LM: metrics, traces, reports and plots."""

import fairseq  # noqa: F401  (first: see the package docstring)
