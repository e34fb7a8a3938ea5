"""A run's folder: what is where, and who may write to it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from catto_jax import __version__
from catto_jax.benchmarks import named_entries
from catto_jax.data.readers.slices import in_file_order
from catto_jax.options import TrainOptions, flagfile
from catto_jax.runtime import files, folders, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.checkpoints import saved_steps

# Version 1 had no `terms` and no `optimizer`, and version 2 no `programs` and no `sft_mean`.
FORMAT_VERSION = 3
# What runs were given by default until version 3. Such a run, or its sweep, goes on with these.
FORMER_DEFAULTS: dict[str, Any] = {"warmup_steps": 150, "sft_mean": "responses"}


def with_former_slices(options: TrainOptions) -> TrainOptions:
    """Until version 3, a slice of a ready-made set took its rows in their order."""
    sets = named_entries(options.eval_data).items()
    entries = tuple(f"{name}={in_file_order(source)}" for name, source in sets)
    train_data = in_file_order(options.train_data)
    return dataclasses.replace(options, train_data=train_data, eval_data=entries)


class Record(NamedTuple):
    """What decides a run's result: its resolved options, and signs of what they named."""

    options: TrainOptions
    fingerprints: Mapping[str, str | None]  # None for what the run does not use.
    terms: Mapping[str, list[float]] = {}  # The user's own, each by its values on made-up pairs.
    optimizer: Mapping[str, Any] | None = None  # Likewise, if it is not the flags' AdamW.
    programs: Mapping[str, Any] = {}  # Each of those terms again, as `probes.traced_form` gives it.
    verbatim_chats: bool = False  # As in an `Encoder`. So began the runs before version 3.


class RunFolder:
    def __init__(self, name: str) -> None:
        self.path = files.shared_path(name)
        self.checkpoints = self.path / "checkpoints"
        self.description = self.path / "base"  # The config and tokenizer, for exports.
        self.evaluations = self.path / "eval"
        self.flags = self.path / "flags.cfg"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.profile = self.path / "profile"
        self.report = self.path / "report.html"
        self.sets = self.path / "sets"  # The settings of held-out sets that have their own.
        self.tensorboard = self.path / "tensorboard"
        self.terms = self.path / "terms.py"
        self._record = self.path / "run.json"

    @property
    def saved_step(self) -> int:
        """The step of the latest checkpoint, or 0."""
        return max(saved_steps(self.checkpoints), default=0)

    def record(self) -> Record | None:
        """The run that has trained here, if any. A folder that holds something else is refused."""
        if not self.path.exists():
            return None
        stored = files.read_json(self._record) if self._record.exists() else {}
        if stored.get("format") != "catto run":
            if not folders.is_unused(self.path):
                raise UserError(
                    f"{self.path} holds something that is not a catto run, and was left as it is. "
                    "Name a run's folder, or a new or empty one to train in."
                )
            return None
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer catto_jax. Upgrade to open it.")
        if not self.saved_step and not (self.metrics.exists() and self.metrics.stat().st_size):
            return None
        options = FORMER_DEFAULTS | stored["options"]
        options["eval_data"] = tuple(options["eval_data"])
        options["term_weights"] = tuple(map(tuple, options.get("term_weights", ())))
        own = stored.get("terms", {}), stored.get("optimizer"), stored.get("programs", {})
        begun = TrainOptions(**options)
        is_former = stored["format_version"] < 3
        begun = with_former_slices(begun) if is_former else begun
        return Record(begun, stored["fingerprints"], *own, stored.get("verbatim_chats", is_former))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Record | None]:
        """Makes the folder ours and keeps other runs out. Yields the run that it holds."""
        with contextlib.ExitStack() as locks:
            hosts.on_leader(lambda: self._claim(locks))
            if not all(hosts.gather(self._record.exists())):
                raise UserError(
                    f"Not every host sees {self.path}. Give --output_dir a shared or gs:// path."
                )
            yield self.record()

    def _claim(self, locks: contextlib.ExitStack) -> None:
        self.record()
        locks.enter_context(folders.locked(self.path))
        if not self._record.exists():
            self._write_record()

    def write(self, record: Record) -> None:
        self._write_record(**record._asdict() | {"options": dataclasses.asdict(record.options)})
        files.write_text(self.flags, flagfile.render(record.options))

    def history(self, steps: int) -> list[dict[str, Any]]:
        """The lines of the first `steps` updates. Later ones may be torn, and are not read."""
        lines = files.read_text(self.metrics).splitlines()[:steps] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            raise UserError(
                f"{self.metrics} is damaged. Restore it, or move it away to go on without."
            ) from None

    def _write_record(self, **run: object) -> None:
        header = {"format": "catto run", "format_version": FORMAT_VERSION, "catto_jax": __version__}
        files.write_json(self._record, header | run)
