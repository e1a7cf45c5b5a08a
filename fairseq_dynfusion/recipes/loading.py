"""Load a recipe: merge YAML files over those that they extend, then ``KEY=VALUE`` overrides."""

import functools
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError, validate_choice
from . import SHIPPED_DIRECTORY, list_shipped_recipes
from .config import MAX_DEPTH, Recipe

DEFAULTS_PATH = SHIPPED_DIRECTORY.with_name("defaults.yaml")
MAX_FILE_BYTES = 200_000
MAX_EXPANDED_LENGTH = 2_000_000  # characters, after expanding aliases and references
NODE_LENGTH = 20  # characters counted for each YAML node, so that empty nodes are bounded too

Layer = dict[str, Any]  # each value is a string or a nested Layer

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_ARITHMETIC = re.compile(r"(?:(\d{1,18}) ?\* ?)?(\w+)(?: ?\+ ?(\d{1,18}))?")
_INTEGER, _NUMBER = re.compile(r"\d{1,18}"), re.compile(r"(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def load_recipe(
    name: str, overrides: Sequence[str] = (), has_corpus: bool = True
) -> tuple[Recipe, bool]:
    """Return the recipe of a path or shipped ``name``, and whether to generate its corpus."""
    path, expander = _find_recipe(name, Path()), _Expander()
    layers = [expander.read_file(DEFAULTS_PATH), {"work": f"runs/{path.stem}"}]
    generate_corpus = False
    for layer in expander.read_with_ancestors(path):
        generated = layer.pop("generated", None)
        layers.append(layer)
        if generated is not None and not has_corpus:
            layers.append(_require_mapping(generated, "generated"))
            generate_corpus = True
    variable_names = [name for layer in layers for name in _get_section(layer, "variables")]
    layers += [_parse_override(override, variable_names) for override in overrides]
    _validate_variables(layers)
    merged: Layer = functools.reduce(expander.merge_values, map(_normalize_lms, layers), {})
    values = expander.interpolate_recipe(merged)
    values.pop("variables", None)
    variants = _get_section(values, "variants")
    values["variants"] = {name: _resolve_like(variants, name) for name in variants}
    return Recipe.parse(values), generate_corpus


