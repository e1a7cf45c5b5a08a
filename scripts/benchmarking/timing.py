"""The clock, and commands timed in a new process."""

import os
import subprocess
import sys
import tempfile
import time

USES_CPU_TIME = os.environ.get("OMP_NUM_THREADS") == "1"  # which other processes disturb less
get_time = time.process_time if USES_CPU_TIME else time.perf_counter


def run_python(*arguments):
    """Return the seconds of a Python process, and the peak GiB of it or of its largest child."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    cpu_seconds, wall_seconds = usage.ru_utime + usage.ru_stime, time.perf_counter() - start
    return cpu_seconds if USES_CPU_TIME else wall_seconds, usage.ru_maxrss / 2**20
