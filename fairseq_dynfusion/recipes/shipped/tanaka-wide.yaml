# What an LM gains, one factor at a time, on a subset of the Tanaka corpus with a large test set.
# The corpus is a directory of tokenized {train,dev,test,mono}.{en,ja}.

directions: [en-ja, ja-en]
seeds: [1, 2]
lm_seed: 1
systems: [none, none-init, ensemble, back, lm, channel, channel+lm, back+channel+lm,
          prior, gated-init, dynamic-init, deep, cold-init, prenorm-init]
baselines: [none-init, back]
prepare_flags: --subword-size ${merges} --pretokenized
decode_flags: --precision fp32

variables:
  width: 128
  merges: 2000
  batch_tokens: 2000
  updates: 2400
  more_updates: 1700
  lm_updates: 2000
  rate: 7e-3
  precision: bf16
  lm_flags: ""
  # After the warm-up, the learning rate decays linearly to 0.
  adam: >
    --criterion fusion_cross_entropy --precision ${precision} --optimizer adam
    --adam-betas (0.9,0.98) --clip-norm 1 --max-tokens ${batch_tokens}
    --lr-scheduler polynomial_decay --warmup-updates 100 --best-checkpoint-metric nll_loss
    --lr ${rate}
  second_round: --total-num-update ${more_updates} --max-update ${more_updates} --dropout 0.15
  few_weights: --shallow-weights 0.1 --ilm-weights 0.1 # for the search; reranking tunes its own
  lstm_lm: >
    --arch fusion_lstm_lm --decoder-embed-dim ${width} --decoder-hidden-size ${2 * width}
    --share-decoder-input-output-embed --dropout 0.2 ${adam}

language_models:
  lstm: ${lstm_lm} --total-num-update ${lm_updates} --max-update ${lm_updates} ${lm_flags}
  ngram-both: {kind: ngram, text: both}

translators:
  lstm: >
    --arch dynamic_fusion_lstm --encoder-embed-dim ${width} --decoder-embed-dim ${width}
    --dropout 0.3 --label-smoothing 0.1 ${adam} --total-num-update ${updates} --max-update ${updates}

variants:
  none-init: &again {init: none, flags: "${second_round}"}
  deep: *again
  cold-init: *again
  prenorm-init: *again
  dynamic-init: *again
  gated-init: *again
  # As many updates on twice the text need less dropout, or they underfit.
  back: &back {init: none, back: none-init, flags: "${second_round} --dropout 0.1"}
  lm: {tune: ilm}
  channel+lm: {decoding_lms: [lstm, ngram-both], tune: ilm, tune_flags: "${few_weights}"}
  back+channel+lm: *back
