"""Options from the keywords of a Python call."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from catto_jax.options.base import Options, flag_fields, nearest
from catto_jax.options.flagfile import join_lists
from catto_jax.runtime.errors import BadKeyword

T = TypeVar("T", bound=Options)

_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
}


def from_keywords(kind: type[T], keywords: Mapping[str, Any], also: Iterable[str] = ()) -> T:
    """A keyword has the name, default and meaning of the flag. None stands for the default.

    Args:
        kind: The options to make.
        keywords: What the caller gave.
        also: The function's other parameters, which a misspelt keyword may have meant.
    """
    fields, settings = {field.name: field for field in flag_fields(kind)}, {}
    for name, value in keywords.items():
        if name not in fields:
            near = nearest(name, [*fields, *also])
            hint = f"Did you mean {near!r}?" if near else "The command's --help lists the names."
            raise BadKeyword(f"Unknown keyword {name!r}. {hint}")
        if value is None:
            continue
        if isinstance(fields[name].default, tuple):
            several = isinstance(value, Iterable) and not isinstance(value, str)
            settings[name] = join_lists([*map(str, value if several else [value])], False)
            continue
        if name == "columns" and isinstance(value, Mapping):
            value = ",".join(f"{ours}={_column_names(theirs)}" for ours, theirs in value.items())
        plain = _as(type(fields[name].default), name, value)
        settings[name] = plain.lower() if fields[name].metadata["one_of"] else plain
    return kind(**settings)


def _column_names(theirs: object) -> str:
    names = [*map(str, theirs if isinstance(theirs, list | tuple) else [theirs])]
    if any(set(name) & set(",+") for name in names):
        raise BadKeyword(f"columns cannot name {theirs!r:.80}. Rename it without a comma or a +.")
    return "+".join(names)


def _as(kind: type, name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted, wanted = _KINDS[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise BadKeyword(f"{name}={value!r:.80} is not allowed: it must be {wanted}, as its flag.")
    return kind(value)
