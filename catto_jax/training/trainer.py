"""`Trainer`: a model in training, for a loop of one's own."""

import dataclasses
import logging
import os
from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

from catto_jax.data.examples import usable_pairs
from catto_jax.data.packing import fingerprint, longest_example
from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import Data, as_source
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.portable import saved_encoder
from catto_jax.models.weights import save_description
from catto_jax.reports import overlays
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import Changed, UserError
from catto_jax.runtime.settings import method_takes
from catto_jax.store import NO_STORE
from catto_jax.training import recipe as recipes
from catto_jax.training import resuming
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.checkpoints import Saver
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.learner import Learner, Line
from catto_jax.training.settings import TrainerSettings, TrainSettings
from catto_jax.training.trained import trained_model

_ROWS = "the rows of Trainer.step"  # What a saved trainer names as its data.
_OPEN_ENDED = 2**31 - 1  # Updates.

_log = logging.getLogger(__name__)


class Trainer:
    """Trains a copy of the model, one update at a time. It keeps the optimiser's state.

    It takes `train`'s keywords for the loss, the optimiser, adapters, memory and the reading of
    rows. `model` is the reference in every update, unless `reference_model` names another. Every
    pass has room for a pair of `max_length`, so keep that small.

    Attributes:
        history: The line of each update so far.
    """

    @method_takes(TrainerSettings)
    def __init__(self, given: TrainerSettings) -> None:
        rate = given.learning_rate if callable(given.learning_rate) else None
        constant = None if rate else given.learning_rate
        settings = recipes.resolved(
            given.part(
                TrainSettings, train_data=_ROWS, max_steps=_OPEN_ENDED, learning_rate=constant
            )
        )
        start = local_model(settings).open()
        settings = dataclasses.replace(settings, dtype=start.spec.dtype)
        settings = resuming.with_defaults(settings, {"warmup_steps": 0, "sft_mean": "tokens"})
        schedule = schedule_of(settings, rate=rate)
        self._signatures = recipes.check_terms(settings, schedule)
        models = recipes.open_models(settings, start, schedule)
        _ = start.weights  # The reference is read later, and its folder may change.
        _ = models.reference and models.reference.weights
        longest = longest_example(models.spec.max_length, 1 + schedule.reads_rejected)
        shape = choose_shape(models.spec, [[longest]], settings.row_length)
        recipe = recipes.make_recipe(settings, models, schedule, shape, _ROWS, NO_STORE)
        self._learner = Learner(dataclasses.replace(recipe, spec=checked_attention(recipe.spec)))
        self._learner.begin(self._learner.starting_weights())
        self.history: list[Line] = []
        self._start = start  # With the encoder that its rows have called for.
        self._model: LanguageModel | None = start
        self._saved: dict[Path, int] = {}  # The step of its own that each folder holds.

    def __repr__(self) -> str:
        return f"Trainer(model={self._start.name!r}, updates={len(self.history)})"

    @property
    def model(self) -> LanguageModel:
        """The model as it is now, to score, sample or save. Later updates do not change it."""
        if not self._model:
            learner = self._learner
            copied = learner.model_with(jax.tree.map(jnp.copy, learner.state.weights))
            recipe = dataclasses.replace(learner.recipe, start=self._start)
            self._model = trained_model(recipe, None, copied)
        return self._model

    def step(self, rows: Data) -> Line:
        """Makes one update on these pairs or questions, however many, and returns its line.

        Rows that `train` would leave out are left out, with a warning. If none is left, or the
        loss or its gradient is not finite, it raises and the trainer stays as it was.
        """
        learner, recipe, step = self._learner, self._learner.recipe, len(self.history) + 1
        settings, source = recipe.settings, as_source(rows, "rows")
        records = read_records(source, settings)
        recipes.check_records(records, recipe.schedule.held_out_objective)
        start = recipes.for_records(self._start, records, settings)
        seed = settings.seed + step - 1  # For the wrong options of questions.
        pairs, tally = usable_pairs(
            str(source), records, start.encoder, recipe.spec.max_length, NO_STORE, seed
        )
        start.check_tokens(pairs)
        hosts.require_alike({"The rows' hash": fingerprint(pairs)})
        if tally.places:
            _log.warning("Update %d: %s", step, tally)
        try:
            line = learner.update(learner.pack(step, pairs), checks_first=True)()
        finally:
            learner.reference.forget_all()
        self.history.append(line := line | {"pairs": len(pairs)})
        self._start, self._model = start, None
        return line

    def plot(self) -> Figure:
        """As a run's."""
        return overlays.run_curves(self.history)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Adds a checkpoint to a folder that is new, or that this trainer last saved or restored.

        It is a run's folder, so `catto export` and `catto table` take it.
        """
        place, step = RunFolder(os.fspath(folder)), len(self.history)
        if not step:
            raise UserError("This trainer has made no update, so there is nothing to save.")
        record = self._record(step)
        with place.claimed() as old:
            held, is_a_run = place.saved_step, old and old.settings.train_data != _ROWS
            if is_a_run or held not in (0, self._saved.get(place.path.absolute())):
                raise UserError(
                    f"{place.path} holds another run, and was left as it is. "
                    "Restore it first, or name a new folder."
                )
            if held == step:
                return
            hosts.on_leader(lambda: self._describe(place, record))
            saver = Saver(place.checkpoints, record.settings.save_total_limit)
            saver.save(step, self._learner.state)
            saver.close()
        self._saved[place.path.absolute()] = step

    def restore(self, folder: str | os.PathLike[str]) -> "Trainer":
        """Goes on from the folder's last checkpoint. Make the trainer as the saved one was made."""
        place = RunFolder(os.fspath(folder))
        if not (old := place.record()) or not (step := place.saved_step):
            raise UserError(f"{place.path} has no checkpoint. Name a folder that `save` wrote.")
        if len(history := place.history(step)) != step:
            raise UserError(f"{place.metrics} lacks some of the {step} updates. Restore that file.")
        try:
            resuming.check_resume(place, old, self._record(step), self._learner.recipe)
        except Changed as error:
            raise UserError(
                f"{place.path} was not saved by a trainer like this one: "
                f"{'; '.join(error.differences)}. Make it with the same model, terms and keywords."
            ) from None
        self._learner.restore(place.checkpoints, step)
        if saved_encoder(place.description).takes_chats:
            self._start = self._start.with_encoder(self._start.encoder.taught_chats())
        self.history, self._model = history, None
        self._saved = {place.path.absolute(): step}
        return self

    def _record(self, step: int) -> Record:
        recipe = self._learner.recipe
        settings: TrainSettings = dataclasses.replace(
            recipe.record.settings, max_steps=step, save_model=False
        )
        reference = recipe.reference.fingerprint if recipe.reference else None
        hashes = {"model": self._start.fingerprint, "reference": reference}
        return recipe.record._replace(
            settings=settings,
            fingerprints={**recipe.record.fingerprints, **hashes},
            terms=self._signatures,
            optimizer=recipes.optimizer_signature(recipe, step),
        )

    def _describe(self, place: RunFolder, record: Record) -> None:
        with files.staged(place.description) as scratch:
            save_description(self._start.source, self._start.encoder.tokenizer, scratch)
        files.write_jsonl(place.metrics, self.history)
        place.write(record)
