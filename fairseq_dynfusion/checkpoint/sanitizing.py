"""Reduces the options in a checkpoint to inert data.

fairseq passes several options to ``eval``, copies options by name prefix, and lets OmegaConf
substitute one option for another. Every option must therefore pass an allow-list:

* A value consists of numbers, strings, ``None`` and containers of them, with no interpolation.
* A string is inert under ``eval``, unless the option is a known path or text option.
* An option that the model, task or another component declares as numeric holds numbers.

A declared option that fails raises ``InputError``, since the model may depend on it. Any other
option that fails is dropped. Undeclared inert values are retained: architecture functions and
forks of fairseq read options that no parser declares.
"""

import argparse
import ast
import functools
import numbers
import re
import warnings
from argparse import Namespace
from typing import Any

from ..errors import InputError

_OPTION_NAME = re.compile(r"_name|[^\W_][\w:.,@+-]*")  # includes keys such as "main:en-de"
_TEXT_OPTIONS = re.compile(
    r"(\w+_)?(data|path|dir|file|checkpoint)|stored|init_from|eval_bleu_(detok_)?args"
    r"|(fusion_lm|lm_prior)(_dict)?|(lang|source|target)_dict|fixed_dictionary"
    r"|bpe_(codes|merges|vocab)|sentencepiece_model"
)
_EVALUATED_OPTIONS = re.compile(
    r"(\w+_)?(layers|attention|cutoff|att_config|filters|betas|eps|balance|devices)"
    r"|left_pad_\w+|pretrained|project_input|downsample|wer_args"
)
# Paths that fairseq would import, overwrite, or read only to initialize the stored weights.
_CLEARED_OPTIONS = re.compile(
    r"user_dir|save_predictions|(\w+_)?embed_path|load_pretrained_(en|de)coder_from"
)
# fairseq downloads subword models by URL. Its own host serves the defaults of --bpe gpt2.
_THIRD_PARTY_URL = re.compile(r"(?!https://dl\.fbaipublicfiles\.com/)[\s\0-\x1f]*[\w\s]+://")
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_MAX_REFERENCE_DEPTH = 8
_MAX_REFERENCE_LENGTH = 4096
_MAX_PRODUCT = 10**7  # bounds the size of an expression such as [(512, 3)] * 20

_LITERAL_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.USub, ast.BinOp, ast.Add, ast.Mult),
)
_PATH_NODES = (ast.Name, ast.Attribute, ast.Sub, ast.Div, ast.BitOr)  # as in data-bin/dict.txt


class _UnsafeValueError(Exception):
    """An option's value is not on the allow-list. The message completes "which ..."."""


def sanitize_checkpoint(state: dict[str, Any], path: object) -> None:
    """Replace ``state["args"]`` and ``state["cfg"]`` by their sanitized copies."""
    args, cfg = state.get("args"), state.get("cfg")
    if not isinstance(args, Namespace | None) or not isinstance(cfg, dict | None):
        raise InputError(
            f"{path} is not a fairseq checkpoint: args has type {type(args).__name__} and cfg has "
            f"type {type(cfg).__name__}, expected Namespace and dict."
        )
    if args is not None:
        state["args"] = sanitize_options(args, path)
    if cfg is not None:
        sanitizer = _Sanitizer(path, cfg)
        state["cfg"] = {
            name: sanitizer.sanitize_mapping(section, _get_declared_types(name, section))
            if isinstance(section, dict | Namespace)
            else sanitizer.sanitize_mapping({name: section}, {}).get(name)
            for name, section in cfg.items()
        }


def sanitize_options[Options: (dict, Namespace)](options: Options, source: object) -> Options:
    """Return a sanitized copy of flat ``options``. Error messages name ``source``."""
    return _Sanitizer(source, {}).sanitize_mapping(options, _get_declared_types(None, options))


class _Sanitizer:
    """Sanitizes the options from ``source``, resolving references against ``root``."""

    def __init__(self, source: object, root: dict[str, Any]) -> None:
        self.source, self.root = source, root

    def sanitize_mapping(self, options: Any, declared: dict[str, Any], parent: str = "") -> Any:
        """Copy a dict or Namespace. ``parent`` is the name of the option that contains it."""
        result: dict[Any, Any] = {}
        for key, value in _to_dict(options).items():
            if not (isinstance(key, str | int) and _OPTION_NAME.fullmatch(str(key))):
                continue
            name = f"{parent}_{key}" if parent else str(key)  # encoder.layers is encoder_layers
            if parent and _TEXT_OPTIONS.fullmatch(parent):
                name = parent
            try:
                if _CLEARED_OPTIONS.fullmatch(str(key)):
                    result[key] = None
                else:
                    # OmegaConf does not interpolate inside a Namespace.
                    value = self._resolve(value, self.root if isinstance(options, dict) else {})
                    result[key] = self._sanitize_value(value, str(key), name, declared)
            except LookupError:
                continue  # an unresolved reference: the option's default applies
            except _UnsafeValueError as error:
                if name in declared:
                    raise InputError(
                        f"{self.source} sets {name} to {value!r:.80}, which {error}. Save the "
                        "checkpoint again with a literal value for that option."
                    ) from None
                if isinstance(options, dict):
                    result[key] = None  # fairseq requires every key of a structured section
        if isinstance(options, dict):
            return result
        _check_component_names(result, self.source)
        return Namespace(**{str(key): value for key, value in result.items()})

    def _sanitize_value(self, value: Any, key: str, name: str, declared: dict[str, Any]) -> Any:
        if value is None or isinstance(value, numbers.Real):
            return value
        if type(value) in (list, tuple, set):
            return type(value)(self._sanitize_value(item, key, name, declared) for item in value)
        if isinstance(value, dict | Namespace):
            return self.sanitize_mapping(value, declared, name)
        if not isinstance(value, str):
            raise _UnsafeValueError(f"has the unsupported type {type(value).__name__}")
        if "${" in value or _THIRD_PARTY_URL.match(value):
            return None
        is_evaluated = bool(_EVALUATED_OPTIONS.fullmatch(key))
        is_text = _TEXT_OPTIONS.fullmatch(key) or key != name and _TEXT_OPTIONS.fullmatch(name)
        if (is_evaluated or not is_text) and not _is_inert(value, literals_only=is_evaluated):
            raise _UnsafeValueError("fairseq might run as Python code")
        if declared.get(name) in (int, float, bool) and not _is_numeric(value):
            raise _UnsafeValueError(f"does not have the declared type {declared[name].__name__}")
        return value

    @staticmethod
    def _resolve(value: Any, root: dict[str, Any]) -> Any:
        """Follow a reference such as ``${common.seed}`` to a scalar or a list of numbers."""
        for depth in range(_MAX_REFERENCE_DEPTH):
            if not (isinstance(value, str) and (reference := _REFERENCE.fullmatch(value))):
                if depth == 0 or _is_small(value):
                    return value
                break
            value = root
            for key in reference[1].split("."):
                value = _to_dict(value)[key]
        raise LookupError


