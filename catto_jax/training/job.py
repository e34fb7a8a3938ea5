"""From the settings of a run to a checked job. The quick checks come first."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import cast

from catto_jax.data.examples import with_every_option
from catto_jax.data.order import Order
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.readers.sources import Records
from catto_jax.data.settings import DataSettings
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.load import local_model
from catto_jax.inference.sets import (
    EvaluationSet,
    is_given_as_settings,
    naming_set,
    read_set,
)
from catto_jax.inference.state_cache import require_one_process
from catto_jax.runtime import hosts
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store, key_of
from catto_jax.training import resuming, wandb_run
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.eval_sets import (
    SHARE_NAME,
    EvalSet,
    overlap_warnings,
    prepare_set,
    split_off_share,
)
from catto_jax.training.feed import Feed, training_records
from catto_jax.training.folder import Record, RunFolder, by_name
from catto_jax.training.optimizers import StepValues
from catto_jax.training.programs import Program
from catto_jax.training.recipe import (
    Recipe,
    check_records,
    check_terms,
    for_records,
    make_recipe,
    open_models,
    optimizer_signature,
    resolved,
)
from catto_jax.training.settings import TrainSettings
from catto_jax.training.stages import Schedule
from catto_jax.training.unpacking import packed_sides


@dataclasses.dataclass(frozen=True)
class Job(Recipe):
    """A recipe with its data."""

    folder: RunFolder | None
    begun: Record | None  # The run that the folder holds.
    feed: Feed
    eval_sets: list[EvalSet]
    to_cache: list[Example]  # Of the training data, those whose frozen states are kept.
    warnings: list[str]
    set_flags: dict[str, str]  # As flag files, of the sets that were given as settings.

    @property
    def order(self) -> Order:
        return self.feed.order

    @property
    def longest_pair(self) -> int:
        own = (each.limit for each in self.eval_sets if each.holds_pairs)
        return max([self.spec.max_length, *own])

    @functools.cached_property
    def key(self) -> str:
        """Equal for two runs only if they make the same updates, but for rounding."""
        settings, spec, schedule = self.settings, self.spec, self.schedule
        programs = [each for objective in schedule.objectives.values() for each in objective.used]
        steps, pairs = range(1, settings.max_steps + 1), self.order.examples
        skips_tokens = settings.answer_tokens_only and any(each.reads_counted for each in programs)
        skips_tokens, tokens = skips_tokens and len(pairs[0].responses) > 1, self.feed.fingerprint
        if not (
            self.feed.streams or schedule.reads_rejected or schedule.stages[1:] or skips_tokens
        ):
            tokens = fingerprint(
                packed_sides(pairs, with_rejected=False)
            )  # A seed may draw others.
        return key_of(
            [each.fingerprint for each in (self.start, self.reference) if each],
            (spec.dtype, tokens, skips_tokens, settings.batch_size, self.order.seed),
            spec.lora_rank and (spec.lora_rank, spec.lora_alpha, spec.trunk_layers, settings.seed),
            (StepValues.of(settings, 0), optimizer_signature(self, settings.max_steps)),
            [(stage.steps, stage.identity) for stage in schedule.objectives],
            [(each.name, each.digest, each.settings) for each in programs],
            [(schedule.learning_rate(step), schedule.weights(step)) for step in steps],
        )


def prepare(
    settings: TrainSettings,
    *,
    claims: contextlib.ExitStack | None = None,
    spare: Sequence[Program] = (),
    like: Record | None = None,
) -> Job:
    """Reads, checks and tokenises all that a run needs but its weights, and trains nothing.

    It refuses what would not go on with the run that `output_dir` holds.

    Args:
        settings: Of the run.
        claims: Gets the folder's lock, after the quick checks. Without it, no folder is made.
        spare: Terms to compile in unused, so that the runs of a sweep share their code.
        like: A run whose way of reading its rows to follow, where no folder holds one.
    """
    _check_places(settings)
    folder = RunFolder(by_name(settings).output_dir) if settings.output_dir else None
    settings, begun = resolved(settings), folder.record() if folder else None
    settings, like = resuming.as_begun(settings, begun) if begun else settings, begun or like

    schedule = schedule_of(settings)
    signatures = check_terms(settings, schedule)
    records, sets = _read_rows(settings, schedule, like)
    model = local_model(settings).open()
    if like and like.verbatim_chats:
        model = model.with_encoder(model.verbatim_encoder())
    model, spec, _ = models = open_models(settings, for_records(model, records, settings), schedule)
    settings = dataclasses.replace(settings, dtype=spec.dtype)

    if folder and claims:
        begun = claims.enter_context(folder.claimed())
    if folder and begun:
        settings = resuming.with_defaults(settings, begun.settings.recorded())
        resuming.check_settings(folder, begun.settings, settings)
    cache = folder.path / "cache" if folder and (claims or begun) else None
    store = Store(settings.cache_dir or cache)
    feed = Feed.of(records, model, spec.max_length, store, settings)
    eval_sets = [prepare_set(each, model, spec.max_length, store) for each in sets.values()]
    for held_out in eval_sets:
        model.check_tokens(held_out.examples)
    hosts.require_alike({f"The set {each.name}'s hash": each.fingerprint for each in eval_sets})

    settings = _with_length(settings, len(feed.order.examples))
    schedule = schedule_of(settings, spare)
    schedule.weights(settings.max_steps)  # A user's schedule that ends too early fails here.
    for stage in schedule.objectives:
        stage.prepare(records, feed.order.examples, model.encoder, store)
    groups = [packed_sides(group, schedule.reads_rejected) for group in feed.groups()]
    shape = choose_shape(spec, groups, settings.row_length)
    recipe = make_recipe(settings, models, schedule, shape, feed.fingerprint, store)
    optimizer = optimizer_signature(recipe, settings.max_steps) if folder else None
    record = recipe.record._replace(terms=signatures, optimizer=optimizer)
    if folder and begun:
        resuming.check_resume(folder, begun, record, recipe)
    return Job(
        **vars(dataclasses.replace(recipe, record=record)),
        folder=folder,
        begun=begun,
        feed=feed,
        eval_sets=eval_sets,
        to_cache=_to_cache(recipe, records, feed.order) if settings.cache_states else [],
        warnings=overlap_warnings(records, [*sets.values()]),
        set_flags={
            each.name: sets[each.name].as_flag_file()
            for each in settings.eval_data
            if is_given_as_settings(each.definition)
        },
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
    records = training_records(settings, len(schedule.stages) > 1, like)
    for stage, objective in schedule.objectives.items():
        stage.check(records)
        check_records(records, objective)
    reading = settings.keywords(DataSettings)
    sets = {each.name: read_set(each.name, each.definition, reading) for each in settings.eval_data}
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
