"""What `eval_data` holds: evaluation sets by name, none of them read yet."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.data.readers.storage import Data, Source, absolute, as_source
from catto_jax.runtime import files
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Converted, PathName, split_list

_NAME = r"\w[\w.-]*"  # It names a folder.

# A source, a flag file's name, or a mapping of `data` and other settings.
Definition = Source | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class NamedSet:
    name: str
    definition: Definition

    def __str__(self) -> str:
        """As a record names it, from any folder."""
        data = self.definition["data"] if isinstance(self.definition, Mapping) else self.definition
        return f"{self.name}={absolute(data)}"


Sets = Converted[
    Data | Mapping[str, Any] | Iterable[PathName | NamedSet] | None, tuple[NamedSet, ...]
]


def as_sets(given: Any, name: str) -> tuple[NamedSet, ...]:
    """From one set, a dict of them by name, or entries such as `NAME=SOURCE`."""
    if isinstance(given, Mapping):
        return tuple(
            NamedSet(_checked(k), _definition(f"{name}[{k!r}]", v)) for k, v in given.items()
        )
    if isinstance(given, str | os.PathLike):
        given = split_list([given]) if isinstance(given, str) else [given]
    if isinstance(given, list | tuple | Iterator):
        given = [*given]
        if all(isinstance(each, NamedSet) for each in given):
            if len(by_name := {each.name: each for each in given}) < len(given):
                _named_entries([*map(str, given)])  # Refuses two of one name that differ.
            return tuple(by_name.values())
        if all(isinstance(each, str | os.PathLike) for each in given):
            return tuple(
                NamedSet(*each) for each in _named_entries([*map(os.fspath, given)]).items()
            )
    return (NamedSet("eval", as_source(given, name)),)


def _named_entries(entries: Sequence[str]) -> dict[str, str]:
    """`eval_data` by name. A set that is given no name takes its file's."""
    named: dict[str, str] = {}
    for entry in entries:
        if match := re.fullmatch(rf"({_NAME})\s*=\s*(.+)", entry):
            name, source = match.groups()
        else:
            address = Address.of(entry)
            stem = re.sub(r"[^\w-]+", "_", Path(address.place).stem)
            name, source = address.ready_made or stem or "eval", entry
        if not _same_place(named.setdefault(name, source), source):
            raise UserError(
                f"`eval_data` has two sets called {name!r}. Write NAME=SOURCE for each."
            )
    return named


def _checked(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UserError(
            f"A held-out set cannot be called {name!r:.80}. Use letters, digits, _ and -."
        )
    return name


def _definition(title: str, given: Any) -> Definition:
    """A mapping holds settings if it has `data`, unless that is one of several columns."""
    if not isinstance(given, Mapping) or "data" not in given:
        return as_source(given, title)
    lengths = {
        len(x) if hasattr(x, "__len__") and not isinstance(x, str) else -1 for x in given.values()
    }
    if len(given) > 1 and len(lengths) == 1 and -1 not in lengths:
        return as_source(given, title)
    shots = (
        {"shot_data": as_source(own, "shot_data")}
        if isinstance(own := given.get("shot_data"), Iterator)
        else {}
    )
    return {**given, "data": as_source(given["data"], title), **shots}


def _same_place(a: str, b: str) -> bool:
    return files.local_path(a).resolve() == files.local_path(b).resolve()