def _check_component_names(args: dict[str, Any], source: object) -> None:
    """hydra treats an unregistered component in flat ``args`` as the path of a YAML file."""
    for name in ("bpe", "tokenizer", "scoring"):
        if not re.fullmatch(r"[\w.+-]*", value := str(args.get(name))):
            raise InputError(
                f"{source} sets {name} to {value!r:.80}, which is not the name of a fairseq "
                "component. Save the checkpoint again with a valid name for that option."
            )


def _to_dict(options: Any) -> dict[Any, Any]:
    if isinstance(options, Namespace):
        return vars(options)
    return options if isinstance(options, dict) else {}


def _is_small(value: Any) -> bool:
    if isinstance(value, str | list) and len(value) > _MAX_REFERENCE_LENGTH:
        return False
    if isinstance(value, list):
        return all(isinstance(item, numbers.Real) for item in value)
    return isinstance(value, str | numbers.Real | None)


def _is_numeric(text: str) -> bool:
    """Older fairseq releases stored numbers as strings; ``???`` is OmegaConf's missing value."""
    return bool(re.fullmatch(r"True|False|None|\?\?\?|-?inf|[-+\d.e]*", text))


def _is_inert(text: str, literals_only: bool) -> bool:
    """Return whether ``eval(text)`` can neither call a function nor allocate a large value."""
    if re.fullmatch(r"[\w ,-]*" if literals_only else r"[\w ,.:/@-]*", text):
        return True
    if "\\" in text:  # hydra's quoting and literal_eval change escape sequences
        return not literals_only and not re.search(r"""[(\[{*<'"]""", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.lstrip(" \t"), mode="eval").body
        _estimate_size(tree, _LITERAL_NODES if literals_only else _LITERAL_NODES + _PATH_NODES)
    except SyntaxError:
        return not literals_only
    except (ValueError, RecursionError, MemoryError):
        return False
    return True


def _estimate_size(node: ast.AST, allowed_nodes: tuple[type, ...]) -> int:
    """Return an upper bound on the magnitude of ``node``; raise ValueError if it is not inert."""
    if not isinstance(node, allowed_nodes):
        raise ValueError(type(node).__name__)
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str | bytes):  # fairseq parses some options twice
            if isinstance(node.value, bytes) or "${" in node.value:
                raise ValueError(node.value)
            if not _is_inert(node.value, literals_only=False):
                raise ValueError(node.value)
            return len(node.value) + 1
        return node.value + 1 if isinstance(node.value, int) else 1
    sizes = [_estimate_size(child, allowed_nodes) for child in ast.iter_child_nodes(node)]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        if (product := sizes[0] * sizes[-1]) > _MAX_PRODUCT:
            raise ValueError(product)
        return product
    return sum(sizes) + 1


def _get_declared_types(section: str | None, options: Any) -> dict[str, Any]:
    """Map each option that the components named in ``options`` declare to its type.

    ``section`` is the key of ``options`` in ``cfg``, or None for flat options.
    """
    from fairseq import models, registry, tasks

    registries = {name: entry["registry"] for name, entry in registry.REGISTRIES.items()}
    registries["task"] = tasks.TASK_REGISTRY
    registries["model"] = models.MODEL_REGISTRY | models.ARCH_MODEL_REGISTRY
    values = _to_dict(options)
    declared: dict[str, Any] = {}
    for kind, classes in registries.items():
        name = values.get("arch" if kind == "model" else kind)
        if kind == section:
            name = values.get("_name") or name
        if section in (kind, None) and isinstance(name, str) and name in classes:
            declared |= _get_option_types(classes[name])
    return declared


@functools.cache
def _get_option_types(component: Any) -> dict[str, Any]:
    from fairseq.dataclass.utils import gen_parser_from_dataclass

    parser = argparse.ArgumentParser(add_help=False)
    if hasattr(component, "add_args"):
        component.add_args(parser)
    elif dataclass := getattr(component, "__dataclass", None):
        gen_parser_from_dataclass(parser, dataclass())
    return {
        action.dest: bool if isinstance(action.const, bool) else action.type
        for action in parser._actions
    }
