"""Signal handling for the commands that must clean up when they are terminated."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Raise ``KeyboardInterrupt`` on SIGTERM and SIGHUP, unless they are ignored (nohup)."""
    signals = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) is signal.SIG_DFL]
    for signal_number in signals:
        signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    finally:
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