class _Expander:
    """Expands YAML aliases and ``${...}`` references, within ``MAX_EXPANDED_LENGTH`` in total."""

    def __init__(self) -> None:
        self._length = 0

    def _reserve_length(self, length: int, source: str) -> None:
        self._length += length
        if self._length > MAX_EXPANDED_LENGTH:
            raise InputError(
                f"{source}: the recipe expands to more than {MAX_EXPANDED_LENGTH:,} characters; "
                "remove nested aliases or references."
            )

    def read_with_ancestors(self, path: Path, descendants: tuple[Path, ...] = ()) -> list[Layer]:
        _validate_chain(path.resolve(), descendants, f"{path} extends")
        layer = self.read_file(path)
        if "extends" not in layer:
            return [layer]
        parent = _find_recipe(str(layer.pop("extends")), path.resolve().parent)
        return [*self.read_with_ancestors(parent, (*descendants, path.resolve())), layer]

    def read_file(self, path: Path) -> Layer:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes; expected a recipe.")
        try:
            node = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not valid YAML: {error}") from None
        except RecursionError:
            raise InputError(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{path} contains no keys; docs/recipes.md shows a recipe.")
        return self._convert_node(node, path)

    def _convert_node(self, node: yaml.Node, path: Path, depth: int = 0) -> Any:
        """Keep scalars as strings: YAML would convert 0.10 to 0.1, and the code ``no`` to False."""
        location = f"{path}, line {node.start_mark.line + 1}"
        self._reserve_length(NODE_LENGTH + len(node.value), location)
        if isinstance(node, yaml.ScalarNode):
            return "" if node.style is None and node.value in ("~", "null") else node.value
        if isinstance(node, yaml.SequenceNode):
            if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
                raise InputError(f"{location}: a list contains lists or keys; expected scalars.")
            self._reserve_length(sum(len(item.value) for item in node.value), location)
            return " ".join(item.value for item in node.value)
        if depth > MAX_DEPTH:
            raise InputError(f"{location}: keys or aliases are nested more than {MAX_DEPTH} deep.")
        mapping = {}
        for key_node, value_node in node.value:
            key = self._convert_node(key_node, path, depth + 1)
            if not isinstance(key, str):
                raise InputError(
                    f"{location}: a key is a mapping; quote values that start with {{."
                )
            if key in mapping:
                raise InputError(f"{location}: the key {key!r} occurs twice; keep one.")
            mapping[key] = self._convert_node(value_node, path, depth + 1)
        return mapping

    def merge_values(self, old: Any, new: Any, keys: tuple[str, ...] = ()) -> Any:
        """Merge ``new`` over ``old``. A value's reference to itself expands to ``old``."""
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {k: self.merge_values(old.get(k), x, (*keys, k)) for k, x in new.items()}
        if not (isinstance(old, str) and isinstance(new, str) and old and new):
            return new
        if keys[-1].endswith("_flags") and keys[:-1] in ((), ("variables",)):
            return f"{old} {new}"
        self_reference = "${" + ".".join(keys[1:] if keys[0] == "variables" else keys[:2]) + "}"
        self._reserve_length(new.count(self_reference) * len(old), self_reference)
        return new.replace(self_reference, old)

    def interpolate_recipe(self, recipe: Layer) -> Layer:
        definitions = dict(_get_section(recipe, "variables"))
        for name, flags in _get_section(recipe, "translators").items():
            definitions[f"translators.{name}"] = flags
        for name, model in recipe["language_models"].items():
            definitions[f"language_models.{name}"] = model.get("flags", "")

        def expand_reference(match: re.Match[str], chain: tuple[str, ...]) -> str:
            reference = match[1].strip()
            _validate_chain(reference, chain, f"{match[0]} refers to")
            arithmetic = _ARITHMETIC.fullmatch(reference)
            name = arithmetic[2] if arithmetic else reference
            message = f"{match[0]} names no variable, translator or language model"
            validate_choice(name, definitions, message)
            if not isinstance(definition := definitions[name], str):
                raise InputError(f"{name} is {reprlib.repr(definition)}; expected flags.")
            self._reserve_length(NODE_LENGTH + len(definition), match[0])
            text = interpolate_value(definition, (*chain, reference))
            if not arithmetic or name == reference:
                return text
            if not _INTEGER.fullmatch(text):
                raise InputError(f"{match[0]} requires an integer, but {name} is {text!r}.")
            return str(int(arithmetic[1] or 1) * int(text) + int(arithmetic[3] or 0))

        def interpolate_value(value: Any, chain: tuple[str, ...] = ()) -> Any:
            if isinstance(value, str):
                return _REFERENCE.sub(lambda match: expand_reference(match, chain), value)
            # Titles are literal text, and ${...} in slurm.setup is a shell variable.
            literal_keys = "title", "setup"
            return {k: x if k in literal_keys else interpolate_value(x) for k, x in value.items()}

        return interpolate_value(recipe)


def _validate_chain(item: object, chain: Sequence[object], relation: str) -> None:
    """Reject ``item`` if appending it makes ``chain`` cyclic or longer than ``MAX_DEPTH``."""
    if item in chain:
        raise InputError(f"{relation} itself; remove the cycle.")
    if len(chain) >= MAX_DEPTH:
        raise InputError(f"{relation} others in a chain of more than {MAX_DEPTH}; shorten it.")


def _require_mapping(value: Any, key: str) -> Layer:
    if not isinstance(value, dict) and value != "":
        raise InputError(f"{key} is {reprlib.repr(value)}; expected keys with values.")
    return value or {}


def _get_section(layer: Layer, key: str) -> Layer:
    return _require_mapping(layer.get(key, ""), key)


def _find_recipe(name: str, base_directory: Path) -> Path:
    if name in list_shipped_recipes():
        return SHIPPED_DIRECTORY / f"{name}.yaml"
    if not (base_directory / name).is_file():
        raise InputError(
            f"{base_directory / name} is not a file; expected a YAML file or a shipped recipe: "
            f"{', '.join(list_shipped_recipes())}."
        )
    return base_directory / name


def _parse_override(override: str, variable_names: Sequence[str]) -> Layer:
    dotted_key, separator, value = override.partition("=")
    if not separator:
        raise InputError(f"{override!r} is not KEY=VALUE; quote a value that contains spaces.")
    keys = dotted_key.split(".")
    validate_choice(keys[0], [*Recipe.model_fields, *variable_names], f"unknown key {keys[0]!r}")
    if len(keys) > MAX_DEPTH:
        raise InputError(f"the override of {keys[0]} is nested more than {MAX_DEPTH} levels deep.")
    if keys[0] in variable_names:
        keys.insert(0, "variables")
    layer: Any = value.strip("[]") if re.fullmatch(r"\[[\w ,+-]*\]", value) else value
    for key in reversed(keys):
        layer = {key: layer}
    return layer


def _validate_variables(layers: Sequence[Layer]) -> None:
    """Reject a variable that is never referenced, or that changes its numeric type."""
    defaults: dict[str, str] = {}
    referenced = set(re.findall(r"\w+", " ".join(_REFERENCE.findall(repr(layers)))))
    for layer in layers:
        for name, value in _get_section(layer, "variables").items():
            if name in Recipe.model_fields:
                raise InputError(f"{name} is a recipe key; move it out of variables.")
            if name not in referenced:
                validate_choice(name, defaults, f"nothing refers to the variable {name!r}")
            if not isinstance(value, str):
                raise InputError(f"{name} is {reprlib.repr(value)}; expected a scalar.")
            default = defaults.setdefault(name, value)
            for pattern, expected in ((_INTEGER, "an integer"), (_NUMBER, "a number")):
                if pattern.fullmatch(default) and not pattern.fullmatch(value):
                    raise InputError(f"{name} is {value!r}; expected {expected}.")


def _normalize_lms(layer: Layer) -> Layer:
    """Expand the shorthand ``NAME: FLAGS`` in ``language_models`` to ``NAME: {flags: FLAGS}``."""
    models = _get_section(layer, "language_models").items()
    normalized = {name: {"flags": x} if isinstance(x, str) else x for name, x in models}
    return {**layer, "language_models": normalized}


def _resolve_like(variants: Layer, name: str, chain: tuple[str, ...] = ()) -> Layer:
    """Return the keys of system ``name``, merged over its ``like`` system's except ``title``."""
    _validate_chain(name, chain, f"system {name} is like")
    system = dict(_require_mapping(variants[name], f"variants.{name}"))
    if not (parent := str(system.pop("like", ""))):
        return system
    validate_choice(parent, variants, f"system {name}: unknown system {parent!r}")
    return {**_resolve_like(variants, parent, (*chain, name)), "title": "", **system}
