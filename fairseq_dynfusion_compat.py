"""An import hook that applies ``integration/patches/compatibility.py`` to fairseq.

``fairseq-train`` imports fairseq before it reads ``--user-dir``, so a ``.pth`` file calls
:func:`install` at start-up. Nothing is patched, and no large library is imported, until a program
imports a supported version of fairseq. Other versions are not modified.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every Python start-up
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    ExecModule = Callable[[ModuleType], None]

SUPPORTED_VERSIONS = ("0.12.2",)
PATCHES_PATH = "fairseq_dynfusion/integration/patches/compatibility.py"

_pending_callbacks: list[Callable[[], object]] = []


def install(callback: Callable[[], object] | None = None) -> None:
    """Patch fairseq and call ``callback`` when fairseq is imported, or now if it already is.

    With ``callback``, an unsupported fairseq raises ImportError.
    """
    if callback is not None:
        _pending_callbacks.append(callback)
    if "fairseq" in sys.modules:
        _finish_import(sys.modules["fairseq"])
    elif not any(isinstance(finder, _FairseqFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _FairseqFinder())


class _FairseqFinder:
    """Delegates to the other finders, then wraps the execution of fairseq's ``__init__``."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "fairseq.dataclass.utils":
            if sys.version_info < (3, 14) or not _is_supported_version(
                sys.modules["fairseq"].__file__
            ):
                return None
            return _wrap_exec_module(self._find_original_spec(name, path), _exec_dataclass_utils)
        if name not in ("fairseq", "fairseq_cli"):  # fairseq-hydra-train imports hydra first
            return None
        spec = self._find_original_spec("fairseq", None)
        is_supported = spec is not None and _is_supported_version(spec.origin)
        if name == "fairseq_cli":
            if is_supported:
                _load_patches().patch_python()
            return None
        if is_supported:
            return _wrap_exec_module(spec, _exec_fairseq)
        return (
            _wrap_exec_module(spec, lambda _, module: _finish_import(module))
            if _pending_callbacks
            else None
        )

    def _find_original_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        other_finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        return next(filter(None, (f.find_spec(name, path) for f in other_finders)), None)


def _wrap_exec_module(
    spec: ModuleSpec | None, wrapper: Callable[[ExecModule, ModuleType], None]
) -> ModuleSpec | None:
    """Replace the loader's ``exec_module`` by ``wrapper``, which receives the original."""
    if spec is None or spec.loader is None:
        return None
    exec_module = spec.loader.exec_module
    spec.loader.exec_module = lambda module: wrapper(exec_module, module)  # type: ignore[method-assign]
    return spec


def _exec_fairseq(exec_module: ExecModule, module: ModuleType) -> None:
    _load_patches().patch_python()
    with _load_patches().stub_torchscript():
        exec_module(module)
    _finish_import(module)


def _exec_dataclass_utils(exec_module: ExecModule, module: ModuleType) -> None:
    exec_module(module)
    _load_patches().patch_optional_types(module)


def _finish_import(fairseq: ModuleType) -> None:
    origin = getattr(fairseq, "__file__", None)
    if _is_supported_version(origin):
        _load_patches().patch_fairseq()
        while _pending_callbacks:
            _pending_callbacks.pop(0)()
    elif _pending_callbacks:
        _pending_callbacks.clear()
        raise ImportError(
            f"fairseq-dynfusion works with fairseq {' or '.join(SUPPORTED_VERSIONS)}, and "
            f"{origin} belongs to another version. Install the supported version in a separate "
            "environment, and run from a directory that contains no other fairseq."
        )


def _is_supported_version(origin: str | None) -> bool:
    """Read the version without importing: from a build's version.py or a checkout's version.txt."""
    for name in ("version.py", "version.txt") if origin else ():
        path = os.path.join(os.path.dirname(str(origin)), name)
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read().rpartition("=")[2].strip("\"' \n") in SUPPORTED_VERSIONS
    return False


def _load_patches() -> ModuleType:
    """Load the module by path: importing it from the package would register the plugin."""
    import importlib.util

    name = f"{__name__}_patches"
    if name not in sys.modules:
        path = os.path.join(os.path.dirname(__file__), PATCHES_PATH)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
