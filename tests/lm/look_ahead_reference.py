"""Reference implementation of the word-level adapters, with strings and a loop over all words."""

import torch

SMOOTHING = 0.01
SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")


def compute_features(lm, words):
    ids = [lm.index.get(word, lm.unk) for word in ["</s>", *words]]
    return lm(torch.tensor([ids]))[0, -1]


def predict_next_word(lm, words):
    return dict(
        zip(lm.symbols, lm.logits(compute_features(lm, words)[None])[0].softmax(0).tolist())
    )


def score_bpe(lm, vocabulary, subwords):
    """Return the features and the next-subword probabilities after the BPE `subwords`."""
    words, prefix = [], ""
    for subword in subwords:
        if subword.endswith("@@"):
            prefix += subword[:-2]
        else:
            words, prefix = [*words, prefix + subword], ""
    word_probs = predict_next_word(lm, words)

    def is_continuation(word, subword):
        if word in SPECIAL_TOKENS or word in vocabulary:
            return not prefix and word == subword and word not in ("<s>", "<pad>", "<unk>")
        if subword.endswith("@@"):
            return word.startswith(prefix + subword[:-2])
        return word == prefix + subword

    unknown_mass = (word_probs["<unk>"] + SMOOTHING) / (len(vocabulary) if prefix else 1)
    mass = {
        subword: sum(word_probs[word] for word in word_probs if is_continuation(word, subword))
        + unknown_mass / len(vocabulary)
        for subword in vocabulary
    }
    split_words = [
        word for word in word_probs if word not in SPECIAL_TOKENS and word not in vocabulary
    ]
    matching = (
        sum(word_probs[w] for w in split_words if w.startswith(prefix)) + unknown_mass
        if prefix
        else 1 + SMOOTHING
    )
    return compute_features(lm, words), {
        subword: mass[subword] / matching for subword in vocabulary
    }


def score_sentencepiece(lm, vocabulary, subwords):
    """Like `score_bpe`. `subwords` is empty or starts with `▁`."""
    all_words = "".join(subwords).split("▁")[1:]
    words, prefix = all_words[:-1], all_words[-1] if all_words else None
    word_probs, speculative_probs = predict_next_word(lm, words), predict_next_word(lm, all_words)
    lm_words = [word for word in lm.symbols if word not in SPECIAL_TOKENS]
    split_words = [word for word in lm_words if "▁" + word not in vocabulary]
    initial_subwords = [
        subword for subword in vocabulary if subword.startswith("▁") or subword == "</s>"
    ]
    inner_subwords = [subword for subword in vocabulary if subword not in initial_subwords]

    def compute_initial_mass(subword):
        if subword == "</s>":
            return speculative_probs[subword]
        matching = [
            w
            for w in lm_words
            if w == subword[1:] or (w in split_words and w.startswith(subword[1:]))
        ]
        return sum(speculative_probs[word] for word in matching)

    unknown_share = (speculative_probs["<unk>"] + SMOOTHING) / len(initial_subwords)
    initial_probs = {
        subword: (compute_initial_mass(subword) + unknown_share) / (1 + SMOOTHING)
        for subword in initial_subwords
    }
    unknown_mass = (word_probs["<unk>"] + SMOOTHING) / len(initial_subwords)
    word_end_mass = (
        1 if prefix is None else word_probs[prefix] if prefix in lm_words else 0
    ) + unknown_mass / 2
    weights = {subword: word_end_mass * initial_probs[subword] for subword in initial_subwords}
    for subword in inner_subwords:
        matching = [
            word for word in split_words if prefix is not None and word.startswith(prefix + subword)
        ]
        weights[subword] = sum(word_probs[word] for word in matching) + unknown_mass / 2 / len(
            inner_subwords
        )
    total = 1 + unknown_mass
    if prefix is not None:
        matching = [
            w for w in lm_words if w == prefix or (w in split_words and w.startswith(prefix))
        ]
        total = sum(word_probs[word] for word in matching) + unknown_mass

    is_partial = (
        prefix is not None
        and prefix not in lm_words
        and any(w.startswith(prefix) for w in lm_words)
    )
    return compute_features(lm, words if is_partial else all_words), {
        subword: w / total for subword, w in weights.items()
    }
