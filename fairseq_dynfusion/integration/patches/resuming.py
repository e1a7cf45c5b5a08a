"""Makes an interrupted and restarted ``fairseq-train`` end like an uninterrupted one.

fairseq copies checkpoints non-atomically, so a kill or a full disk can corrupt the best and the
last. On resuming it also loses the early-stopping counter and a pending learning-rate step. This
patch applies to the plugin's architectures, and to any under ``manage_run``.

Reason: checkpointing and early stopping are module-level functions that call no hook of the task,
and ``fairseq_cli.train.main`` has no start or end hook.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from fairseq import checkpoint_utils, models
from fairseq.distributed import utils as distributed
from fairseq.file_io import PathManager
from fairseq.logging import metrics

from ...checkpoint import save_dir
from ...checkpoint.files import read_checkpoint
from ...errors import InputError
from ...models.loss_model import LossModel

logger = logging.getLogger(__name__)

EXTRA_STATE_KEY = "recipe"  # stored checkpoints use this key in their extra_state
DEFAULT_RESTORE_FILE = "checkpoint_last.pt"
RESET_OPTIONS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


class TrainingRun:
    """One call of ``fairseq_cli.train.main``; ``train_globals`` are that module's globals.

    With ``requires_best``, a run whose best checkpoint is lost restarts from scratch.
    """

    def __init__(
        self, cfg: Any, train_globals: dict[str, Any], requires_best: bool = False
    ) -> None:
        self.cfg, self.train_globals, self.requires_best = cfg, train_globals, requires_best
        options = cfg.checkpoint
        self.save_directory = save_dir.SaveDir(options.save_dir, options.checkpoint_suffix or "")
        self.history: list[dict[str, Any]] = []  # the metrics of each validation
        self.early_stopping_state = vars(train_globals["should_stop_early"])
        self.resumes_from_save_directory = True
        self.is_local = "://" not in options.save_dir

    @contextlib.contextmanager
    def activate(self) -> Iterator[TrainingRun]:
        self.early_stopping_state.clear()  # discard the state of an earlier run in this process
        vars(checkpoint_utils.save_checkpoint).pop("best", None)
        with contextlib.ExitStack() as stack:
            if self.is_local and not self.cfg.checkpoint.no_save:
                self._acquire_save_directory(stack)
            for owner, name, wrapper in (
                (checkpoint_utils, "load_checkpoint", self._load_checkpoint),
                (self.train_globals, "get_valid_stats", self._record_validation),
                (self.train_globals, "_flatten_config", _flatten_without_stored),
            ):
                stack.enter_context(_patch_attribute(owner, name, wrapper))
            yield self

    def _acquire_save_directory(self, stack: contextlib.ExitStack) -> None:
        options, distributed_config = self.cfg.checkpoint, self.cfg.distributed_training
        if options.write_checkpoints_asynchronously:
            logger.warning(
                "saving synchronously: with --write-checkpoints-asynchronously, fairseq "
                "would write only one of each save's files, and not atomically"
            )
            options.write_checkpoints_asynchronously = False
        fallback_checkpoint = None
        if distributed.is_master(distributed_config):
            stack.enter_context(self.save_directory.lock_directory())
            fallback_checkpoint = self._recover_checkpoints()
        if distributed_config.distributed_world_size > 1:  # also a barrier
            group = distributed.get_global_group()
            fallback_checkpoint = distributed.broadcast_object(fallback_checkpoint, 0, group)
        if fallback_checkpoint:
            options.continue_once = fallback_checkpoint
        stack.enter_context(_patch_attribute(PathManager, "copy", self._copy_checkpoint))

    def _recover_checkpoints(self) -> str | None:
        """Restore the last and best checkpoints; return a path to load instead, if any."""
        options, save_directory = self.cfg.checkpoint, self.save_directory
        if options.restore_file != DEFAULT_RESTORE_FILE:
            restore_path = options.restore_file.replace(".pt", f"{save_directory.suffix}.pt")
            self._validate_restore_file(restore_path)
            return None
        newest = save_directory.find_latest_checkpoint()
        if newest != save_directory.last:
            if newest is None and save_directory.last.exists() and not self.requires_best:
                read_checkpoint(save_directory.last)  # raises, since a restart is the user's choice
            save_directory.quarantine_checkpoint(save_directory.last)
            initial_checkpoint = options.continue_once or options.finetune_from_model
            if initial_checkpoint and save_directory.contains_path(initial_checkpoint):
                return None
        if newest and not save_directory.restore_best(newest):
            logger.warning("%s is lost, and no other checkpoint has its score", save_directory.best)
            if self.requires_best:
                for path in save_directory.list_checkpoints():
                    save_directory.quarantine_checkpoint(path, ".orphan")
                return None
        if newest is None or newest == save_directory.last:
            return None
        logger.warning("resuming from %s, the newest intact checkpoint", newest)
        if options.no_last_checkpoints:
            return str(newest)
        save_dir.copy_checkpoint(newest, save_directory.last)
        return None

    def _validate_restore_file(self, path: str) -> None:
        if "://" not in path and not os.path.isfile(path):
            if not self.save_directory.contains_path(path):
                raise InputError(f"--restore-file {path} does not exist; check the path.")
        elif self.save_directory.contains_path(path):
            return
        if self.save_directory.list_checkpoints():
            raise InputError(
                f"{self.save_directory.directory} holds checkpoints that a run from {path} would "
                "overwrite. To resume them, remove --restore-file and any --reset-* flag; to start "
                "again, choose another --save-dir."
            )

    def _load_checkpoint(self, load: Any, options: Any, trainer: Any, **keywords: Any) -> Any:
        restore_path = options.restore_file
        if restore_path == DEFAULT_RESTORE_FILE:
            restore_path = None if self.save_directory.last.exists() else options.continue_once
        self.resumes_from_save_directory = (
            restore_path is None or self.save_directory.contains_path(restore_path)
        )
        extra_state, self.epoch_iterator = load(options, trainer, **keywords)
        self.trainer = trainer
        trainer.save_checkpoint = self._save_checkpoint
        if trainer.get_num_updates():  # otherwise the optimizer was reset: reset all state
            saved = extra_state.get(EXTRA_STATE_KEY, {})
            self.history = saved.get("history", [])
            if not options.reset_lr_scheduler:
                self._restore_plateau_scheduler(extra_state, saved)
            if not any(options[name] for name in RESET_OPTIONS):
                self._restore_stopping_state(extra_state, saved)
        return extra_state, self.epoch_iterator

    def _restore_plateau_scheduler(
        self, extra_state: dict[str, Any], saved: dict[str, Any]
    ) -> None:
        """Apply the learning-rate step that fairseq takes after saving at the end of an epoch."""
        if plateau := self._get_plateau_scheduler():
            plateau.num_bad_epochs = saved.get("bad_epochs", 0)
            position = extra_state["train_iterator"]
            if position["iterations_in_epoch"] == 0:
                self.trainer.lr_step(position["epoch"] - 1, extra_state.get("val_loss"))

    def _restore_stopping_state(self, extra_state: dict[str, Any], saved: dict[str, Any]) -> None:
        options, limits = self.cfg.checkpoint, self.cfg.optimization
        if saved.get("metric", options.best_checkpoint_metric) == options.best_checkpoint_metric:
            default_state = {"best": extra_state.get("best"), "num_runs": 0}
            self.early_stopping_state.update(saved.get("patience") or default_state)
        update_count = self.trainer.get_num_updates()
        if 0 < options.patience <= self.early_stopping_state.get("num_runs", 0):
            if self.resumes_from_save_directory:
                self._skip_training(f"--patience {options.patience}")
            self.early_stopping_state.clear()  # a new run that starts from a finished one
        elif self.resumes_from_save_directory and 0 < limits.max_update <= update_count:
            self._skip_training(f"--max-update {limits.max_update}")

    def _skip_training(self, limit: str) -> None:
        """End the run now: fairseq checks ``limit`` only after further updates."""
        logger.info("this run has already ended at %s; increase it to continue", limit)
        self.cfg.optimization.max_epoch = -1

    def _record_validation(
        self, get_stats: Any, cfg: Any, trainer: Any, stats: Any, is_first_subset: bool
    ) -> Any:
        stats = get_stats(cfg, trainer, stats, is_first_subset)
        if is_first_subset:  # of --valid-subset
            entry = {"epoch": self.epoch_iterator.epoch, "updates": stats["num_updates"]}
            entry["perplexity"] = float(stats["ppl"]) if "ppl" in stats else None
            entry["seconds"] = round(float(trainer.cumulative_training_time()))
            self.history.append(entry)
        return stats

    def _save_checkpoint(self, filename: str, extra_state: dict[str, Any]) -> None:
        trainer = self.trainer
        entry = {
            "history": self.history,
            "patience": dict(self.early_stopping_state),
            "metric": self.cfg.checkpoint.best_checkpoint_metric,
            "updates": trainer.get_num_updates(),
            "bad_epochs": getattr(self._get_plateau_scheduler(), "num_bad_epochs", 0),
        }
        patch = _patch_attribute(checkpoint_utils, "torch_persistent_save", _save_atomically)
        with patch if self.is_local else contextlib.nullcontext():
            type(trainer).save_checkpoint(trainer, filename, extra_state | {EXTRA_STATE_KEY: entry})

    def _copy_checkpoint(
        self, copy: Any, src_path: str, dst_path: str, overwrite: bool = False
    ) -> Any:
        if self.save_directory.contains_path(dst_path):
            return save_dir.copy_checkpoint(src_path, dst_path)
        return copy(src_path, dst_path, overwrite)

    def _get_plateau_scheduler(self) -> Any:
        """Return torch's scheduler inside ``--lr-scheduler reduce_lr_on_plateau``, or None."""
        return getattr(self.trainer.lr_scheduler, "lr_scheduler", None)


