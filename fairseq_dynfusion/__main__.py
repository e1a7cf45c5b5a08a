"""``python -m fairseq_dynfusion`` is the ``dynfusion`` command, for a clone not installed."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
