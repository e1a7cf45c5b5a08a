"""Stock fairseq language models for which the plugin has no equivalent layers."""