def _save_atomically(
    _: Any, state: dict[str, Any], filename: str, async_write: bool = False
) -> None:
    save_dir.write_checkpoint(state, filename)


def _flatten_without_stored(flatten: Any, cfg: Any) -> dict[str, Any]:
    """Return the options for Weights & Biases or Aim, without the serialized LM."""
    options = flatten(cfg)
    (options.get("model") or {}).pop("stored", None)
    return options


@contextlib.contextmanager
def _patch_attribute(owner: Any, name: str, wrapper: Any) -> Iterator[None]:
    """Temporarily replace ``name`` by ``wrapper``, whose first argument is the original."""
    if isinstance(owner, dict):
        original, set_value = owner[name], owner.__setitem__
    else:
        original, set_value = getattr(owner, name), functools.partial(setattr, owner)
    set_value(name, functools.partial(wrapper, original))
    try:
        yield
    finally:
        set_value(name, original)


# fairseq does not signal the end of a run: it lasts until the next one begins or Python exits.
_current_run_context = contextlib.ExitStack()
_managed_runs: list[TrainingRun] = []


@contextlib.contextmanager
def manage_run(cfg: Any, train_globals: dict[str, Any]) -> Iterator[TrainingRun]:
    """Apply this patch to ``train_globals['main'](cfg)``, for any architecture."""
    _current_run_context.close()
    with TrainingRun(cfg, train_globals, requires_best=True).activate() as run:
        _managed_runs.append(run)
        try:
            yield run
        finally:
            _managed_runs.pop()


