"""`sweep`: all runs are checked first, and one that fails does not stop the rest."""

import contextlib
import dataclasses
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from catto_jax.experiments.failures import reason_of
from catto_jax.experiments.sweep import earlier, outcomes
from catto_jax.experiments.sweep.checks import Checked, check
from catto_jax.experiments.sweep.grid import GridRun, runs_of
from catto_jax.experiments.sweep.outcomes import Outcome
from catto_jax.experiments.sweep.results import Results
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.settings import ModelSettings
from catto_jax.reports.comparison import Comparison
from catto_jax.runtime import files, flag_files, folders, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import bar
from catto_jax.runtime.settings import takes
from catto_jax.training.folder import RunFolder
from catto_jax.training.run import run_training
from catto_jax.training.settings import TrainSettings

_SECONDS_BETWEEN_TABLES = 60

_log = logging.getLogger(__name__)


@takes(SweepSettings)
def sweep(settings: SweepSettings) -> Comparison:
    """Trains a run for each combination in `grid`, and compares them on the sets of `eval_data`.

    It takes all that `train` does. `grid` is a dict such as `{"beta": [0.1, 1], "seed": [0, 1]}`,
    or a list of them. Any keyword can be swept, also a term's, and `flagfile`. Values such as
    models and rows can be given names: `{"train_data": {"clean": rows, "noisy": others}}`. With
    `output_dir` the runs and the results are stored there, and the same call resumes.

    Returns:
        A `.frame` of runs by sets, its tables as `.markdown` and `.latex`, and `.plot()`.
    """
    folder = files.shared_path(settings.output_dir) if settings.output_dir else None
    fit_on = settings.fit_temperature_on
    with contextlib.ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="catto-sweep-")))
        with hosts.sharing_errors():
            cache = settings.cache_dir or str((folder or scratch) / "cache")
            runs = runs_of(dataclasses.replace(settings, cache_dir=cache))
            runs = earlier.as_begun(runs, folder) if folder else runs
            found = hosts.on_leader(lambda: _stored(runs, folder, fit_on))
            checked = check(runs, found, folder, scratch, fit_on)
        if folder:
            hosts.on_leader(lambda: _claim(folder, settings.shard_index, held))
        for warning in checked.warnings if hosts.is_leader() else ():
            _log.warning("%s", warning)

        def results() -> Results:
            """Other shards may have finished runs meanwhile."""
            now = _stored(runs, folder, fit_on) if folder else found
            return Results(runs, now, checked.same_as)

        own, due = runs[settings.shard_index :: settings.num_shards], 0.0
        runner = _Runner(folder, fit_on, checked)
        shown = held.enter_context(bar("Sweep", len(own), unit="run"))
        for number, run in enumerate(own, 1):
            _log.info("Run %d of %d: %s", number, len(own), run.name)
            found[run.name] = runner.attempt(run, found[run.name])
            shown.update()
            if folder and hosts.anyone(time.monotonic() >= due):
                hosts.on_leader(lambda: results().write_tables(folder))
                due = time.monotonic() + _SECONDS_BETWEEN_TABLES
        final, flag_file = results(), flag_files.render(settings)
        if folder:
            hosts.on_leader(lambda: final.write_tables(folder))
            hosts.on_leader(lambda: final.write_page(folder, flag_file, checked.warnings))
    if own and all(found[run.name]["status"] == "failed" for run in own):
        raise UserError(f"Every run failed. {own[0].name}: {found[own[0].name]['error']}")
    return final.result(folder)


def _stored(runs: Sequence[GridRun], folder: Path | None, fit_on: str) -> dict[str, Outcome]:
    if not folder:
        return {run.name: outcomes.PENDING for run in runs}
    return {run.name: earlier.outcome_of(folder, run.name, fit_on) for run in runs}


def _claim(folder: Path, shard: int, locks: contextlib.ExitStack) -> None:
    """Shards share the folder, so each locks a name of its own."""
    folders.stamp(folder, "sweep", outcomes.FORMAT_VERSION)
    locks.enter_context(folders.locked(folder / ".shards" / str(shard), folder))


class _Runner:
    """Makes runs, one after another, which share their compiled update and a LoRA run's model."""

    def __init__(self, folder: Path | None, fit_on: str, checked: Checked) -> None:
        self._folder, self._fit_on, self._checked = folder, fit_on, checked
        self._models: dict[ModelSettings, LanguageModel] = {}

    def attempt(self, run: GridRun, before: Outcome) -> Outcome:
        """A failed run is tried again: from its checkpoint, or anew if it has none."""
        settings, was_finished = run.settings, before["status"] == "finished"
        if self._folder:
            place = RunFolder(str(self._folder / run.name))
            settings = dataclasses.replace(settings, output_dir=str(place.path))
            if was_finished and not hosts.on_leader(place.path.exists):
                return before  # Its folder was cleared away, or is on the machine that ran it.
            if before["status"] == "failed":
                hosts.on_leader(lambda: None if place.saved_step else files.remove(place.metrics))
        try:
            settings = settings if was_finished else self._sharing_weights(settings)
            finished = run_training(settings, spare=self._checked.programs)
        except (UserError, RuntimeError) as error:
            if was_finished:
                raise
            outcome: Outcome = {"status": "failed", "error": reason_of(error, run.name)}
        else:
            contents = self._checked.contents[run.name]
            outcome = {"status": "finished", "flags": run.deciding, "contents": contents}
            outcome |= hosts.on_leader(lambda: outcomes.of_run(finished, self._fit_on))
        if folder := self._folder:
            hosts.on_leader(lambda: outcomes.write(outcomes.path_of(folder, run.name), outcome))
        return outcome

    def _sharing_weights(self, settings: TrainSettings) -> TrainSettings:
        """LoRA leaves a model's weights as they are, so one run hands them on to the next."""
        of_model = settings.part(ModelSettings)
        if not settings.lora_rank or of_model not in self._models:
            self._models.clear()
        if not settings.lora_rank:
            return settings
        model = self._models.setdefault(of_model, local_model(settings))
        _ = model.weights
        return dataclasses.replace(settings, model=model)
