# The Kyoto recipe at a tenth of the size, on the 50,000 tokenized pairs of small_parallel_enja.
# The corpus is a directory of {train,dev,test}.{en,ja}.

extends: kyoto
directions: [en-ja]
seeds: [1]
corpus_flags: --layout tanaka
prepare_flags: --pretokenized

variables:
  width: 256
  merges: 2000
  batch_tokens: 4000
  epochs: 100
  lm_epochs: 40
  rate: 4e-3
  patience: 1 # an epoch has few updates, so its dev loss is noisy