def _begin_run(cfg: Any, train_globals: dict[str, Any]) -> None:
    _current_run_context.close()
    model_class = models.ARCH_MODEL_REGISTRY.get(getattr(cfg.model, "_name", None), object)
    if not issubclass(model_class, LossModel):
        return
    if cfg.distributed_training.ddp_backend == "fully_sharded":
        raise InputError(
            f"--ddp-backend fully_sharded cannot train {model_class.arch}, whose loss reads "
            "the weights that it would shard. Use pytorch_ddp, the default, or legacy_ddp."
        )
    if not _managed_runs:
        _current_run_context.enter_context(TrainingRun(cfg, train_globals).activate())
        # Unlike atexit, this also runs in multiprocessing children.
        multiprocessing.util.Finalize(None, _current_run_context.close, exitpriority=0)


_fairseq_reset = metrics.reset


@functools.wraps(_fairseq_reset)
def _reset_metrics() -> None:
    """Detect the start of training: this is its first call after importing the plugin.

    Only the caller's frame has the configuration and the training module, which may be
    ``__main__``.
    """
    _fairseq_reset()
    caller = sys._getframe(1)
    if "should_stop_early" in caller.f_globals and "cfg" in caller.f_locals:
        _begin_run(caller.f_locals["cfg"], caller.f_globals)


metrics.reset = _reset_metrics
