"""Layers, the chunked loss, precision control and CUDA graphs. Independent of fusion methods.

Shape legend for the whole package: B sentences, K beam size, N rows (tokens or hypotheses), S
source positions, T target positions, H hidden size, V vocabulary size.
"""

PRECISIONS = ("fp32", "bf16", "int8")  # importable without torch, unlike the modules
