"""Lets the xdist workers share the files that are slow to create, such as trained toy models."""

import fcntl
import shutil


def get_shared_directory(base_directory):
    """Return a directory common to all workers, given this worker's `getbasetemp()`."""
    # PYTEST_XDIST_WORKER would also be set in a pytest that a worker starts.
    return base_directory.parent if base_directory.name.startswith("popen-gw") else base_directory


def create_once(directory, create):
    """Call `create(directory)` unless a worker has done so; return `directory`."""
    marker = directory.with_name(f"{directory.name}.done")
    with open(directory.with_name(f"{directory.name}.lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # the output of a failed attempt
            directory.mkdir()
            create(directory)
            marker.touch()
    return directory
