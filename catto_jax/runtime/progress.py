"""How far long work has come: a bar on a terminal, and otherwise a line in the log now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of rows that are done."""
    due = 0.0

    def advance(rows: int) -> None:
        nonlocal done, due
        done += rows
        bar.update(rows)
        if bar.disable and done < total and time.monotonic() >= due:
            _log.info("%s: %d of %d rows.", title, done, total)
            due = time.monotonic() + SECONDS_BETWEEN_LINES

    with tqdm(total=total, initial=done, desc=title, unit="row", disable=None, leave=False) as bar:
        yield advance
