"""Adds the hooks of ``integration/tasks.py`` to a task that was not created with them.

Reason: the task registry reaches neither another plugin's task, nor a task that a program
instantiates itself, nor one that existed before this plugin was imported. Each of them passes
itself to ``fairseq.models.build_model``.
"""

import functools
from typing import Any

from fairseq import models
from fairseq.tasks import FairseqTask

from ..tasks import ExtendedTask, LanguageModelingHooks, extend_task_class

_fairseq_build_model = models.build_model


@functools.wraps(_fairseq_build_model)
def _build_model(cfg: Any, task: Any, from_checkpoint: bool = False) -> Any:
    if isinstance(task, ExtendedTask) or not isinstance(task, FairseqTask):
        return _fairseq_build_model(cfg, task, from_checkpoint)
    task.__class__ = extend_task_class(task.__class__)
    is_training = not getattr(cfg, "stored", None)
    model = _fairseq_build_model(cfg, task, from_checkpoint)
    if isinstance(task, LanguageModelingHooks):  # the running task.build_model bypassed its hook
        task.set_default_break_mode(model, cfg, is_training)
    return model


models.build_model = _build_model
