"""`Trainer`: a model in training, for a loop of one's own."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

from catto_jax.api.models import AnyModel
from catto_jax.api.training import setup_for
from catto_jax.data.examples import usable_pairs
from catto_jax.data.packing import fingerprint, longest_example
from catto_jax.data.readers.python_rows import Data, as_source
from catto_jax.data.readers.sources import read_records
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.loading import LanguageModel
from catto_jax.models.attention.choice import checked_attention
from catto_jax.models.portable import saved_encoder
from catto_jax.models.weights import save_description
from catto_jax.options import TrainOptions
from catto_jax.reports import overlays
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import BadKeyword, Changed, UserError
from catto_jax.training import recipe as recipes
from catto_jax.training import resuming
from catto_jax.training.checkpoints import Saver
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.learner import Learner, Line
from catto_jax.training.stages import Rate
from catto_jax.training.terms import Term
from catto_jax.training.trained import trained_model

_ROWS = "the rows of Trainer.step"  # What a saved trainer names as its data.
_OPEN_ENDED = {"max_steps": 2**31 - 1, "lr_scheduler_type": "constant"}
_COURSES = ("lr_scheduler_type", "dpo_scheduler_type", "calibration_scheduler_type")
_OF_A_WHOLE_RUN = {
    *("train_data", "eval_data", "held_out_share", "stream", "shuffle", "eval_steps"),
    *("max_steps", "num_train_epochs", "rcft_steps", "rcft_weight", "rcft_rounds"),
    *("output_dir", "save_steps", "save_model", "export_dtype", "report_to", "profile_steps"),
    *("cache_dir", "cache_states", "precompute_ref_log_probs"),
}

_log = logging.getLogger(__name__)


class Trainer:
    """Trains a copy of the model, one update at a time. It keeps the optimiser's state.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder. It is the reference
            in every update, unless `reference_model` names another.
        terms: As for `train`.
        optimizer: As for `train`.
        learning_rate: A constant, or a schedule: a function of the number of updates made so far.
        **keywords: Those of `train` for the loss, the optimiser, adapters, memory and the reading
            of rows. Every pass has room for a pair of `max_length`, so keep that small.

    Attributes:
        history: The line of each update so far.
    """

    def __init__(
        self,
        model: AnyModel,
        *,
        terms: Iterable[Term] | str | os.PathLike[str] = (),
        optimizer: optax.GradientTransformation | None = None,
        learning_rate: float | Rate | None = None,
        **keywords: Any,
    ) -> None:
        given = {name: value for name, value in keywords.items() if value is not None}
        rate = learning_rate if callable(learning_rate) else None
        if rate and (optimizer or given.get("warmup_steps")):
            raise BadKeyword("A learning_rate schedule goes with no optimizer and no warmup_steps.")
        if learning_rate is not None and not rate:
            given["learning_rate"] = learning_rate
        _refuse_those_of_a_run(given)
        setup = setup_for(model, _ROWS, terms=terms, optimizer=optimizer, **given)
        self._signatures = recipes.check_terms(setup)
        start = setup.model.open()
        options = dataclasses.replace(setup.options, **_OPEN_ENDED, dtype=start.spec.dtype)  # type: ignore[arg-type]
        options = resuming.with_defaults(options, {"warmup_steps": 0, "sft_mean": "tokens"})
        setup = dataclasses.replace(setup, options=options, rate=rate)

        schedule = setup.schedule()
        models = recipes.open_models(setup, start, schedule)
        _ = start.weights  # The reference is read later, and its folder may change.
        _ = models.reference and models.reference.weights
        longest = longest_example(models.spec.max_length, 1 + schedule.reads_rejected)
        shape = choose_shape(models.spec, [[longest]], options.row_length)
        recipe = recipes.make_recipe(setup, models, schedule, shape, _ROWS, None)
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
            setup = dataclasses.replace(learner.recipe.setup, model=self._start)
            copied = learner.model_with(jax.tree.map(jnp.copy, learner.state.weights))
            recipe = dataclasses.replace(learner.recipe, setup=setup)
            self._model = trained_model(recipe, None, copied)
        return self._model

    def step(self, rows: Data) -> Line:
        """Makes one update on these pairs or questions, however many, and returns its line.

        Rows that `train` would leave out are left out, with a warning. If none is left, or the
        loss or its gradient is not finite, it raises and the trainer stays as it was.
        """
        learner, recipe, step = self._learner, self._learner.recipe, len(self.history) + 1
        options, source = recipe.options, as_source(rows, "rows")
        records = read_records(source, options)
        recipes.check_records(records, recipe.schedule.held_out_objective)
        start = recipes.for_records(self._start, records, options)
        seed = options.seed + step - 1  # For the wrong options of questions.
        pairs, tally = usable_pairs(
            str(source), records, start.encoder, recipe.spec.max_length, None, seed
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
            held, is_a_run = place.saved_step, old and old.options.train_data != _ROWS
            if is_a_run or held not in (0, self._saved.get(place.path.absolute())):
                raise UserError(
                    f"{place.path} holds another run, and was left as it is. "
                    "Restore it first, or name a new folder."
                )
            if held == step:
                return
            hosts.on_leader(lambda: self._describe(place, record))
            saver = Saver(place.checkpoints, record.options.save_total_limit)
            saver.save(step, self._learner.state)
            saver.close()
        self._saved[place.path.absolute()] = step

    def restore(self, folder: str | os.PathLike[str]) -> "Trainer":
        """Goes on from the folder's last checkpoint. Make the trainer as the saved one was made."""
        place = RunFolder(os.fspath(folder))
        if not (old := place.record()) or not (step := place.saved_step):
            raise UserError(f"{place.path} has no checkpoint. Name a folder that `save` wrote.")
        schedule, history = self._learner.recipe.schedule, place.history(step)
        if len(history) != step:
            raise UserError(f"{place.metrics} lacks some of the {step} updates. Restore that file.")
        try:
            resuming.check_resume(place, old, self._record(step), schedule)
            for line in (line for line in history if line["learning_rate"] is not None):
                if not math.isclose(
                    line["learning_rate"], schedule.learning_rate(line["step"]), rel_tol=1e-5
                ):
                    raise Changed(place.path, [f"the learning_rate of update {line['step']}"], "")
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
        options: TrainOptions = dataclasses.replace(
            recipe.options, max_steps=step, save_model=False
        )
        reference = recipe.reference.fingerprint if recipe.reference else None
        hashes = {"model": self._start.fingerprint, "reference": reference}
        return recipe.record._replace(
            options=options,
            fingerprints={**recipe.record.fingerprints, **hashes},
            terms=self._signatures,
            optimizer=recipes.optimizer_signature(recipe, step),
        )

    def _describe(self, place: RunFolder, record: Record) -> None:
        with files.staged(place.description) as scratch:
            save_description(self._start.source, self._start.encoder.tokenizer, scratch)
        files.write_jsonl(place.metrics, self.history)
        place.write(record)


def _refuse_those_of_a_run(given: dict[str, Any]) -> None:
    for name in sorted(given.keys() & _OF_A_WHOLE_RUN):
        raise BadKeyword(f"{name} is for `train`. With a Trainer, your loop decides that.")
    for name in (name for name in _COURSES if given.get(name, "constant") != "constant"):
        raise BadKeyword(
            f"{name} needs the length of the run, which a Trainer does not know. Give "
            "learning_rate, or the weight of a term of your own, as a schedule."
        )
