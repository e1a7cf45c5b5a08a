"""Patches that let fairseq 0.12.2 run on a current Python, torch and NumPy.

Reason: these errors occur in fairseq's and hydra's own code, many while they are imported.

``fairseq_dynfusion_compat`` loads this file by path, so that stock commands are patched without
registering the plugin. It therefore imports nothing from this package, and no large library at
module level. docs/install.md lists the patches.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def patch_python() -> None:
    """Apply the patches that must precede the import of fairseq or hydra."""
    _restore_find_module()
    _make_configs_hashable()
    _restore_typing_io()
    _set_fork_start_method()


def _set_fork_start_method() -> None:
    """With Python 3.14's default, each data-loader worker imports fairseq and unpickles its data.

    Importing fairseq sets the start method in any case, so the program loses no option.
    """
    import multiprocessing

    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("fork")


def _restore_typing_io() -> None:
    """antlr4 4.8, which hydra needs, imports ``TextIO`` from a module that Python 3.13 removed."""
    import typing

    sys.modules.setdefault("typing.io", typing)


def _make_configs_hashable() -> None:
    """``dataclasses`` rejects unhashable defaults, which fairseq and hydra use to nest configs."""
    import dataclasses

    process = dataclasses._process_class  # type: ignore[attr-defined]

    def process_hashable(cls: type, *args: Any, **kwargs: Any) -> type:
        cls = process(cls, *args, **kwargs)
        if cls.__hash__ is None and cls.__module__.partition(".")[0] in ("fairseq", "hydra"):
            cls.__hash__ = object.__hash__
        return cls

    if process.__module__ != __name__:
        dataclasses._process_class = process_hashable  # type: ignore[attr-defined]


def _restore_find_module() -> None:
    """hydra 1.0 finds its plugins with a method that Python 3.12 removed."""
    from importlib.machinery import FileFinder

    def find_module(self: FileFinder, name: str) -> Any:
        spec = self.find_spec(name)
        return spec and spec.loader

    FileFinder.find_module = find_module  # type: ignore


@contextlib.contextmanager
def stub_torchscript() -> Iterator[None]:
    """Provide a no-op ``torch.jit.script``, which fairseq calls on import and torch 2.16 lacks.

    The stub is removed on exit, so that no other code assumes that its models are compiled.
    """
    import torch

    names = vars(torch.jit)
    with contextlib.ExitStack() as stack:
        if "script" not in names:
            names["script"] = lambda function: function
            stack.callback(names.pop, "script")
        yield


def patch_optional_types(module: Any) -> None:
    """``fairseq.dataclass.utils`` detects ``Optional[X]`` by a repr that Python 3.14 changed.

    Call this directly after ``module`` is executed: fairseq builds parsers during its import.
    """
    from typing import Union, get_args, get_origin

    interpret = module.interpret_dc_type

    def interpret_dc_type(field_type: Any) -> Any:
        is_optional = get_origin(field_type) is Union and type(None) in get_args(field_type)
        return get_args(field_type)[0] if is_optional else interpret(field_type)

    module.interpret_dc_type = interpret_dc_type


def patch_fairseq() -> None:
    """Apply the patches that must follow the import of fairseq."""
    fairseq = sys.modules["fairseq"]
    if not hasattr(fairseq, "_dynfusion_patched"):
        fairseq._dynfusion_patched = True  # type: ignore[attr-defined]
        _allow_checkpoint_types()
        _support_legacy_checkpoint_format()
        _disable_weights_only_for_broadcasts()
        _patch_hydra_error_report()
        _restore_numpy_aliases()
        _disable_encoder_fast_path()
        _patch_torch_version_parsing()
        _resolve_user_dir_by_name()
        _import_plugin_on_checkpoint_load()


def _allow_checkpoint_types() -> None:
    """Allow the data-only types in fairseq's checkpoints under ``weights_only``.

    A pickle names each type by its module at the time of saving: fairseq before 0.10 stored meter
    objects, and NumPy 2 moved the functions that rebuild the arrays of ``--eval-bleu``.
    """
    import argparse

    import numpy as np
    import torch
    from fairseq.logging import meters

    array_constructors: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    old_meters = [meters.AverageMeter, meters.StopwatchMeter, meters.TimeMeter]
    aliases = []
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        aliases += [(x, f"{module}.{x.__name__}") for x in array_constructors]
    for module in ("fairseq.meters", "fairseq.logging.meters"):
        aliases += [(x, f"{module}.{x.__name__}") for x in old_meters]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    torch.serialization.add_safe_globals(
        [argparse.Namespace, np.ndarray, np.dtype, *dtypes, *aliases]
    )


def _disable_weights_only_for_broadcasts() -> None:
    """Rank 0 broadcasts objects that ``weights_only`` rejects; they are not read from a file."""
    import functools

    import torch
    from fairseq.distributed import utils

    utils.torch = TorchProxy(load=functools.partial(torch.load, weights_only=False))


def _support_legacy_checkpoint_format() -> None:
    """torch 2.16 no longer reads a file from before torch 1.6 with ``weights_only``."""
    import runpy
    from pathlib import Path

    from fairseq import checkpoint_utils

    unpickling = runpy.run_path(str(Path(__file__).parents[2] / "checkpoint/unpickling.py"))
    checkpoint_utils.torch = TorchProxy(load=unpickling["load"])


def _patch_torch_version_parsing() -> None:
    """fairseq's Transformer encoder calls ``int`` on the ``0a0`` of torch ``2.16.0a0+abc``."""
    import re

    import torch
    from fairseq.models.transformer import transformer_encoder
    from fairseq.modules import transformer_layer

    if prerelease := re.match(r"(\d+\.\d+\.\d+)[^\d.+]", torch.__version__):
        transformer_encoder.torch = transformer_layer.torch = TorchProxy(__version__=prerelease[1])


