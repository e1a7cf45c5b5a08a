"""N-gram LM estimation from raw text, without torch or fairseq. ``lm/arpa`` loads the result."""
