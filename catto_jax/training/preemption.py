"""Noticing SIGTERM, which clouds send before they take a machine away, and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from catto_jax.runtime import hosts

Answer = Callable[[], signal.Signals | None]  # Only a call of this waits for the devices.


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], Answer]]:
    """Yields a function that asks which signal any process has had. All get the same answer.

    A second Ctrl-C interrupts at once.
    """
    had: set[int] = set()

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in had:
            raise KeyboardInterrupt
        had.add(number)

    def ask() -> Answer:
        number = hosts.largest(max(had, default=0))  # SIGTERM comes before Ctrl-C.
        return lambda: signal.Signals(number()) if number() else None

    listens = threading.current_thread() is threading.main_thread()
    # A launcher's children ignore Ctrl-C, as the launcher passes it on as SIGTERM.
    deaf = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    numbers = [signal.SIGTERM] if deaf else [signal.SIGTERM, signal.SIGINT]
    before = {number: signal.signal(number, note) for number in numbers if listens}
    try:
        yield ask
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def never() -> Answer:
    """In place of `watch`'s function, for a run that has nowhere to save."""
    return lambda: None
