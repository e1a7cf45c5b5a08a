"""Reads a fairseq checkpoint without running code from it, and saves one atomically."""

import contextlib
import errno
import pickle
import re
import zipfile
from typing import IO, Any

from ..errors import InputError, raise_if_out_of_memory
from ..io.files import atomic_write
from ..io.lines import PathLike
from . import unpickling
from .published import resolve_architecture_preset
from .sanitizing import sanitize_checkpoint

_SIGNATURES = (b"PK\x03\x04", unpickling.OLD_SIGNATURE)  # torch.save now writes a zip archive


class DamagedCheckpointError(InputError):
    """The file has a checkpoint's signature, but is truncated or corrupt."""


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Return the fairseq checkpoint at ``path``, with tensors on the CPU and sanitized options."""
    state = read_state(path)
    has_options = state.get("cfg") is not None or state.get("args") is not None
    if not (has_options and isinstance(state.get("model"), dict)):
        raise _build_format_error(path, "it lacks the model's weights or its configuration")
    return state


def read_state(path: PathLike) -> dict[str, Any]:
    """Like ``read_checkpoint``, but accept a dict without weights or options."""
    try:
        with open(path, "rb") as file:
            _check_format(file, path)
            state = _unpickle_file(file, path)
    except FileNotFoundError:
        raise InputError(f"the checkpoint {path} does not exist; check the path.") from None
    except IsADirectoryError:
        raise InputError(
            f"{path} is a directory; specify a checkpoint in it, such as checkpoint_best.pt."
        ) from None
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}.") from error
    except unpickling.DataLimitError as error:
        raise _build_format_error(path, str(error)) from None
    if not isinstance(state, dict):
        raise _build_format_error(path, f"it contains a {type(state).__name__}, expected a dict")
    sanitize_checkpoint(state, path)
    resolve_architecture_preset(state)
    return state


def save_checkpoint(state: dict[str, Any], path: PathLike) -> None:
    """Write ``state`` to ``path``. On failure, the previous file remains."""
    import torch

    with atomic_write(path, "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch's zip writer hides the OSError behind its own
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from None


def _check_format(file: IO[bytes], path: object) -> None:
    header = file.read(max(map(len, _SIGNATURES)) + 1)
    if any(signature.startswith(header) for signature in _SIGNATURES):
        raise _build_truncation_error(path)
    if not header.startswith(_SIGNATURES):
        raise _build_format_error(path, "torch.save did not write it")
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise _build_format_error(path, "it is a TorchScript program")  # torch.load runs these
        unpickling.check_compression_ratio(archive)
    file.seek(0)


def _unpickle_file(file: IO[bytes], path: object) -> Any:
    import fairseq  # noqa: F401  (its import allow-lists the inert types that it stores)

    try:
        return unpickling.load(file, map_location="cpu", weights_only=True)
    except unpickling.DataLimitError:
        raise
    except Exception as error:  # a corrupt file raises any of a dozen types
        raise_if_out_of_memory(error, path)
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # EINVAL is a seek beyond the start of a truncated archive
        rejected_global = re.search(r"GLOBAL ([\w.]+)", str(error))
        # At the end of the file, an unknown name is a truncated known name.
        if isinstance(error, pickle.UnpicklingError) and rejected_global and file.read(1):
            raise InputError(
                f"{path} holds a Python object ({rejected_global[1]}), and loading it could run "
                "code. If you trust the file, load it yourself and save it again without that "
                "object."
            ) from None
        if _is_intact_archive(file):
            cause = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
            reason = f"torch.load(weights_only=True) rejects it ({cause[1] if cause else error})"
            raise _build_format_error(path, reason) from error
        raise _build_truncation_error(path) from error


def _is_intact_archive(file: IO[bytes]) -> bool:
    with contextlib.suppress(Exception), zipfile.ZipFile(file) as archive:
        return archive.testzip() is None
    return False


def _build_truncation_error(path: object) -> InputError:
    return DamagedCheckpointError(
        f"the checkpoint {path} is truncated or damaged, as after an interrupted copy or a full "
        "disk; copy it again or use an earlier checkpoint."
    )


def _build_format_error(path: object, reason: str) -> InputError:
    return InputError(
        f"{path} is not a fairseq checkpoint: {reason}. "
        "Specify a file that fairseq-train saved, such as checkpoint_best.pt."
    )
