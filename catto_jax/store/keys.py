"""Keys made from content."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np

from catto_jax.runtime import hosts


def key_of(*parts: object) -> str:
    """Equal content gives equal keys, in every process and on every machine.

    A part is a JSON value, an array, bytes, a set, a dataclass, or something with a `content_key`,
    as a model has; or any nest of those. A dataclass counts by the fields that `==` compares.

    A path or a function is refused, since its name says nothing of what it holds or does: give the
    file's rows, or the function's traced program.
    """
    text = json.dumps(parts, sort_keys=True, default=_content)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _content(part: Any) -> object:
    if hasattr(type(part), "content_key"):
        return part.content_key
    if isinstance(part, np.generic):
        return part.item()
    if isinstance(part, np.ndarray | jax.Array) and part.dtype != object:
        array = hosts.to_numpy(part) if isinstance(part, jax.Array) else part
        return str(array.dtype), array.shape, array.tobytes()
    if isinstance(part, bytes):
        return hashlib.sha256(part).hexdigest()
    if isinstance(part, set | frozenset):
        return sorted(map(key_of, part))
    if dataclasses.is_dataclass(part):
        compared = (field.name for field in dataclasses.fields(part) if field.compare)
        return type(part).__name__, {name: getattr(part, name) for name in compared}
    raise TypeError(f"A {type(part).__name__} has no content that a key could be made from.")
