"""Adds the architecture's flags to ``--help``, and records which options the user set.

Reason: fairseq's commands call ``parse_args_and_arch`` directly, and its result does not
distinguish a default value from the same value given explicitly.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import re
import sys
from collections.abc import Sequence
from typing import Any

from fairseq import models, options

from ...errors import format_flag
from ...models.loss_model import LossModel

HELP_FLAGS = ("-h", "--help")

_fairseq_parse = options.parse_args_and_arch
# The arguments that fairseq last parsed, possibly before a checkpoint imported this plugin. Under
# the hub interface there are none: sys.argv belongs to another program.
_parsed_arguments = sys.argv[1:] if "fairseq_cli" in sys.modules else []


def is_flag_given(name: str) -> bool:
    """Return whether the flag of option ``name`` was given. argparse accepts a prefix of it."""
    given = (argument.partition("=")[0] for argument in _parsed_arguments)
    return any(
        len(prefix) > len("--lm-") and format_flag(name).startswith(prefix) for prefix in given
    )


def is_option_explicit(name: str) -> bool:
    """Return whether a flag, a Hydra override or ``--model-overrides`` sets option ``name``."""
    pattern = re.compile(rf"""^\+?\w+\.{name}=|['"]{name}['"]""")
    return is_flag_given(name) or any(map(pattern.search, _parsed_arguments or sys.argv[1:]))


@functools.wraps(_fairseq_parse)
def _parse_args_and_arch(
    parser: argparse.ArgumentParser,
    input_args: Sequence[str] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Defer ``--help`` until fairseq has added the flags of the selected architecture."""
    arguments = list(sys.argv[1:] if input_args is None else input_args)
    _parsed_arguments[:] = map(str, arguments)
    if not any(argument in HELP_FLAGS for argument in arguments) or not (
        model_class := _find_plugin_architecture(arguments)
    ):
        return _fairseq_parse(parser, input_args, *args, **kwargs)

    def print_complete_help(parser: argparse.ArgumentParser) -> None:
        if any(action.dest == "stored" for action in parser._actions):
            _add_defaults_to_help(parser, model_class)
            parser.print_help()
            parser.exit()

    other_arguments = [argument for argument in arguments if argument not in HELP_FLAGS]
    return _fairseq_parse(parser, other_arguments, modify_parser=print_complete_help)


def _find_plugin_architecture(arguments: Sequence[str]) -> type[LossModel] | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--arch", "-a", nargs="?")
    model_class = models.ARCH_MODEL_REGISTRY.get(parser.parse_known_args(arguments)[0].arch, object)
    return model_class if issubclass(model_class, LossModel) else None


def _add_defaults_to_help(parser: argparse.ArgumentParser, model_class: type[LossModel]) -> None:
    """Append each option's default to its help text, and hide the internal ``--stored``."""
    defaults = {
        field.name: field.default for field in dataclasses.fields(model_class.options_class)
    }
    for action in parser._actions:
        default = defaults.get(action.dest)
        if action.dest == "stored":
            action.help = argparse.SUPPRESS
        elif default is not None and not isinstance(default, bool):
            action.help = f"{action.help} (default: {default})"


options.parse_args_and_arch = _parse_args_and_arch
