"""``dynfusion prepare``: from a corpus to a directory of fairseq data."""
