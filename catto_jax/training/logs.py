"""Where each update's figures go: metrics.jsonl, TensorBoard and the progress bar."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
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
    """Starts from the checkpoint's step, so an update that is made again is logged once.

    Files in a bucket cannot grow, so for such a run they grow here and are copied there.
    """

    def __init__(self, folder: RunFolder, start: int, max_steps: int) -> None:
        history = [line for line in read_history(folder.metrics, start) if line["step"] <= start]
        self._folder, self._scratch = folder, tempfile.TemporaryDirectory()
        self._here = RunFolder(self._scratch.name) if files.is_remote(folder.path) else folder
        files.write_jsonl(self._here.metrics, history)
        self._lines = self._here.metrics.open("a", encoding="utf-8")
        files.remove(folder.tensorboard)
        self._board = SummaryWriter(str(self._here.tensorboard), flush_secs=10)
        for line in history:
            self._scalars("train", line["step"], line)
        self._bar = tqdm(
            desc="training", unit="update", initial=start, total=max_steps, disable=None
        )
        self._max_steps, self._next_line = max_steps, 0.0

    def update(self, line: dict[str, Any]) -> None:
        print(json.dumps(line), file=self._lines, flush=True)
        self._scalars("train", line["step"], line)
        status = f"loss {line['loss']:.4f}, {line['pairs_per_second']:.2f} pairs/s, "
        status += f"{line['tokens_per_second']:,.0f} tokens/s, {line['padding']:.0%} padding"
        if line["utilisation"]:
            status += f", {line['utilisation']:.0%} utilisation"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if time.monotonic() >= self._next_line:
            if self._bar.disable:
                _log.info("Update %d of %d: %s", line["step"], self._max_steps, status)
            self._upload()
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
        self._upload()

    def close(self) -> None:
        self._bar.close()
        self._board.close()
        self._lines.close()
        self._upload()
        self._scratch.cleanup()

    def _upload(self) -> None:
        if self._here is not self._folder:
            files.copy(self._here.path, self._folder.path)


class NoLogs(Logs):
    """For the processes that do not lead."""

    def _nothing(self, *args: Any) -> None:
        pass

    __init__ = update = evaluation = sync = close = _nothing  # type: ignore[assignment]
