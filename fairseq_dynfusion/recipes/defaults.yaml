# What every recipe starts from: the systems that it can name, in the order of their rows.

run_flags: --num-workers 0

language_models:
  ngram: {kind: ngram}

variants:
  none: {title: Baseline}
  none+shallow: {tune: shallow, title: + shallow fusion at decoding}
  none+ilm: {tune: ilm, title: + shallow fusion − internal LM}
  shallow: {fusion: shallow, title: Shallow Fusion in training}
  deep: {fusion: deep, init: none, title: Deep Fusion}
  cold: {fusion: cold, title: Cold Fusion}
  # PostNorm, renormalized, is the same function as PreNorm, so one trained model serves both.
  postnorm: {fusion: prenorm, title: Simple Fusion (PostNorm)}
  prenorm: {fusion: prenorm, title: Simple Fusion (PreNorm)}
  dynamic: {fusion: dynamic, title: Dynamic Fusion}
  gated: {fusion: gated, title: Gated fusion}
  gated-tlm: {like: gated, lm: transformer, title: "Gated fusion, Transformer LM"}
  gated-window: {like: gated, lm: window, title: "Gated fusion, feed-forward LM"}

  # A second round of training helps by itself, so what starts from the baseline has a control.
  none-init: {init: none, title: "Baseline, trained again"}
  none-init+ilm: {like: none-init, tune: ilm, title: Trained again + shallow fusion − internal LM}
  cold-init: {like: cold, init: none, title: "Cold Fusion, from the baseline"}
  dynamic-init: {like: dynamic, init: none, title: "Dynamic Fusion, from the baseline"}
  gated-init: {like: gated, init: none, title: "Gated fusion, from the baseline"}
  gated-init+ilm: {like: gated-init, tune: ilm, title: "Gated from the baseline, all weights tuned"}

  back: {back: none, title: Back-translation}
  back+gated: {like: gated, back: none, init: back, title: Back-translation + gated fusion}
  transformer: {translator: transformer, fusion: "", title: Stock Transformer}
  transformer+gated:
    {like: gated, translator: fusion-transformer, init: transformer, title: Transformer + gated fusion}

  prenorm-init: {like: prenorm, init: none, title: "Simple Fusion, from the baseline"}
  prior: {like: none-init, prior: lstm, title: "LM prior, from the baseline"}
  ensemble: {like: none-init, ensemble: 2, title: "Two baselines trained again, as an ensemble"}
  lm: {like: none-init, decoding_lms: [lstm], title: Trained again + LM}
  channel: {like: none-init, channel: none-init, title: Trained again + channel}
  channel+lm: {like: channel, decoding_lms: [lstm], title: Trained again + channel + LM}
  back+channel+lm:
    {like: channel+lm, back: none, title: Back-translation + channel + LM}
