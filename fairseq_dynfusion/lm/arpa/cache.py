"""A binary cache of a large ARPA file's tables, stored beside the file and memory-mapped.

The cache is one line of JSON followed by the arrays. It is keyed by the SHA-256 of the ARPA file,
so it stays valid when the file is moved and is invalidated when the file changes.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ...io.digest import hash_content
from ...io.disk_arrays import DiskArray, use_temporary_storage
from ...io.files import atomic_write, parse_json
from ..base import Spec
from .parser import read_arpa
from .tables import compile_ngrams

MIN_NGRAMS = 100_000
FORMAT_VERSION = 1  # increment when the output of compile_ngrams changes
ALIGNMENT = 64

CompiledNgrams = tuple[Spec, dict[str, np.ndarray]]


def load_compiled_ngrams(path: str) -> CompiledNgrams:
    """Return the result of ``compile_ngrams`` for the ARPA file ``path``, cached if possible."""
    arpa_path = Path(path).resolve()
    cache_path, key = arpa_path.with_name(f".{arpa_path.name}.cache"), None
    if arpa_path.is_file() and os.access(arpa_path, os.R_OK):  # not a pipe, or an unreadable path
        key = _compute_cache_key(arpa_path)
        with contextlib.suppress(OSError, ValueError, KeyError):  # missing, stale or truncated
            return _read_cache(cache_path, key)
    vocabulary, tables = read_arpa(path)
    with use_temporary_storage(path) as directory:
        spec, weights = compile_ngrams(path, vocabulary, tables, directory)
        with contextlib.suppress(OSError):  # a read-only directory or a full disk
            if key and len(spec["words"]) >= MIN_NGRAMS and _compute_cache_key(arpa_path) == key:
                _write_cache(cache_path, key, spec, weights)
                return _read_cache(cache_path, key)
        return _map_arrays(spec), _map_arrays(weights)


def _map_arrays(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x.to_numpy() if isinstance(x, DiskArray) else x for name, x in values.items()}


def _compute_cache_key(arpa_path: Path) -> str:
    return f"{FORMAT_VERSION}:{hash_content(arpa_path)}"


def _write_cache(cache_path: Path, key: str, spec: Spec, weights: dict[str, DiskArray]) -> None:
    arrays = {name: x for name, x in (spec | weights).items() if isinstance(x, DiskArray)}
    header = {
        "spec": {name: None if name in arrays else value for name, value in spec.items()},
        "arrays": {name: (values.dtype.str, len(values)) for name, values in arrays.items()},
    }
    with atomic_write(cache_path, "wb") as file:
        file.write(json.dumps({key: header}).encode() + b"\n")
        for values in arrays.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.writelines(block.data for block in values.read_blocks())


def _read_cache(cache_path: Path, key: str) -> CompiledNgrams:
    with open(cache_path, "rb") as file:
        header, offset = parse_json(file.readline())[key], file.tell()
        spec = header["spec"]
        weights: dict[str, np.ndarray] = {}
        for name, (dtype, length) in header["arrays"].items():
            offset += -offset % ALIGNMENT
            values = np.memmap(file, dtype, "c", offset, (length,))  # copy-on-write
            (spec if name in spec else weights)[name] = np.asarray(values)
            offset += values.nbytes
    return spec, weights
