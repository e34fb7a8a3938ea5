"""Where each update's figures go: metrics.jsonl, TensorBoard, W&B and the progress bar."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from catto_jax.runtime import files, hosts
from catto_jax.runtime.progress import SECONDS_BETWEEN_LINES, bar
from catto_jax.training.folder import RunFolder
from catto_jax.training.recipe import Recipe
from catto_jax.training.tensorboard import Board
from catto_jax.training.wandb_run import WandbRun

Summaries = Mapping[str, Mapping[str, Any]]  # By held-out set.

_STEPS_BETWEEN_WARNINGS = 10

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_logs(
    folder: RunFolder | None, recipe: Recipe, start: int, earlier: Mapping[int, Summaries]
) -> Iterator["Logs"]:
    """For a run that goes on after the step `start`, with the `earlier` evaluations by step."""
    with contextlib.ExitStack() as held:
        with hosts.sharing_errors():
            if folder and hosts.is_leader():
                logs: Logs = FileLogs(folder, start, recipe)
            else:
                logs = Logs(start, recipe)
            held.callback(logs.close)
            tracker = None
            if recipe.settings.report_to == "wandb" and hosts.is_leader():
                tracker = WandbRun(folder, recipe.record.settings)
                held.push(lambda kind, *_: tracker.finish(failed=kind is not None))
        if tracker and not tracker.is_resumed:  # It has yet to see what came before.
            logs.tracker = tracker
            for line in folder.history(start) if folder else ():
                tracker.log(line["step"], _scalars("train", line))
        for step, summaries in earlier.items():
            logs.evaluation(step, summaries)
        logs.tracker = tracker
        yield logs


def _scalars(group: str, values: Mapping[str, Any]) -> dict[str, float]:
    numbers = (item for item in values.items() if isinstance(item[1], int | float))
    return {f"{group}/{name}": value for name, value in numbers if name != "step"}


class Logs:
    """Holds the updates' lines, shows the progress, and warns once of each symptom in them."""

    def __init__(self, start: int, recipe: Recipe) -> None:
        self._steps, self._monitor = recipe.settings.max_steps, recipe.schedule.monitor
        self.history: list[dict[str, Any]] = []
        self.tracker: WandbRun | None = None
        hidden = {} if hosts.is_leader() else {"disable": True}
        self._bar = bar("training", self._steps, start, "update", leave=True, **hidden)
        self._next_line, self._warned = 0.0, set[str]()

    def update(self, line: dict[str, Any]) -> None:
        self.history.append(line)
        self._plot(line["step"], _scalars("train", line))
        status = f"loss {line['loss']:.4f}, {line['pairs_per_second']:.2f} pairs/s, "
        status += f"{line['tokens_per_second']:,.0f} tokens/s, {line['padding']:.0%} padding"
        if line["utilisation"]:
            status += f", {line['utilisation']:.0%} utilisation"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if line["step"] % _STEPS_BETWEEN_WARNINGS == 0 or line["step"] == self._steps:
            self._warn()
        if time.monotonic() >= self._next_line:
            if self._bar.disable:
                _log.info("Update %d of %d: %s", line["step"], self._steps, status)
            self._upload()
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def evaluation(self, step: int, summaries: Summaries) -> None:
        for name, summary in summaries.items():
            self._plot(step, _scalars(f"eval/{name}", summary))

    def sync(self) -> None:
        """Called before a checkpoint, so that none is ever ahead of the lines on disk."""

    def close(self) -> None:
        self._bar.close()

    def _warn(self) -> None:
        for kind, warning in self._monitor.warnings(self.history).items():
            if kind not in self._warned and hosts.is_leader():
                _log.warning("%s", warning)
            self._warned.add(kind)

    def _plot(self, step: int, scalars: Mapping[str, float]) -> None:
        if self.tracker:
            self.tracker.log(step, scalars)

    def _upload(self) -> None:
        """Called now and then."""


class FileLogs(Logs):
    """Starts from the checkpoint's step, so an update that is made again is logged once.

    Files in a bucket cannot grow, so for such a run they grow here and are copied there.
    """

    def __init__(self, folder: RunFolder, start: int, recipe: Recipe) -> None:
        history = [line for line in folder.history(start) if line["step"] <= start]
        self._folder, self._scratch = folder, tempfile.TemporaryDirectory()
        self._here = RunFolder(self._scratch.name) if files.is_remote(folder.path) else folder
        files.write_jsonl(self._here.metrics, history)
        self._lines = self._here.metrics.open("a", encoding="utf-8")
        files.remove(folder.tensorboard)
        self._board = Board(self._here.tensorboard)
        super().__init__(start, recipe)
        self.history = history
        for line in history:
            self._plot(line["step"], _scalars("train", line))

    def update(self, line: dict[str, Any]) -> None:
        print(json.dumps(line), file=self._lines, flush=True)
        super().update(line)

    def _plot(self, step: int, scalars: Mapping[str, float]) -> None:
        super()._plot(step, scalars)
        for name, value in scalars.items():
            self._board.add_scalar(name, value, step)

    def sync(self) -> None:
        os.fsync(self._lines.fileno())
        self._upload()

    def close(self) -> None:
        super().close()
        self._board.close()
        self._lines.close()
        self._upload()
        self._scratch.cleanup()

    def _upload(self) -> None:
        if self._here is not self._folder:
            files.copy(self._here.path, self._folder.path)
