"""How a source of data is spelled: `@SET:PLACE[SLICE]`, of which any part may be left out."""

import re
from pathlib import Path
from typing import NamedTuple

_READY_MADE = re.compile(r"@([\w-]+)(?::(.*))?", re.DOTALL)
_MOST_SLICES = 8


class Address(NamedTuple):
    ready_made: str  # The name of a ready-made set.
    place: str  # A file, a folder or a Hub data set, with its split.
    slices: tuple[str, ...]  # What each pair of brackets holds.

    @classmethod
    def of(cls, source: str) -> "Address":
        """A file that is really called so is taken as it is."""
        slices: tuple[str, ...] = ()
        while source.endswith("]") and len(slices) < _MOST_SLICES and not _exists(source):
            before, _, inside = source[:-1].rpartition("[")
            if not before or "/" in inside:
                break
            source, slices = before, (inside.strip(), *slices)
        if (named := _READY_MADE.fullmatch(source)) and not _exists(source):
            return cls(named[1].lower().replace("-", "_"), named[2] or "", slices)
        return cls("", source, slices)

    def __str__(self) -> str:
        parts = [f"@{self.ready_made}" if self.ready_made else "", self.place]
        return ":".join(filter(None, parts)) + "".join(f"[{each}]" for each in self.slices)

    @property
    def whole(self) -> "Address":
        return self._replace(slices=())

    def local(self) -> tuple[Path, str] | None:
        """The file or folder and the split that `place` names, unless it is not on this machine."""
        if _exists(self.place):
            return Path(self.place).expanduser(), ""
        name, _, split = self.place.rpartition(":")
        return (Path(name).expanduser(), split) if _exists(name) else None

    def absolute(self) -> "Address":
        """One that works from any folder. A Hub name stays as it is."""
        if not self.local():
            return self
        return self._replace(place=str(Path(self.place).expanduser().absolute()))


def _exists(name: str) -> bool:
    return bool(name) and Path(name).expanduser().exists()
