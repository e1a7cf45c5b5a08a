# Compares methods and LMs cheaply: each gets three more epochs from the baseline.
#   dynfusion run examples/tanaka/from_baseline.yaml --corpus CORPUS

extends: results.yaml
vocabularies: [bpe, bpe+word]
systems: [3-none, 3-shallow, 3-deep, 3-cold, 3-prenorm, 3-dynamic, 3-gated,
          3-transformer, 3-window, 3-arpa, 3-word-dynamic, 3-word-gated]
baselines: [3-none]

translators:
  three-epochs: >
    --arch dynamic_fusion_lstm --encoder-embed-dim ${width} --decoder-embed-dim ${width}
    --dropout 0.3 ${ours} --label-smoothing 0.1 --optimizer adam --clip-norm 1
    --max-tokens ${batch_tokens} --lr-scheduler reduce_lr_on_plateau
    --best-checkpoint-metric nll_loss --lr 1.5e-3 --lr-threshold 0.5 --lr-shrink 0.3 --max-epoch 3

language_models:
  small-transformer: ${language_models.transformer} --decoder-layers 2 --lr 4e-3 --dropout 0.15
  short-window: ${language_models.window} --max-epoch 5
  short-lstm: ${language_models.lstm} --max-epoch 4

variants:
  3-none: {translator: three-epochs, init: none, only: [bpe], title: "3 more epochs: no LM"}
  3-shallow: {like: 3-none, fusion: shallow, title: "3 more epochs: shallow"}
  3-deep: {like: 3-none, fusion: deep, title: "3 more epochs: deep"}
  3-cold: {like: 3-none, fusion: cold, title: "3 more epochs: cold"}
  3-prenorm: {like: 3-none, fusion: prenorm, title: "3 more epochs: prenorm"}
  3-dynamic: {like: 3-none, fusion: dynamic, title: "3 more epochs: dynamic"}
  3-gated: {like: 3-none, fusion: gated, title: "3 more epochs: gated"}
  3-transformer: {like: 3-gated, lm: small-transformer, title: "3 more epochs: gated, Transformer LM"}
  3-window: {like: 3-gated, lm: short-window, title: "3 more epochs: gated, feed-forward LM"}
  3-arpa: {like: 3-gated, lm: ngram, title: "3 more epochs: gated, 4-gram LM"}
  3-word-dynamic:
    {like: 3-dynamic, lm: short-lstm, only: [bpe+word], title: "3 more epochs: dynamic, word LM"}
  3-word-gated:
    {like: 3-gated, lm: short-lstm, only: [bpe+word], title: "3 more epochs: gated, word LM"}
