"""Prevents an output flag of any subcommand from naming one of that command's inputs."""

import argparse
import os
from pathlib import Path

from ..io.digest import find_input_paths
from ..io.files import check_not_input

OUTPUT_OPTIONS = "out", "output", "output_nbest", "save", "save_weights"


def check_outputs_are_not_inputs(args: argparse.Namespace) -> None:
    """Raise ``InputError`` if an output would replace an input, even with ``--overwrite``."""
    options = dict(vars(args))
    outputs = [path for name in OUTPUT_OPTIONS if (path := options.pop(name, None))]
    if not any(map(os.path.isfile, outputs)):
        return
    values = [v for value in options.values() for v in (value if type(value) is list else [value])]
    inputs = list(map(Path, find_input_paths(str(v) for v in values if isinstance(v, str | Path))))
    inputs += [file for path in inputs if path.is_dir() for file in _list_input_files(path)]
    for path in outputs:
        check_not_input(path, [*inputs, Path("/dev/stdin")])


def _list_input_files(directory: Path) -> list[Path]:
    """Return the files that commands read from a data directory or an adapted directory."""
    if (directory / "adapted.json").is_file():
        from ..adapting.directory import list_published_files

        return list(map(directory.joinpath, list_published_files(directory)))
    from ..preparing.staging import list_data_files

    return list_data_files(directory)
