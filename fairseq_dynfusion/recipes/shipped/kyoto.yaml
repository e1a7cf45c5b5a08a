# The thesis's experiment on the free Kyoto corpus, with Adam and early stopping.
# The corpus is the KFTT release, or a directory of {train,dev,test,mono}.{en,ja}.

directions: [en-ja, ja-en]
seeds: [1, 2]
lm_seed: 1
systems: [none, none+shallow, none+ilm, prenorm, dynamic, gated,
          none-init, none-init+ilm, gated-init, gated-init+ilm]
corpus_flags: --layout kyoto
prepare_flags: --tokenization ${tokenization} --subword-size ${merges}

variables:
  tokenization: thesis
  width: 512
  merges: 4000
  batch_tokens: 12000
  epochs: 60
  lm_epochs: 20
  rate: 2e-3
  patience: 0
  precision: fp32
  lm_flags: ""

  # The rate halves when more than `patience` epochs have hardly improved on dev. The run ends
  # when it has become tiny, or when dev has stopped improving altogether.
  adam: >
    --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --max-tokens ${batch_tokens}
    --lr-scheduler reduce_lr_on_plateau --warmup-init-lr 1e-4 --lr-shrink 0.5 --lr-threshold 2e-3
    --stop-min-lr 5e-5 --lr-patience ${patience} --patience ${2 * patience + 3}
    --best-checkpoint-metric nll_loss
  ours: --criterion fusion_cross_entropy --precision ${precision}
  lm_training: ${ours} ${adam} --lr-threshold 8e-3 --max-epoch ${lm_epochs} ${lm_flags}
  training: ${adam} --label-smoothing 0.1 --max-epoch ${epochs}
  decoder: >
    --decoder-embed-dim ${width} --decoder-ffn-embed-dim ${2 * width} --decoder-attention-heads 4
    --decoder-normalize-before --share-decoder-input-output-embed
  transformer: >
    ${decoder} --decoder-layers 3 --encoder-embed-dim ${width} --encoder-ffn-embed-dim ${2 * width}
    --encoder-attention-heads 4 --encoder-normalize-before --encoder-layers 3 --dropout 0.3
    --lr 1e-3 --warmup-updates 1000

language_models:
  lstm: >
    --arch fusion_lstm_lm --decoder-embed-dim ${width} --decoder-hidden-size ${2 * width}
    --share-decoder-input-output-embed --dropout 0.3 --lr ${rate} --warmup-updates 400
    ${lm_training}
  transformer: >
    --arch fusion_transformer_lm ${decoder} --decoder-layers 6 --dropout 0.2 --lr 1e-3
    --warmup-updates 1000 ${lm_training}
  window: >
    --arch window_lm --decoder-embed-dim ${width} --lr ${rate} --warmup-updates 400 ${lm_training}

translators:
  lstm: >
    --arch dynamic_fusion_lstm --encoder-embed-dim ${width} --decoder-embed-dim ${width}
    --dropout 0.3 --lr ${rate} --warmup-updates 400 ${ours} ${training}
  transformer: --arch transformer ${transformer} --criterion label_smoothed_cross_entropy ${training}
  fusion-transformer: --arch fusion_transformer ${transformer} ${ours} ${training}
