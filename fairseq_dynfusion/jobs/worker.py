"""The process that runs one job, and the command line and environment that start it.

All commands of a job run in this process, because each import of torch takes seconds.
"""

import contextlib
import importlib
import json
import logging
import os
import site
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ..errors import exit_on_user_error
from ..io.files import atomic_write, write_text
from .job import COMMAND_FILE, DONE_FILE, Command, Job

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
EXIT_WITH_PARENT = "--exit-with-parent"


def build_command(job: Job, work_directory: Path) -> list[str]:
    """Return the worker's command line, to be run in ``work_directory / job.cwd``."""
    fields = str(work_directory / job.directory), job.commands, job.input_digest
    return [sys.executable, "-m", __name__, json.dumps(fields)]


def build_environment(thread_count: int) -> dict[str, str]:
    """Return the variables with which a worker in any directory imports this package."""
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    site_directories = [*site.getsitepackages(), site.getusersitepackages()]
    if PACKAGE_DIRECTORY.parent not in (Path(path).resolve() for path in site_directories):
        paths.insert(0, str(PACKAGE_DIRECTORY.parent))
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(thread_count),
    }


def run_job(encoded_job: str) -> None:
    """Run the job that ``build_command`` encoded, and mark it as done if it succeeds."""
    logging.basicConfig(format="%(asctime)s | %(name)s | %(message)s", level=logging.INFO)
    directory, commands, input_digest = json.loads(encoded_job)
    job = Job(directory, [Command(*command) for command in commands], input_digest=input_digest)
    start_time = time.monotonic()
    Path(directory, DONE_FILE).unlink(missing_ok=True)  # from a run with another input_digest
    write_text(Path(directory, COMMAND_FILE), job.script + "\n")
    for command in job.commands:
        print("+", command, file=sys.stderr, flush=True)
        with contextlib.ExitStack() as stack:
            if command.stdout:
                file = stack.enter_context(atomic_write(command.stdout))
                stack.enter_context(contextlib.redirect_stdout(file))
            _run_command(command.argv)
    write_text(Path(directory, DONE_FILE), f"{time.monotonic() - start_time:.1f}\n")


def _run_command(argv: Sequence[str]) -> None:
    """Call the program's ``main``. For ``python -m MODULE``, that is ``MODULE.main(arguments)``."""
    sys.argv = list(argv)
    if argv[0] == "fairseq-train":
        from ..integration import training

        return training.main()
    if argv[0] == "dynfusion":
        module_name, arguments = f"{PACKAGE_DIRECTORY.name}.cli", argv[1:]
    else:
        module_name, arguments = argv[2], argv[3:]
    if exit_status := importlib.import_module(module_name).main(arguments):
        sys.exit(exit_status)


def _watch_parent() -> None:
    """Exit at EOF on standard input: a pipe that the parent holds open for as long as it lives."""
    pipe = os.dup(0)
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)

    def exit_at_eof() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=exit_at_eof, daemon=True).start()


if __name__ == "__main__":
    if EXIT_WITH_PARENT in sys.argv:
        _watch_parent()
    with exit_on_user_error():
        run_job(sys.argv[1])
