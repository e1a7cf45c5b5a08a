"""Imports every module that registers something with fairseq or patches it."""

from . import architectures, criterion, scorer, tasks, tokenizers  # noqa: F401
from .patches import (  # noqa: F401
    command_line,
    loader,
    post_processing,
    printing,
    quantization,
    resuming,
    task_extension,
)
