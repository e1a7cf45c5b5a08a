"""Vocabulary adapters, which let an LM consume and predict tokens of the target vocabulary."""
