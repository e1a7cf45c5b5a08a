"""``torch.load(weights_only=True)`` for every checkpoint layout that fairseq has written.

The start-up patches run this file by its path for stock commands, so it imports nothing from this
package.
"""

import io
import pickle
import threading
import zipfile
from argparse import Namespace
from types import ModuleType
from typing import IO, Any

OLD_SIGNATURE = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # starts a file from before torch 1.6
MAX_DEPTH = 50
MAX_REPEATED_ITEMS = 500_000
MAX_COMPRESSION_RATIO = 100

_OMEGACONF_CLASSES = (
    "dictconfig.DictConfig",
    "listconfig.ListConfig",
    "base.Metadata",
    "base.ContainerMetadata",
    *(f"nodes.{kind}Node" for kind in ("Any", "String", "Integer", "Float", "Boolean")),
)
_OMEGACONF_METADATA = (  # type annotations and the resolver cache
    *(f"typing.{name}" for name in ("Any", "Dict", "List", "Optional", "Tuple", "Union")),
    *(f"builtins.{name}" for name in ("bool", "dict", "float", "int", "list", "str", "type")),
    "_operator.getitem",
    "collections.defaultdict",
)
_safe_globals_lock = threading.Lock()  # torch has one allow-list per process


class DataLimitError(ValueError):
    """Data exceeds ``MAX_DEPTH``, ``MAX_REPEATED_ITEMS`` or ``MAX_COMPRESSION_RATIO``."""


class _ConfigNode:
    """Receives the attributes of a pickled OmegaConf object, so that none of its methods run."""


def _discard_metadata(*_: Any) -> dict[Any, Any]:
    return {}


def load(file: IO[bytes], **options: Any) -> Any:
    """Unpickle ``file`` from its start, and leave its position where reading ended.

    OmegaConf containers become dicts and lists. ``options`` are those of ``torch.load``.
    """
    import torch
    from fairseq.dataclass import FairseqDataclass

    substitutes: list[Any] = [(_ConfigNode, f"omegaconf.{name}") for name in _OMEGACONF_CLASSES]
    substitutes += [(_discard_metadata, name) for name in _OMEGACONF_METADATA]
    schemas = [FairseqDataclass]
    for schema in schemas:  # a structured DictConfig names its dataclass
        schemas += schema.__subclasses__()
        substitutes.append((Namespace, f"{schema.__module__}.{schema.__qualname__}"))
    with _safe_globals_lock, torch.serialization.safe_globals(substitutes):
        state = _load_restricted(file, options)
    return normalize_containers(state)


def normalize_containers(root: Any) -> Any:
    """Replace the OmegaConf nodes in ``root`` by their content, in place where possible.

    Raise ``DataLimitError`` for deep nesting, a cycle, or references that multiply the data.
    """
    visited: dict[int, Any] = {}  # retains each object, so that its id is not reused
    repeated_count = 0

    def visit(value: Any, depth: int) -> Any:
        nonlocal repeated_count
        if depth > MAX_DEPTH:
            raise DataLimitError(f"its data is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, _ConfigNode):
            return visit(vars(value).get("_content", vars(value).get("_val")), depth + 1)
        items = vars(value) if isinstance(value, Namespace) else value
        if isinstance(items, dict | list | tuple | set):
            size = len(items)
        elif not (isinstance(items, str) and (size := len(items) // 1000)):
            return value
        if id(items) in visited and (repeated_count := repeated_count + size) > MAX_REPEATED_ITEMS:
            raise DataLimitError(f"its references repeat more than {MAX_REPEATED_ITEMS:,} items")
        visited[id(items)] = items
        if isinstance(items, dict):
            for key, item in list(items.items()):
                items[key] = visit(item, depth + 1)
        elif isinstance(items, list):
            items[:] = [visit(item, depth + 1) for item in items]
        elif type(items) in (tuple, set):
            return type(items)(visit(item, depth + 1) for item in items)
        return value

    return visit(root, 0)


def check_compression_ratio(archive: zipfile.ZipFile) -> None:
    """Raise ``DataLimitError`` if ``archive`` is a decompression bomb."""
    size = sum(member.file_size for member in archive.infolist())
    if size > max(2**24, MAX_COMPRESSION_RATIO * archive.start_dir):
        raise DataLimitError(f"{archive.start_dir:,} compressed bytes expand to {size:,}")


def _load_restricted(file: IO[bytes], options: dict[str, Any]) -> Any:
    import torch
    from torch._weights_only_unpickler import Unpickler

    is_legacy = file.read(len(OLD_SIGNATURE)) == OLD_SIGNATURE
    file.seek(0)
    try:
        return torch.load(file, **options)
    except pickle.UnpicklingError:
        if not is_legacy:
            raise
    # torch 2.16 applies its restricted unpickler only to zip archives.
    module = ModuleType("restricted_pickle")
    vars(module).update(Unpickler=Unpickler, load=lambda part, **kw: Unpickler(part, **kw).load())
    file.seek(0)
    content = io.BytesIO(file.read())  # torch would first try to extract a real file as a tar
    try:
        return torch.load(content, **{**options, "pickle_module": module, "weights_only": False})
    finally:
        file.seek(content.tell())
