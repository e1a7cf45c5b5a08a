"""One module per ``--arch``."""
