"""Settings for the whole process. Only the command line makes them, never an import."""

import ctypes
import logging
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def set_up() -> None:
    _keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("catto_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def _keep_freed_memory() -> None:
    """On a CPU, XLA frees its scratch memory after each call, and faulting it in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)
