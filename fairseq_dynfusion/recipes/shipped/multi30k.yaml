# English to German image descriptions, with a Transformer of the size of Wu et al.'s (2021).
# The corpus is a directory of tokenized {train,dev,test}.{en,de} and mono.de.
# That paper shares its merges and embeddings between the languages, and trains for longer.

directions: [en-de]
translator: tiny
systems: [none, none-init, ensemble, back, lm, channel, channel+lm, back+channel+lm, wide]
baselines: [none-init, back]
prepare_flags: --subword-size ${merges} --pretokenized
decode_flags: --precision fp32

variables:
  width: 128
  merges: 5000
  batch_tokens: 2048
  updates: 5000
  more_updates: 3000
  warmup: 400
  rate: 4e-3
  precision: bf16
  second_round: --total-num-update ${more_updates} --max-update ${more_updates}
  upsampled: ${second_round} --upsample-primary 5 --dropout 0.1 # as much real text as synthetic
  # After the warm-up, the learning rate decays linearly to 0.
  adam: >
    --criterion fusion_cross_entropy --precision ${precision} --optimizer adam
    --adam-betas (0.9,0.98) --clip-norm 1 --max-tokens ${batch_tokens}
    --lr-scheduler polynomial_decay --best-checkpoint-metric nll_loss --lr ${rate}

language_models:
  # mono.de was written in German, not translated, so the LM reads the training targets too.
  ngram-both: {kind: ngram, text: both}

translators:
  tiny: >
    --arch fusion_transformer --encoder-layers 4 --decoder-layers 4 --encoder-embed-dim ${width}
    --encoder-ffn-embed-dim ${2 * width} --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-decoder-input-output-embed
    --dropout 0.2 --label-smoothing 0.1 ${adam}
    --warmup-updates ${warmup} --total-num-update ${updates} --max-update ${updates}
  shallower: ${translators.tiny} --encoder-layers 2 --decoder-layers 2 ${second_round}

variants:
  # The other direction only back-translates and reranks: half the layers, and one short round.
  reverse: {translator: shallower}
  none-init: {flags: "${second_round}"}
  back: {init: none, back: reverse, flags: "${upsampled}"}
  lm: {decoding_lms: [ngram-both]}
  channel: {channel: reverse}
  channel+lm: {decoding_lms: [ngram-both]}
  back+channel+lm: {back: reverse, flags: "${upsampled}"}
  wide: {like: back+channel+lm, tune: ilm, tune_flags: --beam 50, title: "The same − internal LM, lists of 50"}
