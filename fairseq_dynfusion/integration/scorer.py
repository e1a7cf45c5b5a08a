"""``fairseq-generate --scoring ribes``."""

from dataclasses import dataclass, field

from fairseq.dataclass import FairseqDataclass
from fairseq.scoring import BaseScorer, register_scorer
from fairseq.scoring.tokenizer import EvaluationTokenizer

from ..evaluation.ribes import format_ribes_signature, sentence_ribes


@dataclass
class RibesConfig(FairseqDataclass):
    ribes_tokenizer: EvaluationTokenizer.ALL_TOKENIZER_TYPES = field(
        default="none",
        metadata={"help": "sacreBLEU tokenizer for detokenized text, such as 13a or ja-mecab"},
    )
    ribes_lowercase: bool = field(default=False, metadata={"help": "ignore case in RIBES"})


@register_scorer("ribes", dataclass=RibesConfig)
class RibesScorer(BaseScorer):
    """The mean of the sentences' RIBES, from 0 to 100."""

    def __init__(self, cfg: RibesConfig) -> None:
        super().__init__(cfg)
        self.tokenizer = EvaluationTokenizer(str(cfg.ribes_tokenizer), cfg.ribes_lowercase)

    def score(self) -> float:
        scores = [
            sentence_ribes(self._tokenize_words(hypothesis), [self._tokenize_words(reference)])
            for hypothesis, reference in zip(self.pred, self.ref)
        ]
        return 100 * sum(scores) / max(len(scores), 1)

    def result_string(self) -> str:
        tokenizer = self.tokenizer.tokenizer.signature()
        signature = format_ribes_signature(1, tokenizer, self.cfg.ribes_lowercase)
        return f"RIBES = {self.score():.2f} ({signature})"

    def _tokenize_words(self, sentence: str) -> list[str]:
        return self.tokenizer.tokenize(sentence).split()