class TorchProxy:
    """Replaces ``torch`` in one module of fairseq, overriding the given ``attributes``."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)


def _patch_hydra_error_report() -> None:
    """hydra 1.0's error handler itself raises: it uses keywords that Python 3.10 removed."""
    from traceback import print_exception

    from hydra._internal import utils

    vars(utils)["print_exception"] = lambda etype, value, tb: print_exception(etype, value, tb)


def _restore_numpy_aliases() -> None:
    """Give the three fairseq modules that use them ``np.compat.long`` and ``np.int``."""
    from types import SimpleNamespace

    import numpy as np
    from fairseq.data import data_utils, language_pair_dataset, token_block_dataset

    numpy = SimpleNamespace(**{**vars(np), "compat": SimpleNamespace(long=int), "int": int})
    numpy.random = np.random  # loaded lazily, so absent from vars(np)
    for module in (data_utils, language_pair_dataset, token_block_dataset):
        module.np = numpy


def _disable_encoder_fast_path() -> None:
    """The Transformer encoder's fast path calls a private torch function that has changed."""
    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    TransformerEncoderLayerBase.can_use_fastpath = property(lambda _: False, lambda *_: None)


def _resolve_user_dir_by_name() -> None:
    """fairseq treats ``--user-dir`` as a path, and so misses an editable or imported package."""
    import importlib
    import os

    from fairseq import utils

    name, import_by_path = "fairseq_dynfusion", utils.import_user_module

    def import_user_module(args: Any) -> None:
        if getattr(args, "user_dir", None) == name and (
            name in sys.modules or not os.path.exists(name)
        ):
            importlib.import_module(name)
        else:
            import_by_path(args)

    utils.import_user_module = import_user_module


class _PluginImported(Exception):
    """Aborts a call of fairseq's loader that began before the plugin was imported."""


def _import_plugin_on_checkpoint_load() -> None:
    """Without ``--user-dir``, fairseq raises a bare ``KeyError`` on this plugin's checkpoints.

    Import the plugin when such a checkpoint is read. Then restart the loader, so that the plugin's
    version of it validates and applies the overrides.
    """
    import contextvars
    import functools
    import importlib

    from fairseq import checkpoint_utils, models

    read_checkpoint = checkpoint_utils.load_checkpoint_to_cpu
    load_ensemble = checkpoint_utils.load_model_ensemble_and_task
    is_loading_ensemble = contextvars.ContextVar("is_loading_ensemble", default=False)

    @functools.wraps(read_checkpoint)
    def load_checkpoint_to_cpu(*args: Any, **kwargs: Any) -> Any:
        state = read_checkpoint(*args, **kwargs)
        model = getattr(state.get("cfg"), "model", None)
        if getattr(model, "stored", None) and "fusion_lstm_lm" not in models.ARCH_MODEL_REGISTRY:
            importlib.import_module("fairseq_dynfusion")
            if is_loading_ensemble.get():
                raise _PluginImported
            del state, model  # read the file again, now with sanitized options
            return read_checkpoint(*args, **kwargs)
        return state

    @functools.wraps(load_ensemble)
    def load_model_ensemble_and_task(*args: Any, **kwargs: Any) -> Any:
        token = is_loading_ensemble.set(True)
        try:
            with contextlib.suppress(_PluginImported):
                return load_ensemble(*args, **kwargs)
        finally:
            is_loading_ensemble.reset(token)
        return checkpoint_utils.load_model_ensemble_and_task(*args, **kwargs)

    checkpoint_utils.load_checkpoint_to_cpu = load_checkpoint_to_cpu
    checkpoint_utils.load_model_ensemble_and_task = load_model_ensemble_and_task
