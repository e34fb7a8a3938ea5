"""Where each update's figures go: metrics.jsonl, TensorBoard and the progress bar."""

import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from catto_jax import files
from catto_jax.errors import UserError
from catto_jax.training.folder import RunFolder

_SECONDS_BETWEEN_LINES = 30  # In a log file, where a progress bar would be noise.

_log = logging.getLogger(__name__)


def read_history(path: Path, steps: int) -> list[dict[str, Any]]:
    """The lines of the first `steps` updates. Later ones may be torn, and are not read."""
    lines = files.read_text(path).splitlines()[:steps] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError:
        raise UserError(
            f"{path} is damaged. Restore it, or move it away to go on without."
        ) from None


class Logs:
    """Starts from the checkpoint's step, so an update that is made again is logged once."""

    def __init__(self, folder: RunFolder, start: int, max_steps: int) -> None:
        self.history = [
            line for line in read_history(folder.metrics, start) if line["step"] <= start
        ]
        files.write_jsonl(folder.metrics, self.history)
        self._lines = folder.metrics.open("a", encoding="utf-8")
        files.remove(folder.tensorboard)
        self._board = SummaryWriter(str(folder.tensorboard), flush_secs=10)
        for line in self.history:
            self._scalars("train", line["step"], line)
        self._bar = tqdm(
            desc="training", unit="update", initial=start, total=max_steps, disable=None
        )
        self._max_steps, self._next_line = max_steps, 0.0

    def update(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        print(json.dumps(line), file=self._lines, flush=True)
        self._scalars("train", line["step"], line)
        status = f"loss {line['loss']:.4f}, {line['pairs_per_second']:.2f} pairs/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() >= self._next_line:
            _log.info("Update %d of %d: %s", line["step"], self._max_steps, status)
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def evaluation(self, step: int, summaries: Mapping[str, Mapping[str, Any]]) -> None:
        for name, summary in summaries.items():
            self._scalars(f"eval/{name}", step, summary)

    def _scalars(self, group: str, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(f"{group}/{name}", value, step)

    def sync(self) -> None:
        """Called before a checkpoint, so that none is ever ahead of the lines on disk."""
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._bar.close()
        self._board.close()
        self._lines.close()
