"""``--criterion fusion_cross_entropy``: fairseq's label-smoothed loss, computed by the model."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Optional, Self

import torch
from fairseq import metrics, utils
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks.language_modeling import LanguageModelingTask
from omegaconf import II
from torch import Tensor

from ..errors import InputError, format_flag
from ..models.loss_model import LMPrior, Sampler
from ..models.options import define_option
from ..models.task_lm import load_task_lm
from ..nn.sampling import SAMPLERS
from .patches.optimizer import fuse_kernels

SUMMED_METRICS = ("loss", "nll_loss", "lm_tokens", "lm_share", "lm_loss")
SamplingMethod: Any = ChoiceEnum(["none", *SAMPLERS])


@dataclass
class FusionCrossEntropyOptions(FairseqDataclass):
    label_smoothing: float = define_option(0.0, "label smoothing; 0 is none")
    lm_prior: Optional[str] = define_option(
        None, "LM that regularizes the model in training: a checkpoint, an ARPA file or hf:NAME"
    )
    lm_prior_dict: Optional[str] = define_option(
        None, "dict.txt of a stock fairseq LM in --lm-prior"
    )
    lm_prior_weight: float = define_option(0.5, "weight of the divergence from --lm-prior")
    lm_prior_temperature: float = define_option(2.0, "softmax temperature of the LM and the model")
    output_sampling: SamplingMethod = define_option(
        "none", "train on a subset of a large target vocabulary"
    )
    sampled_symbols: int = define_option(
        2000, "frequent tokens per partition, or noise tokens for nce"
    )
    sentence_avg: bool = II("optimization.sentence_avg")


DEFAULTS = FusionCrossEntropyOptions()


@register_criterion("fusion_cross_entropy", dataclass=FusionCrossEntropyOptions)
class FusionCrossEntropy(FairseqCriterion):
    """Also logs ``lm_ppl``, the frozen LM's perplexity, and ``lm_share``, its influence."""

    def __init__(
        self,
        task: Any,
        label_smoothing: float,
        sentence_avg: bool,
        lm_prior: Optional[str] = None,
        lm_prior_dict: Optional[str] = None,
        lm_prior_weight: float = DEFAULTS.lm_prior_weight,
        lm_prior_temperature: float = DEFAULTS.lm_prior_temperature,
        output_sampling: str = "none",
        sampled_symbols: int = DEFAULTS.sampled_symbols,
    ) -> None:
        super().__init__(task)
        if not 0 <= label_smoothing < 1:
            raise InputError(f"--label-smoothing is {label_smoothing}; expected a value in [0, 1).")
        self.label_smoothing = label_smoothing
        self.sentence_avg = sentence_avg
        self.lm_prior, self.lm_prior_dict = lm_prior, lm_prior_dict
        self.lm_prior_weight, self.lm_prior_temperature = lm_prior_weight, lm_prior_temperature
        self.loss_scale: Optional[Tensor] = None
        self._optimizer: Any = None
        self._validate_prior_options()
        self.sampler = self._build_sampler(str(output_sampling), sampled_symbols)

    def _build_sampler(self, method: str, sample_count: int) -> Optional[Sampler]:
        if method == "none":
            if sample_count != DEFAULTS.sampled_symbols:
                raise InputError(
                    f"--sampled-symbols={sample_count} requires --output-sampling partition or nce."
                )
            return None
        if sample_count < 1:
            raise InputError(f"--sampled-symbols is {sample_count}; expected at least 1.")
        if method == "nce" and (self.label_smoothing or self.lm_prior):
            raise InputError(
                "--output-sampling nce has no softmax for --label-smoothing or --lm-prior. "
                "Remove those flags, or use --output-sampling partition."
            )
        return SAMPLERS[method](self.task.target_dictionary, sample_count)  # type: ignore[return-value]

    def _validate_prior_options(self) -> None:
        weight, temperature = self.lm_prior_weight, self.lm_prior_temperature
        if not 0 <= weight < math.inf:
            raise InputError(f"--lm-prior-weight is {weight}; expected at least 0.")
        if not 0 < temperature < math.inf:
            raise InputError(f"--lm-prior-temperature is {temperature}; expected more than 0.")
        if self.lm_prior and isinstance(self.task, LanguageModelingTask):
            raise InputError("--lm-prior is for translators; train a language model without it.")
        for name in ("lm_prior_dict", "lm_prior_weight", "lm_prior_temperature"):
            if not self.lm_prior and getattr(self, name) != getattr(DEFAULTS, name):
                raise InputError(f"{format_flag(name)} requires --lm-prior.")

    @functools.cached_property
    def prior(self) -> Optional[LMPrior]:
        """Loaded when training starts, so that validation does not require the LM file."""
        if not (self.lm_prior and self.lm_prior_weight):
            return None
        try:
            with torch.random.fork_rng(devices=[]):  # keep the dropout masks of a resumed run
                lm = load_task_lm(self.task, self.lm_prior, self.lm_prior_dict)
        except InputError as error:
            raise InputError(
                f"--lm-prior is read whenever training starts or resumes, and {error}"
            ) from None
        if not lm.predicts_target:
            raise InputError(
                f"--lm-prior requires probabilities over the translator's target vocabulary, but "
                f"{self.lm_prior} has a different tokenizer. Train the translator with that "
                "tokenizer (dynfusion prepare --subword hf:NAME), or use another LM."
            )
        return LMPrior(lm, self.lm_prior_weight, self.lm_prior_temperature)

    def train(self, mode: bool = True) -> Self:
        if mode:  # load the LM now: on an error in task.train_step, fairseq saves crash.pt
            _ = self.prior
        return super().train(mode)

    def set_optimizer(self, optimizer: Any) -> None:
        """Record the loss scale of ``--fp16`` or ``--amp``; fuse a new optimizer's kernels."""
        if optimizer is not self._optimizer:
            self._optimizer = optimizer
            fuse_kernels(optimizer)
        self.loss_scale = None
        if (scaler := getattr(optimizer, "scaler", None)) is not None:
            device = next(iter(optimizer.params)).device  # a tensor avoids a GPU synchronization
            self.loss_scale = scaler.scale(torch.ones((), device=device))

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Tensor, int, Any]:
        if not hasattr(model, "statistics"):
            raise InputError(
                "--criterion fusion_cross_entropy is for this plugin's architectures. For a stock "
                "one, use label_smoothed_cross_entropy or cross_entropy."
            )
        target = sample["target"]
        training_terms = (self.prior, self.sampler) if model.training else (None, None)
        with model.use_training_options(self.loss_scale, *training_terms):
            loss, sums = model(
                **sample["net_input"], target=target, label_smoothing=self.label_smoothing
            )
        sample_size = len(target) if self.sentence_avg else sample["ntokens"]
        sums.update(ntokens=sample["ntokens"], nsentences=len(target), sample_size=sample_size)
        return loss, sample_size, {"loss": loss.detach().clone(), **sums}

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        def sum_logs(name: str) -> Any:
            first, *rest = (log.get(name, 0) for log in logging_outputs)
            return sum(rest, first)

        # One transfer from the GPU here saves a kernel launch in every meter of every update.
        names = [name for name in SUMMED_METRICS if name in logging_outputs[0]]
        sums = dict(zip(names, torch.stack([torch.as_tensor(sum_logs(n)) for n in names]).tolist()))
        _log_bits("loss", sums["loss"], sum_logs("sample_size"))
        _log_bits("nll_loss", sums["nll_loss"], sum_logs("ntokens"), perplexity_name="ppl")
        if token_count := sums.get("lm_tokens"):
            metrics.log_scalar("lm_share", sums["lm_share"] / token_count, token_count, round=3)
            if "lm_loss" in sums:
                _log_bits("_lm_loss", sums["lm_loss"], token_count, perplexity_name="lm_ppl")

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


def _log_bits(name: str, nats: float, count: Any, perplexity_name: str = "") -> None:
    count = float(count)
    metrics.log_scalar(name, nats / (count or 1) / math.log(2), count, round=3)
    if perplexity_name:
        metrics.log_derived(perplexity_name, lambda meters: utils.get_perplexity(meters[name].avg))
