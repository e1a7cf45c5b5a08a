"""Parse and hash the command-line arguments that a recipe generates."""

import argparse
import hashlib
from typing import NoReturn

from ..errors import InputError

STEP_COMMAND = ("python", "-m", f"{__package__}.steps")


class RecipeFlagParser(argparse.ArgumentParser):
    """Raises ``InputError`` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}; correct the recipe's flags.")


def hash_arguments(*arguments: str) -> str:
    """Return the digest that is part of the directory names in existing work directories."""
    return hashlib.sha256("\n".join(arguments).encode() + b"\n").hexdigest()[:10]
