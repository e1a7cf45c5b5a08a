"""Serializes a model's metadata into the ``stored`` option of its checkpoint.

The option is a string because OmegaConf is slow on long lists and would interpolate a token such
as ``${x}``. It is a base64 ``.npz`` archive: a JSON document and the arrays that it references.
"""

import base64
import hashlib
import io
import json
from argparse import Namespace
from typing import Any

import numpy as np

from ..errors import InputError, raise_if_out_of_memory
from .unpickling import check_compression_ratio, normalize_containers

FORMAT = 1


def pack_metadata(record: dict[str, Any]) -> str:
    """Serialize ``record``, which contains JSON values and NumPy arrays."""
    arrays: dict[str, Any] = {}

    def register_array(array: np.ndarray) -> dict[str, str]:
        name = f"array{len(arrays)}"
        arrays[name] = array
        return {"__array__": name}

    document = json.dumps({**record, "format": FORMAT}, default=register_array).encode()
    buffer = io.BytesIO()
    np.savez_compressed(buffer, document=np.frombuffer(document, np.uint8), **arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def unpack_metadata(text: str) -> dict[str, Any]:
    """Deserialize the result of ``pack_metadata``; raise ``InputError`` if ``text`` is invalid."""
    try:
        with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as archive:
            check_compression_ratio(archive.zip)
            arrays = dict(archive)
        record = json.loads(
            arrays["document"].tobytes(),
            object_hook=lambda d: arrays[d["__array__"]] if set(d) == {"__array__"} else d,
        )
        is_newer = normalize_containers(record)["format"] > FORMAT
    except Exception as error:  # base64, zipfile, zlib, NumPy and json share no narrower class
        raise_if_out_of_memory(error, "the checkpoint's `stored` option")
        cause = "its data is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(
            f"The checkpoint's `stored` option is invalid: {cause}. Use an unmodified checkpoint."
        ) from None
    if is_newer:
        raise InputError(
            f"This checkpoint has format {record['format']}, and this fairseq-dynfusion reads up "
            f"to {FORMAT}. Upgrade fairseq-dynfusion."
        )
    return record


def get_options(checkpoint: dict[str, Any], section: str) -> dict[str, Any]:
    """Return the options of ``section``, such as ``"model"``, from ``cfg`` or legacy ``args``."""
    if checkpoint.get("cfg") is None:
        args = vars(checkpoint["args"])
        return {**args, "_name": args.get("arch" if section == "model" else section)}
    options = checkpoint["cfg"].get(section) or {}
    return vars(options) if isinstance(options, Namespace) else dict(options)


def compute_vocabulary_fingerprint(vocabulary: list[str]) -> dict[str, Any]:
    """Return the size and SHA-256 digest of ``vocabulary``."""
    return {
        "size": len(vocabulary),
        "sha256": hashlib.sha256("\n".join(vocabulary).encode()).hexdigest(),
    }


def check_dictionary(
    expected: dict[str, Any], vocabulary: list[str], side: str, source: str
) -> None:
    """Raise ``InputError`` unless ``vocabulary`` has the ``expected`` fingerprint."""
    if compute_vocabulary_fingerprint(vocabulary) != expected:
        difference = f"{len(vocabulary)} tokens instead of {expected['size']}"
        if len(vocabulary) == expected["size"]:
            difference = "other tokens, or another order"
        raise InputError(
            f"The data directory's {side} dictionary is not the one that {source} was trained "
            f"with: it has {difference}. Use the training data directory, or binarize "
            "again with its dictionaries (fairseq-preprocess --srcdict, --tgtdict)."
        )
