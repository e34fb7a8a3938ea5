"""From the settings of a run, or of a `Trainer`, to its recipe. The quick checks come first."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import cast

from catto_jax.data.examples import with_every_option
from catto_jax.data.order import Order
from catto_jax.data.packing import Example, fingerprint, longest_example
from catto_jax.data.readers.sources import Records
from catto_jax.data.settings import DataSettings
from catto_jax.inference.load import local_model
from catto_jax.inference.sets import EvaluationSet, naming_set, read_set
from catto_jax.inference.state_cache import require_one_process
from catto_jax.models import temperature
from catto_jax.models.attention.choice import checked_attention
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE, Store, key_of
from catto_jax.training import resuming, wandb_run
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.eval_sets import (
    SHARE_NAME,
    overlap_warnings,
    prepare_set,
    split_off_share,
)
from catto_jax.training.feed import Feed, training_records
from catto_jax.training.folder import Record, RunFolder, by_name
from catto_jax.training.optimizers import StepValues
from catto_jax.training.programs import Program
from catto_jax.training.recipe import Recipe, check_records, check_terms, for_records, resolved
from catto_jax.training.settings import TrainerSettings, TrainSettings
from catto_jax.training.stages import Schedule
from catto_jax.training.unpacking import packed_sides

TRAINER_ROWS = "the rows of Trainer.step"  # What a saved trainer names as its data.
_OPEN_ENDED = 2**31 - 1  # Updates.


class OpenEnded(Recipe):
    """For rows that are yet to come, so every pass has room for the longest pair."""

    def __init__(self, given: TrainerSettings) -> None:
        rate = given.learning_rate if callable(given.learning_rate) else None
        constant = None if rate else given.learning_rate
        settings = given.part(
            TrainSettings, train_data=TRAINER_ROWS, max_steps=_OPEN_ENDED, learning_rate=constant
        )
        settings = resuming.with_defaults(
            resolved(settings), {"warmup_steps": 0, "sft_mean": "tokens"}
        )
        schedule = schedule_of(settings, rate=rate)
        signatures = check_terms(settings, schedule)
        super().__init__(settings, local_model(settings).open(), schedule)
        for each in filter(None, (self.start, self.reference)):
            _ = each.weights  # The reference is read later, and its folder may change.
        longest = longest_example(self.spec.max_length, 1 + schedule.reads_rejected)
        self._complete([[longest]], TRAINER_ROWS, signatures, NO_STORE)
        self.spec = checked_attention(self.spec)


class Job(Recipe):
    """A recipe with its data: all that a run needs but its weights, read, checked and tokenised.

    It trains nothing, and refuses what would not go on with the run that `output_dir` holds.

    Args:
        settings: Of the run.
        claims: Gets the folder's lock, after the quick checks. Without it, no folder is made.
        spare: Terms to compile in unused, so that the runs of a sweep share their code.
        like: A run whose way of reading its rows to follow, where no folder holds one.
    """

    def __init__(
        self,
        settings: TrainSettings,
        *,
        claims: contextlib.ExitStack | None = None,
        spare: Sequence[Program] = (),
        like: Record | None = None,
    ) -> None:
        _check_places(settings)
        folder = RunFolder(by_name(settings).output_dir) if settings.output_dir else None
        settings, begun = resolved(settings), folder.record() if folder else None
        settings, like = resuming.as_begun(settings, begun) if begun else settings, begun or like

        schedule = schedule_of(settings)
        signatures = check_terms(settings, schedule)
        records, sets = _read_rows(settings, schedule, like)
        model = local_model(settings).open()
        if settings.match_confidence:
            temperature.check_can_fold(model.spec.architecture, model.name, "match_confidence")
        if like and like.verbatim_chats:
            model = model.with_encoder(model.verbatim_encoder())
        super().__init__(settings, for_records(model, records, settings), schedule)

        if folder and claims:
            begun = claims.enter_context(folder.claimed())
        if folder and begun:
            self.settings = resuming.with_defaults(self.settings, begun.settings.recorded())
            resuming.check_settings(folder, begun.settings, self.settings)
        self.folder, self.begun = folder, begun  # The run that the folder holds.
        cache = folder.path / "cache" if folder and (claims or begun) else None
        model, limit, store = self.start, self.spec.max_length, Store(settings.cache_dir or cache)
        self.feed = feed = Feed(records, model, limit, store, settings)
        self.eval_sets = [prepare_set(each, model, limit, store) for each in sets.values()]
        for held_out in self.eval_sets:
            model.check_tokens(held_out.examples)
        hosts.require_alike({f"The set {x.name}'s hash": x.fingerprint for x in self.eval_sets})

        self.settings = settings = _with_length(self.settings, len(feed.order.examples))
        self.schedule = schedule = schedule_of(settings, spare)
        schedule.weights(settings.max_steps)  # A user's schedule that ends too early fails here.
        for stage in schedule.objectives:
            stage.prepare(records, feed.order.examples, model.encoder, store)
        groups = [packed_sides(group, schedule.reads_rejected) for group in feed.groups()]
        self._complete(groups, feed.fingerprint, signatures, store)
        if folder and begun:
            resuming.check_resume(folder, begun, self.record, self)
        # Of the training data, those whose frozen states are kept.
        self.to_cache = _to_cache(self, records, feed.order) if settings.cache_states else []
        self.warnings = overlap_warnings(records, self.eval_sets)

    @property
    def longest_pair(self) -> int:
        own = (each.limit for each in self.eval_sets if each.holds_pairs)
        return max([self.spec.max_length, *own])

    @functools.cached_property
    def key(self) -> str:
        """Equal for two runs only if they make the same updates, but for rounding."""
        settings, spec, schedule = self.settings, self.spec, self.schedule
        programs = [each for objective in schedule.objectives.values() for each in objective.used]
        steps, pairs = range(1, settings.max_steps + 1), self.feed.order.examples
        skips_tokens = settings.answer_tokens_only and any("counted" in x.fields for x in programs)
        skips_tokens, tokens = skips_tokens and len(pairs[0].responses) > 1, self.feed.fingerprint
        reads_all = self.feed.streams or schedule.reads_rejected or schedule.stages[1:]
        if not reads_all and not skips_tokens:  # A seed may draw other rejected responses.
            tokens = fingerprint(packed_sides(pairs, with_rejected=False))
        return key_of(
            [each.fingerprint for each in (self.start, self.reference) if each],
            (spec.dtype, tokens, skips_tokens, settings.batch_size, self.feed.order.seed),
            spec.lora_rank and (spec.lora_rank, spec.lora_alpha, spec.trunk_layers, settings.seed),
            (StepValues.of(settings, 0), self.optimizer_signature(settings.max_steps)),
            [(stage.steps, stage.identity) for stage in schedule.objectives],
            [(each.name, each.digest, each.settings) for each in programs],
            [(schedule.learning_rate(step), schedule.weights(step)) for step in steps],
            *["match_confidence"] * settings.match_confidence,
        )


def _check_places(settings: TrainSettings) -> None:
    wandb_run.check_installed(settings)
    if settings.profile_steps and not settings.output_dir:
        raise UserError("`profile_steps` writes its traces into `output_dir`. Give one.")
    if settings.cache_states and not (settings.output_dir or settings.cache_dir):
        raise UserError("`cache_states` needs a folder. Give `cache_dir` or `output_dir`.")
    if settings.cache_states:
        require_one_process()


def _read_rows(
    settings: TrainSettings, schedule: Schedule, like: Record | None
) -> tuple[Records, dict[str, EvaluationSet]]:
    """Those that are left to train on, and the held-out sets."""
    records = training_records(settings, schedule, like)
    for stage, objective in schedule.objectives.items():
        stage.check(records)
        check_records(records, objective)
    reading = settings.keywords(DataSettings)
    sets = {
        each.name: read_set(each.name, each.definition, reading, schedule.columns)
        for each in settings.eval_data
    }
    if settings.held_out_share:
        if SHARE_NAME in sets:
            raise UserError(
                f"`held_out_share` makes a set called {SHARE_NAME!r}, and `eval_data` has one too. "
                "Give that one another name, as in NAME=SOURCE."
            )
        records, sets[SHARE_NAME] = split_off_share(settings.train_data, records, settings)
    for each in (each for each in sets.values() if each.holds_pairs):
        with naming_set(each.name):
            check_records(cast(Records, each.content.records), schedule.held_out_objective)
    return records, sets


def _with_length(settings: TrainSettings, pairs: int) -> TrainSettings:
    """With the number of updates, and the defaults that follow from it."""
    steps = math.ceil(settings.num_train_epochs * pairs / settings.batch_size)
    settings = dataclasses.replace(settings, max_steps=settings.max_steps or steps)
    chosen = {"warmup_steps": schedule_of(settings).warmup_steps, "sft_mean": "tokens"}
    return resuming.with_defaults(settings, chosen)


def _to_cache(recipe: Recipe, records: Records, order: Order) -> list[Example]:
    steps = range(1, min(recipe.settings.max_steps, order.steps_to_see_all) + 1)
    seen = list({id(pair): pair for step in steps for pair in order.batch(step)}.values())
    model, limit = recipe.start, recipe.spec.max_length
    model.check_tokens(
        found := with_every_option(seen, records, model.encoder, limit, recipe.store)
    )
    return found
