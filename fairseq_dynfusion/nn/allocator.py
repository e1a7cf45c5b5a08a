"""Configures glibc's allocator to retain freed memory, which the next step allocates again."""

import ctypes
import functools
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's mallopt parameter ids
TRIM_THRESHOLD_BYTES = 2**29
MMAP_THRESHOLDS_BYTES = 2**25, 2**26  # older versions of glibc reject the second value


@functools.cache
def configure_malloc() -> None:
    """Raise the trim and mmap thresholds of the process, unless the environment configures them."""
    is_configured = any(name.startswith("MALLOC_") for name in os.environ)
    is_configured |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        for threshold in MMAP_THRESHOLDS_BYTES:
            mallopt(M_MMAP_THRESHOLD, threshold)
