"""Which failures spoil one run of a sweep or one cell of a table, and leave the rest to go on."""

import logging

import jax

from catto_jax.runtime import hosts
from catto_jax.runtime.errors import (
    OUT_OF_MEMORY,
    Busy,
    CannotSave,
    Diverged,
    LostProcess,
    Preempted,
)

_log = logging.getLogger(__name__)


def reason_of(error: Exception, subject: str) -> str:
    """Logs why the `subject` failed. An error that is no fault of its own is raised again."""
    if isinstance(error, Preempted | LostProcess | Busy | CannotSave):
        raise error
    if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
        raise error
    if jax.process_count() > 1 and not isinstance(error, hosts.SharedError | Diverged):
        raise error  # The others may not have met it, and would wait for ever.
    reason = OUT_OF_MEMORY if isinstance(error, RuntimeError) else str(error)
    _log.warning("%s failed: %s", subject, reason)
    return reason
