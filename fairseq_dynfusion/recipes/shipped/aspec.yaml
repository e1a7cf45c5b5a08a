# Chapter 5 of the thesis. ASPEC is licensed, and the thesis's scores have not been reproduced.
# The corpus is the directory as it is distributed.

directions: [en-ja, ja-en]
seeds: [1, 2]
vocabularies: [word, bpe, bpe+word]
systems: [none, postnorm, prenorm, dynamic]
corpus_flags: --layout aspec
prepare_flags: >
  --tokenization thesis --max-length 60 --max-words 30000 --subword-size 16000 --keep-overlap
tune_flags: --lenpens 1 # the thesis tunes nothing

variables:
  lm_flags: ""
  # Table 5.2, which names no dropout.
  adagrad: --criterion fusion_cross_entropy --optimizer adagrad --lr 0.01 --batch-size 128 --dropout 0

language_models:
  lstm: --arch fusion_lstm_lm --decoder-embed-dim 512 ${adagrad} --max-epoch 15 ${lm_flags}

translators:
  lstm: >
    --arch dynamic_fusion_lstm --encoder-embed-dim 512 --decoder-embed-dim 512 ${adagrad}
    --max-epoch 100

# The thesis runs Simple Fusion only where the two vocabularies are the same.
variants:
  postnorm: {only: [word, bpe]}
  prenorm: {only: [word, bpe]}
