"""Reads and writes peft adapter directories, which name their base model instead of holding it."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from ...errors import InputError, raise_if_out_of_memory
from ...io.files import write_json

CONFIG_FILE = "adapter_config.json"
_BASE_KEY = "base_model_name_or_path"


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise_if_out_of_memory(error, "peft")
        raise InputError("LM adapters require peft; pip install 'fairseq-dynfusion[hf]'.") from None
    return peft


def find_base_model(name: str) -> str | None:
    """Return the base of the adapter ``name``, or None if ``name`` is no adapter directory.

    The base is a hub name or a directory, which may be relative to the adapter's.
    """
    directory = Path(name).expanduser()
    if not (directory / CONFIG_FILE).is_file():
        return None
    try:
        base = json.loads((directory / CONFIG_FILE).read_bytes())[_BASE_KEY]
        if not base or (directory / base).resolve() == directory.resolve():
            raise ValueError(f"it is {base!r}")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{directory / CONFIG_FILE} has no valid {_BASE_KEY} ({error}); set it to the model "
            "that the adapter was trained on."
        ) from None
    return str(directory / base) if (directory / base).is_dir() else base


def find_root_model(name: str) -> str:
    """Return the model that is not an adapter, among ``name`` and its bases."""
    return find_root_model(base) if (base := find_base_model(name)) else name


def set_base_model(directory: Path, base: str) -> None:
    config = json.loads((directory / CONFIG_FILE).read_bytes())
    write_json(directory / CONFIG_FILE, config | {_BASE_KEY: base})


def save_adapter(peft_model: Any, base: str, directory: Path) -> None:
    peft_model.save_pretrained(directory, save_embedding_layers=False)
    (directory / "README.md").unlink(missing_ok=True)  # an empty model card
    path = os.path.expanduser(base)
    set_base_model(directory, os.path.abspath(path) if os.path.isdir(path) else base)


def merge_adapter(model: Any, name: str) -> Any:
    """Return ``model`` with the weights of the adapter directory ``name`` added to its own."""
    peft_model_class, path = import_peft().PeftModel, os.path.expanduser(name)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2
            warnings.filterwarnings("error", ".*missing adapter keys")
            peft_model = peft_model_class.from_pretrained(model, path, torch_device="cpu")
    except Exception as error:  # peft, the hub and safetensors share no narrower base class
        raise_if_out_of_memory(error, f"hf:{name}")
        raise InputError(
            f"Cannot load the adapter hf:{name}; copy its whole directory again. Cause: "
            + " ".join(str(error).split())[:400]
        ) from None
    return peft_model.merge_and_unload()
