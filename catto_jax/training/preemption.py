"""Noticing SIGTERM, which clouds send before they take a machine away, and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from catto_jax.runtime import hosts


@contextlib.contextmanager
def watch() -> Iterator[Callable[[], signal.Signals | None]]:
    """Yields a function that says, in every process alike, which signal any has had.

    A second Ctrl-C interrupts at once.
    """
    had: set[int] = set()

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in had:
            raise KeyboardInterrupt
        had.add(number)

    def first_had() -> signal.Signals | None:
        if not hosts.anyone(bool(had)):
            return None
        return signal.SIGTERM if hosts.anyone(signal.SIGTERM in had) else signal.SIGINT

    listens = threading.current_thread() is threading.main_thread()
    # A launcher's children ignore Ctrl-C, as the launcher passes it on as SIGTERM.
    deaf = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    numbers = [signal.SIGTERM] if deaf else [signal.SIGTERM, signal.SIGINT]
    before = {number: signal.signal(number, note) for number in numbers if listens}
    try:
        yield first_had
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def never() -> signal.Signals | None:
    """In place of `watch`'s function, for a run that has nowhere to save."""
    return None
