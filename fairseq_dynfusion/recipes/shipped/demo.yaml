# A small LM, a baseline and Dynamic Fusion, on the CPU or a GPU.
# The corpus is a directory of {train,dev,test,mono}.LANG; without one, a grammar generates the text.

work: runs/demo-real
systems: [none, dynamic]
jobs: 2
samples: 4
corpus_flags: --pairs 20000 --mono 40000
prepare_flags: --subword-size 2000

variables:
  width: 128
  epochs: 10
  lm_epochs: 3
  rate: 3e-3
  dropout: 0.2
  lm_flags: ""
  common: >
    --decoder-embed-dim ${width} --dropout ${dropout} --criterion fusion_cross_entropy
    --optimizer adam --lr ${rate} --clip-norm 1 --batch-size 32

generated:
  work: runs/demo
  corpus_flags: ""
  variables: {width: 64, lm_epochs: 2, rate: 1e-2, dropout: 0.1}

language_models:
  lstm: --arch fusion_lstm_lm ${common} --max-epoch ${lm_epochs} ${lm_flags}

translators:
  lstm: --arch dynamic_fusion_lstm --encoder-embed-dim ${width} ${common} --max-epoch ${epochs}
