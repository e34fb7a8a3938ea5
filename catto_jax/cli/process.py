"""Settings for the whole process. Only the command line makes them, never an import."""

import ctypes
import functools
import logging
import os
import platform
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from catto_jax.cli.flags import spelled
from catto_jax.cli.settings import ClusterSettings

# On a CPU, XLA allocates its scratch memory anew for each call, and faulting that in takes a fifth
# of an update. Huge pages make the faults cheap. Without them malloc has to keep what is freed,
# which is as fast but lets the heap grow by fragmentation.
HUGE_PAGES = {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**28}
KEEP_FREED = {"mmap_max": 0, "trim_threshold": 2**40, "arena_max": 1}


def restart_with_tuned_malloc() -> None:
    """glibc reads its settings only at start-up. A user's own GLIBC_TUNABLES are left alone."""
    flags = sys.argv[1:]
    typed = sys.orig_argv[-len(flags) :] == flags  # Not so if another program set sys.argv.
    if platform.libc_ver()[0] != "glibc" or "GLIBC_TUNABLES" in os.environ or not typed:
        return
    settings = {"GLIBC_TUNABLES": tunables(best_malloc())}
    os.execve(sys.executable, sys.orig_argv, os.environ | settings)


def best_malloc() -> dict[str, int]:
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    offered = switch.exists() and "[never]" not in switch.read_text()
    return HUGE_PAGES if offered and int(platform.libc_ver()[1].split(".")[1]) >= 35 else KEEP_FREED


@functools.cache
def return_compiler_memory() -> None:
    """glibc would keep the 0.3 GB that compiling an update frees, on top of the update's own."""
    import jax.monitoring

    def trim(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("/backend_compile_duration") and duration_secs > 1:
            ctypes.CDLL(None).malloc_trim(0)

    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(trim)


def keep_compiled_code(cluster: ClusterSettings) -> None:
    """So that a restart compiles nothing. The variable is JAX's own; an empty one turns it off.

    Of several processes only the first would write to it, on its own disk. One that then loads a
    program while the others compile it may hang on GPUs, so there the user must name a shared one.
    """
    if cluster.detect_cluster or cluster.num_processes > 1:
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(home / "catto_jax" / "compiled"))


def drop_deprecated_memory_share() -> None:
    """With both variables, JAX would not start its GPUs. An image often sets the old one."""
    if os.environ.get("XLA_CLIENT_MEM_FRACTION"):
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)


def hide_repeated_errors() -> None:
    """A checkpoint that fails is one error, which the command reports.

    Orbax also logs it from each of its threads and tasks, and its other writes then find their
    event loop closed, or never start. JAX warns of each program that a full disk keeps out of its
    cache.
    """

    def in_a_destructor(lost: Any) -> None:
        if str(lost.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(lost)

    def in_a_thread(lost: threading.ExceptHookArgs) -> None:
        if not type(lost.thread).__module__.startswith("orbax."):
            threading.__excepthook__(lost)

    sys.unraisablehook, threading.excepthook = in_a_destructor, in_a_thread
    for name in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    warnings.filterwarnings("ignore", "coroutine '.*' was never awaited")


def tunables(settings: dict[str, int]) -> str:
    return ":".join(f"glibc.malloc.{name}={value}" for name, value in settings.items())


class _WithFlags(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return spelled(super().format(record))


def set_up_logs() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("catto_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.handlers[0].setFormatter(_WithFlags())
    log.setLevel(logging.INFO)
