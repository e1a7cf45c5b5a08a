"""Monkey patches of fairseq. Each module's docstring says why no hook of fairseq can replace it."""
