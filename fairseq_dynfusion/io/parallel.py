"""An order-preserving parallel map with bounded memory, and a progress bar."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from ..errors import InputError

_worker_function: Callable[[Any], Any]  # set in each worker


def count_available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None, unit: str = " lines"
) -> Iterable[Item]:
    """Wrap ``items`` in a progress bar, shown after 1 s if standard error is a terminal."""
    from tqdm import tqdm

    return tqdm(items, label, total, leave=False, unit=unit, delay=1, disable=None)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like ``map``. The workers are forked, so ``function`` need not be picklable."""
    iterator = iter(items)
    head = list(itertools.islice(iterator, workers))
    if len(head) < 2:
        yield from map(function, itertools.chain(head, iterator))
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(head), context, _initialize_worker, (function,)) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        try:
            for item in itertools.chain(head, iterator):
                pending.append(pool.submit(_call_worker_function, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise InputError(
                "a worker process was killed, perhaps for lack of memory; run the command again "
                "with fewer --workers."
            ) from None


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C terminates a worker without a traceback
    # A broken pool stops its workers with SIGTERM, which the parent may ignore (Slurm jobs do).
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does; a pool worker would otherwise block indefinitely."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
