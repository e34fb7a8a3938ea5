"""From what a run is made of to a checked job. The quick checks come first."""

import dataclasses
import math
from typing import cast

from catto_jax.benchmarks import (
    EvaluationSet,
    is_given_as_settings,
    naming_set,
    read_set,
)
from catto_jax.data.examples import with_every_option
from catto_jax.data.order import Order
from catto_jax.data.packing import Example
from catto_jax.data.readers.sources import Records
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.state_cache import require_one_process
from catto_jax.options import DataOptions
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training import resuming, wandb_run
from catto_jax.training.eval_sets import (
    SHARE_NAME,
    EvalSet,
    overlap_warnings,
    prepare_set,
    split_off_share,
)
from catto_jax.training.feed import Feed, training_records
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.recipe import (
    Models,
    Recipe,
    Setup,
    check_records,
    check_terms,
    for_records,
    make_recipe,
    open_models,
    optimizer_signature,
)
from catto_jax.training.unpacking import packed_sides


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a setup names, read and checked but not yet tokenised."""

    records: Records
    held_out: dict[str, EvaluationSet]
    models: Models
    signatures: dict[str, list[float]]  # Of the user's terms.


@dataclasses.dataclass(frozen=True)
class Job(Recipe):
    """A recipe with its data."""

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


def read_inputs(setup: Setup, old: Record | None = None) -> Inputs:
    """`old` is the record of the run that is resumed, which goes on with its own tokens."""
    options = setup.options
    wandb_run.check_installed(options)
    signatures = check_terms(setup)
    schedule, records = setup.schedule(), training_records(setup.train_data, options, old)
    for stage, objective in schedule.objectives.items():
        stage.check(records)
        check_records(records, objective)
    records, held_out = _read_held_out(setup, records)
    for each in held_out.values():
        if each.holds_pairs:
            with naming_set(each.name):
                check_records(cast(Records, each.content.records), schedule.held_out_objective)

    model = setup.model.open()
    if old and old.verbatim_chats:
        model = model.with_encoder(model.verbatim_encoder())
    models = open_models(setup, for_records(model, records, options), schedule)
    if options.cache_states:
        require_one_process()
    return Inputs(records, held_out, models, signatures)


def _read_held_out(setup: Setup, records: Records) -> tuple[Records, dict[str, EvaluationSet]]:
    """The rows that are left to train on, and the sets."""
    reading = setup.options.as_(DataOptions).flags()
    sets = {name: read_set(name, each, reading) for name, each in setup.eval_data.items()}
    if setup.options.held_out_share:
        if SHARE_NAME in sets:
            raise UserError(
                f"--held_out_share makes a set called {SHARE_NAME!r}, and --eval_data has one too. "
                "Give that one another name, as in NAME=SOURCE."
            )
        records, sets[SHARE_NAME] = split_off_share(setup.train_data, records, setup.options)
    return records, sets


def prepare_job(setup: Setup, inputs: Inputs, folder: RunFolder | None, old: Record | None) -> Job:
    model, spec, _ = inputs.models
    options = dataclasses.replace(setup.options, dtype=spec.dtype)
    if folder and old:
        options = resuming.with_defaults(options, old.options.flags())
        resuming.check_flags(folder, old.options, options)

    cache = folder.path / "cache" if folder else None
    if options.cache_dir:
        cache = files.shared_path(options.cache_dir)
    feed = Feed.of(setup.train_data, inputs.records, model, spec.max_length, cache, options)
    order, pairs = feed.order, feed.order.examples
    sets = list(inputs.held_out.values())
    eval_sets = [prepare_set(each, model, spec.max_length, cache) for each in sets]
    for held_out in eval_sets:
        model.check_tokens(held_out.examples)

    steps = math.ceil(options.num_train_epochs * len(pairs) / options.batch_size)
    options = dataclasses.replace(options, max_steps=options.max_steps or steps)
    chosen = {"warmup_steps": setup.schedule(options).warmup_steps, "sft_mean": "tokens"}
    options = resuming.with_defaults(options, chosen)
    schedule = setup.schedule(options)
    schedule.weights(options.max_steps)  # A user's schedule that ends too early fails here.
    for stage in schedule.objectives:
        stage.prepare(inputs.records, pairs, model.encoder, cache)
    groups = [packed_sides(group, schedule.reads_rejected) for group in feed.groups()]
    shape = choose_shape(spec, groups, options.row_length)
    to_cache = []
    if options.cache_states:
        steps_made = range(1, min(options.max_steps, order.steps_to_see_all) + 1)
        seen = list({id(pair): pair for step in steps_made for pair in order.batch(step)}.values())
        to_cache = with_every_option(seen, inputs.records, model.encoder, spec.max_length, cache)
        model.check_tokens(to_cache)
    hosts.require_alike({f"The set {each.name}'s hash": each.fingerprint for each in eval_sets})
    setup = dataclasses.replace(setup, options=options)
    recipe = make_recipe(setup, inputs.models, schedule, shape, feed.fingerprint, cache)
    optimizer = optimizer_signature(recipe, options.max_steps) if folder else None
    record = recipe.record._replace(terms=inputs.signatures, optimizer=optimizer)
    if folder and old:
        resuming.check_resume(folder, old, record, schedule)
    return Job(
        **vars(dataclasses.replace(recipe, record=record)),
        feed=feed,
        eval_sets=eval_sets,
        to_cache=to_cache,
        warnings=overlap_warnings(inputs.records, sets),
        set_flags={
            name: inputs.held_out[name].as_flag_file()
            for name, definition in setup.eval_data.items()
            if is_given_as_settings(definition)
        },
    )
