"""Values by key: in a folder, here or in a bucket."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from catto_jax.runtime import files, hosts
from catto_jax.runtime.progress import progress
from catto_jax.store import entries
from catto_jax.store.keys import key_of

_SUFFIX = ".entry"
_AT_A_TIME = 256

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)


class Store:
    """Finished work. A value is JSON other than None, or a dict of NumPy arrays.

    An entry that is damaged, half-written or under another's key counts as absent. Of several
    processes, all make the same calls: the leader reads for all, and it alone writes.
    The `folder` is made when the first entry is written. Without one, nothing is kept.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = files.shared_path(str(folder)) if folder else None
        self._journal = self.folder and self.folder / "results.journal"
        self._scope = ""  # The names that lead from the first store to this one.
        self._is_shared = True

    @classmethod
    def beside(cls, output: Path | None) -> "Store":
        """For the work that goes into one file. Its journal is `OUTPUT.journal`."""
        store = cls(output and f"{output}.store")
        store._journal = output and Path(f"{output}.journal")
        return store

    def __truediv__(self, name: str) -> "Store":
        """A store within this one: the folder `NAME`, and the journal `NAME.journal`."""
        inner = copy.copy(self)
        inner._scope = f"{self._scope}/{name}"
        if self.folder:
            inner.folder, inner._journal = self.folder / name, self.folder / f"{name}.journal"
        return inner

    def unshared(self) -> "Store":
        """The same entries, which this process reads and writes without the others."""
        alone = copy.copy(self)
        alone._is_shared = False
        return alone

    @property
    def keeps(self) -> bool:
        """If not, a caller can spare the cost of a key, such as hashing a model's weights."""
        return self.folder is not None

    def cached(self, key: str, compute: Callable[[], _Value]) -> _Value:
        """A new value comes back as a stored one would: a tuple as a list, for example."""
        value = self.get(key)
        if value is None:
            self.put(key, value := compute())
            if not entries.holds_arrays(value):
                value = entries.decode(entries.encode(value))
        return value  # type: ignore[no-any-return]

    def each(
        self,
        how: object,
        items: Sequence[_Item],
        compute: Callable[[Sequence[_Item]], Sequence[Any]],
        title: str,
    ) -> list[Any]:
        """A JSON value for each item. Those that are new are computed and kept, some at a time."""
        shared = key_of(how) if self.keeps else ""
        keys = [key_of(shared, item) if self.keeps else str(i) for i, item in enumerate(items)]
        values = self.get_many(keys)
        new = [*{key: x for key, x in zip(keys, items, strict=True) if key not in values}.items()]
        size = _AT_A_TIME if self.keeps else max(len(new), 1)
        with progress(title, len(values) + len(new), len(values)) as advance:
            for start in range(0, len(new), size):
                own_keys, own = zip(*new[start : start + size], strict=True)
                self.put_many(found := dict(zip(own_keys, compute(own), strict=True)))
                values |= found
                advance(len(own))
        return [values[key] for key in keys]

    def get(self, key: str) -> Any:
        """None if there is no sound entry."""
        return self.get_many([key]).get(key)

    def has_file(self, key: str) -> bool:
        """Whether one was `put` there. It is not read, so `get` may yet find it damaged."""
        return any(path.exists() for path in self._files({key}))

    def get_many(self, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """The sound entries under those keys, or all."""
        wanted = None if keys is None else set(keys)
        if not (self.folder and self._is_shared and jax.process_count() > 1):
            return self._read(wanted)
        values = self._read(wanted) if hosts.is_leader() else {}
        packed = {key: np.frombuffer(entries.encode(x), np.uint8) for key, x in values.items()}
        packed = entries.decode(hosts.leaders_bytes(entries.encode(packed)))
        return {key: entries.decode(data.tobytes()) for key, data in packed.items()}

    def put(self, key: str, value: Any) -> None:
        """In a file of its own, which appears whole and takes the place of any before it."""
        if self.folder and self._may_write:
            content = entries.as_file(self._scope, key, value)
            files.write_bytes(self.folder / f"{key}{_SUFFIX}", content)

    def put_many(self, values: Mapping[str, Any]) -> None:
        """For many small results, as they come. JSON values are appended to the journal."""
        journal, lines = self._journal, []
        for key, value in values.items():
            if journal and not files.is_remote(journal) and not entries.holds_arrays(value):
                lines.append(entries.as_line(self._scope, key, value))
            else:  # A bucket's files cannot grow.
                self.put(key, value)
        if journal and lines and self._may_write:
            files.make_folder(journal.parent)
            with journal.open("a", encoding="utf-8") as stream:
                stream.write("".join(lines))

    def clear(self) -> None:
        """Deletes its entries. Other files in its folder stay, as do the stores within it."""
        if self._journal and self._may_write:
            for path in (self._journal, *self._files(None)):
                files.remove(path)

    @property
    def _may_write(self) -> bool:
        return not self._is_shared or hosts.is_leader()

    def _read(self, keys: set[str] | None) -> dict[str, Any]:
        values = {}
        if self._journal and self._journal.exists():
            values = entries.from_lines(self._scope, keys, self._journal.read_bytes())
        if values:
            _log.info("Resuming: %d results are in %s.", len(values), self._journal)
        for path in self._files(keys):
            try:
                values[path.stem] = entries.from_file(self._scope, path.stem, path.read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                continue
            except ValueError:
                _log.warning("%s is damaged. Its values are computed again.", path)
                files.remove(path)
        return values

    def _files(self, keys: set[str] | None) -> list[Path]:
        """Those that may hold the keys. One listing is cheaper than looking for many."""
        if not self.folder:
            return []
        if keys is not None and len(keys) == 1:
            return [self.folder / f"{key}{_SUFFIX}" for key in keys]
        listed = sorted(self.folder.glob(f"*{_SUFFIX}"), key=str)
        return [path for path in listed if keys is None or path.stem in keys]


NO_STORE = Store()
