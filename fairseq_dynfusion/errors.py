"""Errors that the user can correct, and helpers for their messages."""

import contextlib
import errno
import re
import traceback
from collections.abc import Collection, Container, Iterator
from typing import Literal

# torch, the dynamic loader and threading report allocation failures only in the message text.
_CUDA_ALLOCATION_FAILURE = re.compile(r"CUDA (error: )?out of memory|CU\w+_ALLOC(ATION)?_FAILED")
_CPU_ALLOCATION_FAILURE = re.compile(
    r"DefaultCPUAllocator|bad_alloc|allocate memory|not enough memory|allocation failed"
    r"|failed to map segment"
)
# Option name -> how to change it to use less memory. A command suggests the options that it has.
_MEMORY_REMEDIES = {
    "batch_size": "a smaller --batch-size",
    "beam": "a smaller --beam",
    "order": "a lower --order",
    "mono": "less --mono text",
    "samples": "fewer --samples",
    "workers": "fewer --workers",
}
_CUDA_MEMORY_REMEDIES = {
    "batch_size": "a smaller --batch-size",
    "beam": "a smaller --beam",
    "cpu": "--cpu",
}


class InputError(ValueError):
    """Invalid input or options. The message names the cause and the remedy."""


def format_flag(name: str, value: object = True) -> str:
    """Format option ``name`` as on the command line: ``--max-length`` or ``--max-length 60``."""
    return "--" + name.replace("_", "-") + ("" if value is True else f" {value}")


def validate_range(name: str, value: int, min_value: int, max_value: int) -> None:
    """Raise ``InputError`` unless option ``name`` is within [``min_value``, ``max_value``]."""
    if not min_value <= value <= max_value:
        raise InputError(
            f"{format_flag(name, value)} is out of range; use a value from {min_value} to "
            f"{max_value}."
        )


def format_error(error: Exception, option_names: Container[str] = ()) -> str | None:
    """Return a one-line message for ``error``, or None for a bug, which needs its traceback.

    An out-of-memory message suggests those of ``option_names`` that reduce memory use.
    """
    device = find_out_of_memory_device(error)
    if device is None:
        return str(error) if isinstance(error, InputError | OSError) else None
    traceback.clear_frames(error.__traceback__)  # releases the failed call's local variables
    if device == "cuda":
        message = "out of GPU memory; select a GPU with more free memory (CUDA_VISIBLE_DEVICES)"
    else:
        message = "out of memory; run with more RAM or a higher memory limit (ulimit, sbatch --mem)"
    remedies = _CUDA_MEMORY_REMEDIES if device == "cuda" else _MEMORY_REMEDIES
    applicable = " or ".join(text for name, text in remedies.items() if name in option_names)
    return f"{message}, or use {applicable}." if applicable else f"{message}."


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit the process with the message of ``format_error``; a bug keeps its traceback."""
    try:
        yield
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        raise SystemExit(f"error: {message}") from None


def find_out_of_memory_device(error: BaseException | None) -> Literal["cpu", "cuda"] | None:
    """Return the device on which an allocation failed, or None if ``error`` has another cause.

    The exception chain is searched too, because loaders wrap whatever a library raises.
    """
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return "cpu"
        if isinstance(error, RuntimeError | ImportError):
            if _CUDA_ALLOCATION_FAILURE.search(str(error)):
                return "cuda"
            if _CPU_ALLOCATION_FAILURE.search(str(error)):
                return "cpu"
        error = error.__context__
    return None


def raise_if_out_of_memory(error: Exception, path: object) -> None:
    """Raise ``MemoryError`` if an allocation failure caused ``error`` while loading ``path``."""
    if find_out_of_memory_device(error):
        raise MemoryError(f"out of memory while loading {path}") from error


def suggest_choice(name: str, choices: Collection[str]) -> str:
    """Return the remedy for an unknown ``name``: the closest of ``choices``, or all of them."""
    import difflib

    if matches := difflib.get_close_matches(name.lower(), choices, 1, 0.7):
        return f"did you mean {matches[0]}?"
    return f"choose from: {', '.join(choices)}." if choices else "none is defined."


def validate_choice(name: str, choices: Collection[str], message: str) -> None:
    """Raise ``InputError`` with ``message`` and a suggestion unless ``name`` is in ``choices``."""
    if name not in choices:
        raise InputError(f"{message}; {suggest_choice(name, choices)}")
