"""A run's folder: what is where, and who may write to it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from catto_jax import __version__
from catto_jax.data.readers.slices import in_file_order
from catto_jax.data.readers.storage import absolute
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.set_names import NamedSet
from catto_jax.models.weights import save_description
from catto_jax.runtime import files, flag_files, folders, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import declared
from catto_jax.training.checkpoints import saved_steps
from catto_jax.training.settings import TrainSettings

# Version 1 had no `terms` and no `optimizer`, and version 2 no `programs` and no `sft_mean`. Until
# version 4 the weights of the user's terms were a list, `term_weights`, and their settings absent.
# Until version 5 no run had a temperature, which an older reader would leave out of an export.
FORMAT_VERSION = 5
# What runs were given by default until version 3. Such a run, or its sweep, goes on with these.
FORMER_DEFAULTS: dict[str, Any] = {"warmup_steps": 150, "sft_mean": "responses"}
# Until version 4 a run also kept these, which belong to a launch.
OF_A_LAUNCH = {
    "detect_cluster",
    "coordinator_address",
    "num_processes",
    "process_id",
    "peer_timeout",
}


def with_former_slices(settings: TrainSettings) -> TrainSettings:
    """Until version 3, a slice of a ready-made set took its rows in their order."""

    def former(source: Any) -> Any:
        return in_file_order(source) if isinstance(source, str) else source

    sets = [NamedSet(each.name, former(each.definition)) for each in settings.eval_data]
    return dataclasses.replace(settings, train_data=former(settings.train_data), eval_data=sets)


def by_name(settings: TrainSettings) -> TrainSettings:
    """As a run keeps them: models, rows and files by names that work from any folder."""
    values = settings.recorded()
    for name in ("model", "tokenizer", "reference_model", "terms", "train_data"):
        values[name] = str(absolute(settings.train_data if name == "train_data" else values[name]))
    for name in filter(values.get, ("output_dir", "cache_dir")):
        values[name] = str(files.shared_path(values[name]).absolute())
    return _as_settings(values)


def _as_settings(values: Mapping[str, Any]) -> TrainSettings:
    own = {name: value for name, value in values.items() if name in declared(TrainSettings)}
    of_terms = {name: value for name, value in values.items() if name not in {*own, *OF_A_LAUNCH}}
    of_terms |= {f"{name}_weight": weight for name, weight in of_terms.pop("term_weights", ())}
    return TrainSettings(**own, term_settings=of_terms)


class Record(NamedTuple):
    """What decides a run's result: its settings `by_name`, and signs of what they named."""

    settings: TrainSettings
    fingerprints: Mapping[str, str | None]  # None for what the run does not use.
    terms: Mapping[str, list[float]] = {}  # The user's own, each by its values on made-up pairs.
    optimizer: Mapping[str, Any] | None = None  # Likewise, if it is not the built-in AdamW.
    programs: Mapping[str, Any] = {}  # Those terms again, as `programs.traced_form` gives them.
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
        self.probe = self.path / "probe.json"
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
        own = stored.get("terms", {}), stored.get("optimizer"), stored.get("programs", {})
        begun = _as_settings(FORMER_DEFAULTS | stored["options"])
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
                    f"Not every host sees {self.path}. Give `output_dir` a shared or gs:// path."
                )
            yield self.record()

    def _claim(self, locks: contextlib.ExitStack) -> None:
        self.record()
        locks.enter_context(folders.locked(self.path))
        if not self._record.exists():
            self._write_record()

    def describe(self, model: LanguageModel) -> None:
        with files.staged(self.description) as scratch:
            save_description(model.source, model.encoder.tokenizer, scratch)

    def write(self, record: Record) -> None:
        signs = {name: value for name, value in record._asdict().items() if name != "settings"}
        self._write_record(options=record.settings.recorded(), **signs)
        files.write_text(self.flags, flag_files.render(record.settings))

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
