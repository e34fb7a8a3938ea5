"""The processes of one run. With a single process, each function here is trivial.

All processes must call these functions in the same order. Process 0 leads: it alone writes.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from catto_jax.runtime.errors import Busy, UserError

_LOST = re.compile("gloo|nccl|coordination.?service|barrier", re.IGNORECASE)
_maximum = jax.jit(jax.numpy.max)
_PIECE = 2**22  # Bytes that the leader sends at a time.


class SharedError(UserError):
    """An error that every process knows of."""


class SharedBusy(SharedError, Busy):
    """Still `Busy`, so that a sweep does not take another's run for a failed one."""


def is_leader() -> bool:
    return jax.process_index() == 0


def means_lost(error: Exception) -> bool:
    """Whether a library's error comes from a process that no longer answers."""
    return jax.process_count() > 1 and bool(_LOST.search(str(error)))


@contextlib.contextmanager
def sharing_errors() -> Iterator[None]:
    """A mistake that one process meets in the block stops all of them, with its message.

    In the block, processes may exchange values only through this module.
    """
    try:
        yield
    except (UserError, OSError) as error:
        if jax.process_count() == 1 or isinstance(error, SharedError):
            raise
        gather_bytes(str(error).encode(errors="replace"), failed=error)
    gather_bytes(b"")


def on_leader(action: Callable[[], Any]) -> Any:
    """The leader acts, and every process gets the result, which must suit JSON."""
    if jax.process_count() == 1:
        return action()
    with sharing_errors():
        return gather(action() if is_leader() else None)[0]


@contextlib.contextmanager
def held_by_leader(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """Only the leader enters the context, such as a folder's lock. Its refusal stops all."""
    with contextlib.ExitStack() as held:
        on_leader(lambda: bool(held.enter_context(context)))
        yield


def require_alike(values: Mapping[str, Any]) -> None:
    first, *others = gather(values)
    for number, theirs in enumerate(others, 1):
        for name in (name for name in first if first[name] != theirs.get(name)):
            raise SharedError(
                f"{name} is {first[name]!r} in process 0 but {theirs.get(name)!r} in process "
                f"{number}. Give every process the same settings and files."
            )


def gather(value: Any) -> list[Any]:
    """Each process's value, which must suit JSON."""
    return list(map(json.loads, gather_bytes(json.dumps(value).encode())))


def gather_bytes(data: bytes, failed: Exception | None = None) -> list[bytes]:
    if jax.process_count() == 1:
        return [data]
    header = np.array([len(data), failed is not None, isinstance(failed, Busy)], np.int32)
    lengths, failures, busy = multihost_utils.process_allgather(header).T
    size = max(4096, 2 ** int(lengths.max()).bit_length())  # Few sizes, so few compiles.
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(size), np.uint8))
    parts = [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
    if failures.any():
        where = "" if failures.all() else f"In process {failures.argmax()}: "
        raise (SharedBusy if busy.any() else SharedError)(where + parts[failures.argmax()].decode())
    return parts


def leaders_bytes(data: bytes) -> bytes:
    """The leader's `data`. A device holds one piece of it at a time, however many take part."""
    if jax.process_count() == 1:
        return data
    length, received = gather(len(data))[0], bytearray()
    for start in range(0, length, _PIECE):
        piece = np.frombuffer(data[start : start + _PIECE].ljust(_PIECE), np.int32)
        received += multihost_utils.broadcast_one_to_all(piece).tobytes()
    return bytes(received[:length])


def anyone(is_true: bool) -> bool:
    return bool(largest(is_true)())


def largest(number: int) -> Callable[[], int]:
    """Of each process's number. Only the function that it returns waits for the devices."""
    if jax.process_count() == 1:
        return lambda: number
    layout = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P("all"))
    own = np.full(jax.local_device_count(), number, np.int32)
    found = _maximum(jax.make_array_from_process_local_data(layout, own))
    return lambda: int(found)


def to_numpy(array: jax.Array) -> np.ndarray:
    """The whole of an array, though other processes hold parts of it.

    In row-major order, whatever the device's layout: safetensors writes memory as it lies.
    """
    if not (array.is_fully_addressable or array.is_fully_replicated):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, order="C")
