"""Encodes the ``--constraints`` of fairseq-interactive with the target language's subwords.

Reason: its ``make_batches`` encodes them with the source's tokenizer, and calls no task hook.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from ...models.validation_sample import ValidationSample
from ...text.data_directory import DataDirectory
from ...text.tools import LANG, MODEL_OPTIONS, TOKENIZERS, TextTools
from ..tokenizers import PreparedText


def patch_interactive() -> None:
    """Wrap ``make_batches``, if fairseq-interactive has been imported."""
    for name in ("fairseq_cli.interactive", "__main__"):  # the latter under python -m
        module: Any = sys.modules.get(name)
        spec = getattr(module, "__spec__", None)
        is_interactive = spec and spec.name == "fairseq_cli.interactive"
        if is_interactive and not isinstance(module.make_batches, functools.partial):
            module.make_batches = functools.partial(_make_batches, module.make_batches)


def _make_batches(
    fairseq_make_batches: Any, lines: list[str], cfg: Any, task: Any, limits: Any, encode: Any
) -> Any:
    """Each of ``lines`` is a source and its constraints, separated by tabs."""
    if cfg.generation.constraints:
        if "_encode_constraint" not in vars(task):
            task._encode_constraint = _build_constraint_encoder(cfg, task) or encode
        fields = (line.split("\t") for line in lines)
        lines = ["\t".join([encode(x), *map(task._encode_constraint, rest)]) for x, *rest in fields]
        encode = str
    return fairseq_make_batches(lines, cfg, task, limits, encode)


def _build_constraint_encoder(cfg: Any, task: Any) -> Callable[[str], str] | None:
    """Return None where fairseq's encoding of the source suits the target too."""
    tokenizer = task.build_tokenizer(cfg.tokenizer)
    if isinstance(tokenizer, PreparedText):
        pipeline = tokenizer.target
    else:
        names = [section and section._name for section in (cfg.tokenizer, cfg.bpe)]
        if names[0] not in (None, *TOKENIZERS) or names[1] not in MODEL_OPTIONS:
            return None
        flags: Any = {**(cfg.tokenizer or {}), **cfg.bpe}
        known = {field.name: flags.get(field.name) for field in dataclasses.fields(TextTools)}
        tools = TextTools(**known | {"tokenizer": names[0], "bpe": names[1]})
        if LANG not in str(tools) and task.source_dictionary == task.target_dictionary:
            return None
        sample = ValidationSample.from_task(task)  # the task may have inferred its languages
        # This rejects a subword model that does not match the target dictionary.
        data = DataDirectory(sample.directory, tools, sample.languages)
        pipeline = data.get_pipeline(data.languages[1])
    return lambda text: " ".join(pipeline.encode_constraint(text))
