"""Translation metrics (BLEU, chrF, RIBES), significance tests and score tables."""
