"""A run's folder: what is where, who may write to it, and whether a command may resume it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from catto_jax import __version__
from catto_jax.options import TrainOptions, flagfile
from catto_jax.runtime import files, folders, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.checkpoints import saved_steps
from catto_jax.training.schedule import learning_rate, objective_at

FORMAT_VERSION = 1

CONTENTS = {
    "model": ("the starting model", ("model",)),
    "reference": ("the reference model", ("reference_model",)),
    "tokens": (
        "the training data, as tokens",
        (
            "train_data",
            "max_length",
            "tokenizer",
            "columns",
            "choices",
            "question_template",
            "answer_by",
            "as_chat",
        ),
    ),
}


class Record(NamedTuple):
    """What decides a run's result: its resolved options, and hashes of what they named."""

    options: TrainOptions
    fingerprints: Mapping[str, str]  # By the keys of CONTENTS.


class RunFolder:
    def __init__(self, name: str) -> None:
        self.path = files.shared_path(name)
        self.checkpoints = self.path / "checkpoints"
        self.description = self.path / "base"  # The config and tokenizer, for exports.
        self.evaluations = self.path / "eval"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.profile = self.path / "profile"
        self.rcft = self.path / "rcft"  # Each round's accuracies by bin.
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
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
        options = stored["options"] | {"eval_data": tuple(stored["options"]["eval_data"])}
        return Record(TrainOptions(**options), stored["fingerprints"])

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
        self._write_record(
            options=dataclasses.asdict(record.options), fingerprints=record.fingerprints
        )
        files.write_text(self.path / "flags.cfg", flagfile.render(record.options))

    def check_flags(self, old: TrainOptions, new: TrainOptions) -> None:
        """The part of `check_resume` that needs neither tokens nor weights."""
        fixed = [f.name for f in dataclasses.fields(old) if not f.metadata["may_change"]]
        self._refuse([_change(old, new, name) for name in fixed])

    def check_resume(self, old: Record, new: Record) -> None:
        """Refuses unless the updates already made are those that the new command would make."""
        self.check_flags(old.options, new.options)
        differences = []
        for key, (what, names) in CONTENTS.items():
            if old.fingerprints[key] != new.fingerprints[key]:
                changes = "; ".join(
                    filter(None, (_change(old.options, new.options, n) for n in names))
                )
                differences.append(
                    f"{what} ({changes or f'the content behind --{names[0]} changed'})"
                )
        done = self.saved_step
        if new.options.max_steps < done or any(
            at(old.options, step) != at(new.options, step)
            for step in range(1, done + 1)
            for at in (learning_rate, objective_at)
        ):
            change = _change(old.options, new.options, "max_steps")
            differences.append(f"the schedule of the {done} updates already made ({change})")
        self._refuse(differences)

    def _refuse(self, differences: list[str]) -> None:
        if any(differences):
            raise UserError(
                f"{self.path} holds a run that differs: {'; '.join(filter(None, differences))}. "
                f"To resume it use --flagfile={self.path / 'flags.cfg'} with its original files; "
                "for a new run name another --output_dir."
            )

    def _write_record(self, **run: object) -> None:
        header = {"format": "catto run", "format_version": FORMAT_VERSION, "catto_jax": __version__}
        files.write_json(self._record, header | run)


def _change(old: TrainOptions, new: TrainOptions, name: str) -> str:
    before, after = getattr(old, name), getattr(new, name)
    return "" if before == after else f"--{name} was {before!r} and is now {after!r}"
