"""``dynfusion run``."""

import argparse
import importlib
import re
from collections.abc import Sequence
from pathlib import Path

from ..jobs.job import Command
from ..recipes import list_shipped_recipes
from ..recipes.arguments import STEP_COMMAND, RecipeFlagParser
from .signals import interrupt_on_termination
from .text_options import add_path_argument

# Trainings that differ only in these arguments are validated once.
_VARYING_ARGUMENTS = re.compile(r"\b(data|models)/\S+|--seed \d+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(list_shipped_recipes())
    parser.usage = "dynfusion run RECIPE [--corpus DIR] [--work DIR] [--dry-run] [KEY=VALUE ...]"
    parser.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {names}")
    # Subparsers do not support intermixed arguments, so ``run`` parses these in a second pass.
    examples = "directions=de-en, 'seeds=1 2', until=dev, jobs=4 or executor=slurm"
    help_text = f"overrides the recipe, such as {examples}"
    parser.add_argument("remainder", nargs=argparse.REMAINDER, metavar="KEY=VALUE", help=help_text)
    _add_options(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    help_text = "directory of raw text; not required once the data is prepared"
    add_path_argument(parser, "--corpus", help_text, "DIR", type=Path)
    help_text = "output directory for models, logs and tables (default: runs/NAME)"
    add_path_argument(parser, "--work", help_text, "DIR", type=Path)
    parser.add_argument("--dry-run", action="store_true", help="only print each job's command")


def run(args: argparse.Namespace) -> None:
    from ..recipes.loading import load_recipe
    from ..recipes.runner import run_recipe

    parser = argparse.ArgumentParser(prog="dynfusion run RECIPE")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    _add_options(parser)
    parser.parse_intermixed_args(args.remainder, args)
    recipe, generate_corpus = load_recipe(args.recipe, args.overrides, args.corpus is not None)
    with interrupt_on_termination():
        run_recipe(
            recipe,
            args.corpus,
            args.work or Path(recipe.work),
            validate_commands=_validate_commands,
            generate_corpus=generate_corpus,
            dry_run=args.dry_run,
        )


def _validate_commands(commands: Sequence[Command]) -> None:
    """Parse each command as its job will, to reject a misspelled flag before any job starts."""
    from ..recipes import steps

    trainings = {}
    for program, *arguments in (command.argv for command in commands):
        if program == "dynfusion":
            parser = RecipeFlagParser(prog=f"dynfusion {arguments[0]}")
            importlib.import_module(f".{arguments[0]}", __package__).add_arguments(parser)
            parser.parse_args(arguments[1:])
        elif program != "fairseq-train":
            steps.parse_arguments(arguments[len(STEP_COMMAND) - 1 :])
        elif arguments.count("--user-dir") == 1:  # another plugin may define more flags
            trainings[_VARYING_ARGUMENTS.sub("", " ".join(arguments))] = arguments
    for arguments in trainings.values():
        from fairseq import options

        training_parser = options.get_training_parser()
        training_parser.error = RecipeFlagParser(prog="fairseq-train").error
        options.parse_args_and_arch(training_parser, arguments)
