"""How far long work has come: a bar on a terminal or in a notebook, else a line in the log."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

SECONDS_BETWEEN_LINES = 30

_log = logging.getLogger(__name__)


def bar(title: str, total: int, done: int = 0, unit: str = "row", **more: Any) -> Any:
    """A tqdm bar, to which `more` is passed. Its `disable` says whether nobody sees it."""
    shown = {"disable": not _is_watched(), "leave": False} | more
    return tqdm(total=total, initial=done, desc=title, unit=unit, **shown)


@contextlib.contextmanager
def progress(
    title: str, total: int, done: int = 0, unit: str = "row"
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of units that are done."""
    due = 0.0

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        shown.update(count)
        if shown.disable and done < total and time.monotonic() >= due:
            _log.info("%s: %d of %d %ss.", title, done, total, unit)
            due = time.monotonic() + SECONDS_BETWEEN_LINES

    with bar(title, total, done, unit) as shown:
        yield advance


def _is_watched() -> bool:
    """A notebook's standard error is no terminal, so tqdm alone would hide the bar there."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())
