"""Where each update's figures go: metrics.jsonl, TensorBoard, W&B and the progress bar."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from catto_jax.runtime import files, hosts
from catto_jax.runtime.progress import SECONDS_BETWEEN_LINES, bar
from catto_jax.training.folder import RunFolder
from catto_jax.training.recipe import Recipe
from catto_jax.training.wandb_run import WandbRun

Summaries = Mapping[str, Mapping[str, Any]]  # By held-out set.

_STEPS_BETWEEN_WARNINGS = 10

_log = logging.getLogger(__name__)


class Logs:
    """Holds the updates' lines, shows the progress, and warns once of each symptom in them.

    It starts from the checkpoint's step, `start`, so an update that is made again is logged once.
    `earlier` are the evaluations by step until then. What it opens is closed with `held`.
    """

    def __init__(
        self,
        recipe: Recipe,
        start: int,
        earlier: Mapping[int, Summaries],
        held: contextlib.ExitStack,
    ) -> None:
        self._steps, self._monitor = recipe.settings.max_steps, recipe.schedule.monitor
        self._next_line, self._warned = 0.0, set[str]()
        self.history: list[dict[str, Any]] = []
        self._files: _Files | None = None
        hidden, tracker = {} if hosts.is_leader() else {"disable": True}, None
        with hosts.sharing_errors():
            if recipe.folder and hosts.is_leader():
                self.history = [x for x in recipe.folder.history(start) if x["step"] <= start]
                self._files = _Files(recipe.folder, self.history)
                held.callback(self._files.close)
            self._bar = bar("training", self._steps, start, "update", leave=True, **hidden)
            held.callback(self._bar.close)
            if recipe.settings.report_to == "wandb" and hosts.is_leader():
                tracker = WandbRun(recipe.folder, recipe.record.settings)
                held.push(lambda kind, *_: tracker.finish(failed=kind is not None))
        # A resumed one has seen what came before.
        self._tracker = tracker if tracker and not tracker.is_resumed else None
        for line in self.history:
            self._plot(line["step"], "train", line)
        for step in sorted(earlier):
            self.evaluation(step, earlier[step])
        self._tracker = tracker

    def update(self, line: dict[str, Any]) -> None:
        if self._files:
            print(json.dumps(line), file=self._files.lines, flush=True)
        self.history.append(line)
        self._plot(line["step"], "train", line)
        status = f"loss {line['loss']:.4f}, {line['pairs_per_second']:.2f} pairs/s, "
        status += f"{line['tokens_per_second']:,.0f} tokens/s, {line['padding']:.0%} padding"
        if line["utilisation"]:
            status += f", {line['utilisation']:.0%} utilisation"
        if "ref_confidence" in line:
            status += f", confidence {line['confidence'] - line['ref_confidence']:+.3f}"
        if "experts/busiest" in line:
            status += f", busiest expert {line['experts/busiest']:.1f}× the mean"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if line["step"] % _STEPS_BETWEEN_WARNINGS == 0 or line["step"] == self._steps:
            self._warn()
        if time.monotonic() >= self._next_line:
            if self._bar.disable:
                _log.info("Update %d of %d: %s", line["step"], self._steps, status)
            if self._files:
                self._files.upload()
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def evaluation(self, step: int, summaries: Summaries) -> None:
        for name, summary in summaries.items():
            self._plot(step, f"eval/{name}", summary)

    def sync(self) -> None:
        """Called before a checkpoint, so that none is ever ahead of the lines on disk."""
        if self._files:
            os.fsync(self._files.lines.fileno())
            self._files.upload()

    def _warn(self) -> None:
        for kind, warning in self._monitor.warnings(self.history).items():
            if kind not in self._warned and hosts.is_leader():
                _log.warning("%s", warning)
            self._warned.add(kind)

    def _plot(self, step: int, group: str, values: Mapping[str, Any]) -> None:
        numbers = (item for item in values.items() if isinstance(item[1], int | float))
        scalars = {f"{group}/{name}": value for name, value in numbers if name != "step"}
        if self._tracker:
            self._tracker.log(step, scalars)
        if self._files:
            self._files.log(step, scalars)


class _Files:
    """Files in a bucket cannot grow, so for such a run they grow here and are copied there."""

    def __init__(self, folder: RunFolder, history: list[dict[str, Any]]) -> None:
        self._folder, self._scratch = folder, tempfile.TemporaryDirectory()
        self._here = RunFolder(self._scratch.name) if files.is_remote(folder.path) else folder
        files.write_jsonl(self._here.metrics, history)
        self.lines = self._here.metrics.open("a", encoding="utf-8")
        files.remove(folder.tensorboard)
        self._here.tensorboard.mkdir(parents=True, exist_ok=True)
        # It writes in this thread. tensorboardX's `SummaryWriter` has a thread of its own, which a
        # full disk ends. The caller then waits for ever on its queue.
        self._events = EventsWriter(str(self._here.tensorboard / "events"))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            event = Event(wall_time=time.time(), step=step, summary=scalar(name, value))
            self._events.write_event(event)
        self._events.flush()

    def upload(self) -> None:
        if self._here is not self._folder:
            files.copy(self._here.path, self._folder.path)

    def close(self) -> None:
        self._events.close()
        self.lines.close()
        self.upload()
        self._scratch.cleanup()
