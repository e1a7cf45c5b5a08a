"""Small random n-gram models as ARPA files."""

import math
import random
from pathlib import Path


def write_arpa(path, vocabulary, order=3, seed=0):
    """Write a normalized back-off model over `vocabulary` to `path`, and return `path`."""
    rng = random.Random(seed)
    words = list(dict.fromkeys(["<unk>", "</s>", *vocabulary]))
    probs, backoffs = {("<s>",): 1e-99}, {}

    def get_prob(ngram):
        return probs.get(ngram) or backoffs.get(ngram[:-1], 1.0) * get_prob(ngram[1:])

    def add_ngrams(context, next_words, mass):
        weights = [rng.uniform(0.1, 1) for _ in next_words]
        probs.update({(*context, w): mass * x / sum(weights) for w, x in zip(next_words, weights)})

    add_ngrams((), words, 1.0)
    for length in range(1, order):
        for context in [ngram for ngram in probs if len(ngram) == length and ngram[-1] != "</s>"]:
            candidates = [w for w in words if (*context[1:], w) in probs]
            if candidates and (context == ("<s>",) or rng.random() < 0.8):
                next_words = rng.sample(candidates, min(len(candidates), len(words) // 2, 5))
                mass = rng.uniform(0.3, 0.8)
                add_ngrams(context, next_words, mass)
                backoffs[context] = (1 - mass) / (
                    1 - sum(get_prob((*context[1:], w)) for w in next_words)
                )

    sections = [[ngram for ngram in probs if len(ngram) == n + 1] for n in range(order)]
    lines = ["\\data\\", *(f"ngram {n}={len(ngrams)}" for n, ngrams in enumerate(sections, 1))]
    for n, ngrams in enumerate(sections, 1):
        lines += ["", f"\\{n}-grams:"]
        for ngram in ngrams:
            backoff = f"\t{math.log10(backoffs[ngram]):.6f}" if ngram in backoffs else ""
            lines.append(f"{math.log10(probs[ngram]):.6f}\t{' '.join(ngram)}{backoff}")
    Path(path).write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
    return path
