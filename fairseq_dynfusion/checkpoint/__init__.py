"""Reading, validating and writing checkpoints and their dictionaries."""
