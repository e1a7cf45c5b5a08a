"""N-gram language models, in the ARPA format."""
