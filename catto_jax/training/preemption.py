"""Noticing SIGTERM, which clouds and schedulers send before they take a machine away."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from catto_jax import hosts


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], bool]]:
    """Yields a function that says, in every process alike, whether any has had the signal."""
    signalled, listens = threading.Event(), threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda *_: signalled.set()) if listens else None
    try:
        yield lambda: hosts.anyone(signalled.is_set())
    finally:
        if listens:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
