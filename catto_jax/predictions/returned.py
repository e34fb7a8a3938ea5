"""What `score` and `generate` return."""

from collections.abc import Iterable
from typing import Any

Line = dict[str, Any]


class Lines(list[Line]):
    """A dict for each input row, as the command writes them. `summary` is what it prints."""

    def __init__(self, lines: Iterable[Line] = (), summary: dict[str, Any] | None = None) -> None:
        super().__init__(lines)
        self.summary = summary or {}
