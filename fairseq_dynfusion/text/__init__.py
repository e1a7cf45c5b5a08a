"""Converts between text and a model's tokens: tokenizers, subwords and the manifest."""
