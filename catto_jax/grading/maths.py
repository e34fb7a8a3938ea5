"""math-verify, in a process of its own, which a formula such as 9^{9^{9^9}} ends in place of ours.

Its own time limits work only on the main thread, and cannot stop one operation on huge integers.
"""

import atexit
import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

from catto_jax.runtime.errors import UserError

_lock = threading.Lock()


@functools.lru_cache(maxsize=2**16)
def compare(answer: str, golds: tuple[str, ...]) -> tuple[str | None, bool]:
    """The answer's value as text, or None if it has none in time; and whether it equals a gold."""
    with _lock:
        if _worker().poll() is not None:
            _stop()
        worker = _worker()
        assert worker.stdin and worker.stdout
        line = ""
        try:
            print(json.dumps([answer, golds]), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
        finally:
            if not line:  # Also after Ctrl-C, or the next caller would get this one's result.
                _stop()
    value, right = json.loads(line) if line else (None, False)
    return value, right


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    script = Path(__file__).with_name("maths_worker.py")
    pipe = subprocess.PIPE
    # In a session of its own, so that a signal to save and stop does not end it first.
    worker = subprocess.Popen(
        [sys.executable, "-P", script], stdin=pipe, stdout=pipe, text=True, start_new_session=True
    )
    if not (worker.stdout and worker.stdout.readline()):
        worker.communicate()
        raise UserError("math-verify, which grades numbers, did not start. Install it again.")
    return worker


@atexit.register
def _stop() -> None:
    if _worker.cache_info().currsize:
        _worker().kill()
        _worker().communicate()
        _worker.cache_clear()
