"""Selecting decoding weights on a dev set, and reranking n-best lists."""
