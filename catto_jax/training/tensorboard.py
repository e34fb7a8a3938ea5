"""TensorBoard's file of events."""

import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

_SECONDS_BETWEEN_FLUSHES = 10


class Board:
    """Writes in the caller's thread.

    tensorboardX's `SummaryWriter` has a thread of its own, which a full disk ends. The caller then
    waits for ever on its queue.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._events, self._next_flush = EventsWriter(str(folder / "events")), 0.0

    def add_scalar(self, name: str, value: float, step: int) -> None:
        event = Event(wall_time=time.time(), step=step, summary=scalar(name, value))
        self._events.write_event(event)
        if time.monotonic() >= self._next_flush:
            self._events.flush()
            self._next_flush = time.monotonic() + _SECONDS_BETWEEN_FLUSHES

    def close(self) -> None:
        self._events.close()
