"""From what a run is made of to a checked job. The quick checks come first."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax

from catto_jax.benchmarks import (
    Definition,
    EvaluationSet,
    is_given_as_settings,
    naming_set,
    read_set,
)
from catto_jax.data.examples import answer_of, with_every_option
from catto_jax.data.order import Order
from catto_jax.data.packing import Example, Shape
from catto_jax.data.readers.sources import Records
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import Pair, Question
from catto_jax.data.streaming import StreamedRecords
from catto_jax.data.tokens import Encoder
from catto_jax.inference.batching import choose_shape
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.state_cache import require_one_process
from catto_jax.inference.trunk import trunk_layers
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import device_bytes
from catto_jax.models.spec import ModelSpec
from catto_jax.options import DataOptions, TrainOptions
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
from catto_jax.training.memory import needs_remat
from catto_jax.training.objective import Objective
from catto_jax.training.optimizers import AdamW, Custom, Optimizer
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.probes import Program, check_term, traced_form
from catto_jax.training.stages import Schedule, Stage
from catto_jax.training.unpacking import packed_sides

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a run is made of. `options` names the models and data only for the run's record."""

    model: LanguageModel
    train_data: Source
    eval_data: Mapping[str, Definition]
    options: TrainOptions
    reference: str | LanguageModel = ""  # Default: the starting model.
    own: OwnTerms = OwnTerms()
    optimizer: Optimizer = AdamW()
    later_stages: Sequence[Stage] = ()
    spare: Sequence[Program] = ()  # Compiled in but not used, for a sweep's other runs.

    def schedule(self, options: TrainOptions | None = None) -> Schedule:
        return Schedule(options or self.options, self.own.terms, self.later_stages, self.spare)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a setup names, read and checked but not yet tokenised."""

    records: Records
    held_out: dict[str, EvaluationSet]
    model: LanguageModel  # The setup's, as this run gives it text.
    spec: ModelSpec
    reference: LanguageModel | None  # None if no term reads it.
    signatures: dict[str, list[float]]  # Of the user's terms.


@dataclasses.dataclass(frozen=True)
class Job:
    setup: Setup
    record: Record
    reference: LanguageModel | None
    schedule: Schedule
    spec: ModelSpec
    shape: Shape
    feed: Feed
    eval_sets: list[EvalSet]
    cache: Path | None
    to_cache: list[Example]  # Of the training data, those whose frozen states are kept.
    warnings: list[str]
    set_flags: dict[str, str]  # As flag files, of the sets that were given as settings.

    @property
    def options(self) -> TrainOptions:
        return self.record.options

    @property
    def order(self) -> Order:
        return self.feed.order

    @property
    def starts_as_reference(self) -> bool:
        hashes = self.record.fingerprints  # Both are None if the two are one model, unhashed.
        return self.reference is not None and hashes["model"] == hashes["reference"]

    def with_ties(self, figures: dict[str, Any], done: int) -> dict[str, Any]:
        """Until an update moves the model from its reference, every pair is a tie.

        The two are computed by different programs, so their rounding would break the ties.
        """
        is_reference_free = self.options.loss_type == "simpo" and self.options.dpo_weight
        if "rewards/accuracies" not in figures or is_reference_free:
            return figures
        has_rates = isinstance(self.setup.optimizer, AdamW)
        rates = (self.schedule.learning_rate(n) if has_rates else 1 for n in range(1, done + 1))
        is_tied = self.starts_as_reference and not any(rates)
        return figures | {"rewards/accuracies": 0.5} if is_tied else figures

    @property
    def longest_pair(self) -> int:
        """The length limit of all that the reference model reads."""
        own = (each.limit for each in self.eval_sets if each.holds_pairs)
        return max([self.spec.max_length, *own])


def read_inputs(setup: Setup, old: Record | None = None) -> Inputs:
    """`old` is the record of the run that is resumed."""
    options = setup.options
    wandb_run.check_installed(options)
    signatures = {
        term.name: check_term(term, starts_as_reference=not setup.reference)
        for term in setup.own.terms
        if term.is_used
    }
    schedule, records = setup.schedule(), training_records(setup.train_data, options, old)
    if not any(objective.terms for objective in schedule.objectives.values()):
        _log.warning("Every term has the weight 0, so the model will learn nothing.")
    for stage, objective in schedule.objectives.items():
        stage.check(records)
        _check_records(records, objective)
    records, held_out = _read_held_out(setup, records)
    for each in held_out.values():
        if each.holds_pairs:
            with naming_set(each.name):
                _check_records(cast(Records, each.content.records), schedule.held_out_objective)

    model = setup.model.open()
    model = model.with_encoder(_encoder(model, records, options, old))
    spec, reference = with_lora(model.limited_to(options.max_length), options), None
    if schedule.reads_reference:
        reference = model.partner(setup.reference, "reference_model") if setup.reference else model
    elif setup.reference:
        _log.warning("--reference_model is not used: no term of this run reads a reference.")
    if isinstance(setup.optimizer, Custom):
        setup.optimizer.check(trainable_shapes(spec))
    if options.cache_states:
        require_one_process()
    return Inputs(records, held_out, model, spec, reference, signatures)


def _encoder(
    model: LanguageModel, records: Records, options: TrainOptions, old: Record | None
) -> Encoder:
    """A run goes on with the tokens that it began with. Chats make a chat model of a base model."""
    encoder = model.encoder
    if old and old.verbatim_chats:
        return model.verbatim_encoder()
    has_chats = any(isinstance(record.prompt, list) for record in _at_hand(records))
    return encoder.taught_chats() if options.as_chat or has_chats else encoder


def _at_hand(records: Records) -> Records:
    return [records[0]] if isinstance(records, StreamedRecords) else records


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


def _check_records(records: Records, objective: Objective) -> None:
    for record in _at_hand(records):
        if not isinstance(record, Pair):
            answer_of(cast(Question, record))
        elif record.rejected is None and objective.reads_rejected:
            raise UserError(
                f"{record.where}: no 'rejected' response, which the term "
                f"{objective.rejected_readers[0]!r} reads. Add it or name your field with "
                "--columns, or train SFT alone: --dpo_weight=0 --calibration=none --sft_weight=1."
            )


def prepare_job(setup: Setup, inputs: Inputs, folder: RunFolder | None, old: Record | None) -> Job:
    model, spec, reference = inputs.model, inputs.spec, inputs.reference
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
    remat = options.remat == "always"
    if options.remat == "auto":
        remat = any(hosts.gather(needs_remat(spec, shape, device_bytes())))

    # Hashing trained weights takes time.
    is_kept = bool(cache) or jax.process_count() > 1 or reference not in (model, None)
    fingerprints = {
        "model": model.fingerprint if is_kept else None,
        "reference": reference.fingerprint if reference and is_kept else None,
        "tokens": feed.fingerprint,
        "terms": setup.own.text and files.digest(setup.own.text),
    }
    hosts.require_alike(
        {f"The set {each.name}'s hash": each.fingerprint for each in eval_sets}
        | {"The config's hash": fingerprints["model"], "--dtype": spec.dtype}
        | {"The hash of --terms": fingerprints["terms"], "The terms": sorted(inputs.signatures)}
    )
    optimizer = None
    if folder and isinstance(setup.optimizer, Custom):
        optimizer = setup.optimizer.signature(trainable_shapes(spec), options.max_steps)
    programs = {term.name: traced_form(term) for term in setup.own.terms if term.is_used}
    record = Record(
        options, fingerprints, inputs.signatures, optimizer, programs, model.encoder.verbatim
    )
    for each in filter(None, (model, reference)):
        each.check_weights()
    if folder and old:
        resuming.check_resume(folder, old, record, schedule)
    return Job(
        setup=dataclasses.replace(setup, model=model),
        record=record,
        reference=reference,
        schedule=schedule,
        spec=dataclasses.replace(spec, remat=remat),
        shape=shape,
        feed=feed,
        eval_sets=eval_sets,
        cache=cache,
        to_cache=to_cache,
        warnings=overlap_warnings(inputs.records, sets),
        set_flags={
            name: inputs.held_out[name].as_flag_file()
            for name, definition in setup.eval_data.items()
            if is_given_as_settings(definition)
        },
    )


def with_lora(spec: ModelSpec, options: TrainOptions) -> ModelSpec:
    return dataclasses.replace(
        spec,
        lora_rank=options.lora_rank,
        lora_alpha=options.lora_alpha,
        trunk_layers=trunk_layers(spec, options.lora_layers),
    )
