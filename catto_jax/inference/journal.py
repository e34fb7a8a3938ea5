"""Results kept as they come, so that a run which is stopped need not compute them again."""

import contextlib
import json
import logging
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.runtime import hosts

_log = logging.getLogger(__name__)


class Journal(NamedTuple):
    """A line is `[key, result]`. A key is a hash of all that its result depends on.

    Of several processes the leader keeps the file, and reads it for all.
    """

    path: Path | None  # Without one, nothing is kept.

    @classmethod
    def beside(cls, output: Path | None) -> "Journal":
        return cls(output and output.with_name(f"{output.name}.journal"))

    @property
    def is_kept(self) -> bool:
        return bool(self.path and self.path.exists())

    def read(self, keys: Container[str] | None = None) -> dict[str, Any]:
        """The results under those keys, or all."""
        results = {}
        own = self.path if hosts.is_leader() else None
        stored = hosts.leaders_bytes(own.read_bytes() if own and own.exists() else b"")
        for line in stored.splitlines():
            with contextlib.suppress(TypeError, ValueError):  # Torn by a kill; it is made again.
                key, result = json.loads(line)
                if keys is None or key in keys:
                    results[key] = result
        if results:
            _log.info("Resuming: %d results are in %s.", len(results), self.path)
        return results

    def add(self, results: Mapping[str, Any]) -> None:
        if not self.path or not hosts.is_leader():
            return
        with self.path.open("a", encoding="utf-8") as lines:
            # A line begins with its break, so that it is whole after one that was torn.
            lines.writelines("\n" + json.dumps(item) for item in results.items())

    def remove(self) -> None:
        if self.path and hosts.is_leader():
            self.path.unlink(missing_ok=True)


NO_JOURNAL = Journal(None)
