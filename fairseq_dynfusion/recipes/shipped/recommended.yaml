# Back-translation, a channel and an LM, beside a control that trains as long. Sized for a GPU.
# The corpus is a directory of raw {train,dev,test,mono}.LANG, in any language pair.

extends: kyoto
directions: [en-ja]
seeds: [1]
systems: [none-init, back+channel+lm]
corpus_flags: --layout plain

variables:
  tokenization: lossless
  merges: 16000
