# The Tanaka recipe at a size for CPUs. results.sh runs its rows.

extends: tanaka
work: runs/tanaka
keep_epochs: 3
train_flags: ${warm} --stop-min-lr 2e-4

variables:
  width: 128
  batch_tokens: 2000
  rate: 5e-3
  patience: 0
  warm: --warmup-updates 100 --warmup-init-lr 6e-4
  lm_flags: ${warm} --stop-min-lr 5e-4 --dropout 0.2
  small: --encoder-layers 2 --decoder-layers 2 --dropout 0.2 --lr 3e-3

translators:
  transformer: ${translators.transformer} ${small}
  fusion-transformer: ${translators.fusion-transformer} ${small}
