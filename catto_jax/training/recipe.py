"""How a model is trained, whatever rows it is given: models, terms, optimiser and shapes."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax

from catto_jax.benchmarks import (
    Definition,
)
from catto_jax.data.examples import answer_of
from catto_jax.data.packing import Shape
from catto_jax.data.readers.sources import Records
from catto_jax.data.readers.storage import Source
from catto_jax.data.records import Pair, Question
from catto_jax.data.streaming import StreamedRecords
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.trunk import trunk_layers
from catto_jax.models.lora import trainable_shapes
from catto_jax.models.sharding import device_bytes
from catto_jax.models.spec import ModelSpec
from catto_jax.options import TrainOptions
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.training.folder import Record
from catto_jax.training.memory import needs_remat
from catto_jax.training.objective import Objective
from catto_jax.training.optimizers import AdamW, Custom, Optimizer
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.probes import Program, check_term, traced_form
from catto_jax.training.stages import Rate, Schedule, Stage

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
    rate: Rate | None = None  # In place of the options' rate and its course.

    def schedule(self, options: TrainOptions | None = None) -> Schedule:
        own, later = self.own.terms, self.later_stages
        return Schedule(options or self.options, own, later, self.spare, self.rate)


class Models(NamedTuple):
    """A setup's models, opened and checked."""

    start: LanguageModel
    spec: ModelSpec  # Of the model that is trained.
    reference: LanguageModel | None  # None if no term reads it.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that an update needs but its pairs."""

    setup: Setup
    record: Record
    reference: LanguageModel | None
    schedule: Schedule
    spec: ModelSpec
    shape: Shape
    cache: Path | None

    @property
    def options(self) -> TrainOptions:
        return self.record.options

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
        return self.spec.max_length


def check_terms(setup: Setup) -> dict[str, list[float]]:
    """Refuses a term of the user's that is unsound. Returns each one's signature."""
    if not any(objective.terms for objective in setup.schedule().objectives.values()):
        _log.warning("Every term has the weight 0, so the model will learn nothing.")
    used = (term for term in setup.own.terms if term.is_used)
    return {term.name: check_term(term, starts_as_reference=not setup.reference) for term in used}


def check_records(records: Records, objective: Objective) -> None:
    for record in _at_hand(records):
        if not isinstance(record, Pair):
            answer_of(cast(Question, record))
        elif record.rejected is None and objective.reads_rejected:
            raise UserError(
                f"{record.where}: no 'rejected' response, which the term "
                f"{objective.rejected_readers[0]!r} reads. Add it or name your field with "
                "--columns, or train SFT alone: --dpo_weight=0 --calibration=none --sft_weight=1."
            )


def _at_hand(records: Records) -> Records:
    return [records[0]] if isinstance(records, StreamedRecords) else records


def for_records(model: LanguageModel, records: Records, options: TrainOptions) -> LanguageModel:
    """Training on chats makes a chat model of a base model."""
    has_chats = options.as_chat or any(isinstance(each.prompt, list) for each in _at_hand(records))
    return model.with_encoder(model.encoder.taught_chats()) if has_chats else model


def open_models(setup: Setup, model: LanguageModel, schedule: Schedule) -> Models:
    """`model` is the setup's, with the encoder that it is trained with."""
    spec, reference = with_lora(model.limited_to(setup.options.max_length), setup.options), None
    if schedule.reads_reference:
        reference = model.partner(setup.reference, "reference_model") if setup.reference else model
    elif setup.reference:
        _log.warning("--reference_model is not used: no term of this run reads a reference.")
    if isinstance(setup.optimizer, Custom):
        setup.optimizer.check(trainable_shapes(spec))
    return Models(model, spec, reference)


def with_lora(spec: ModelSpec, options: TrainOptions) -> ModelSpec:
    return dataclasses.replace(
        spec,
        lora_rank=options.lora_rank,
        lora_alpha=options.lora_alpha,
        trunk_layers=trunk_layers(spec, options.lora_layers),
    )


def make_recipe(
    setup: Setup, models: Models, schedule: Schedule, shape: Shape, tokens: str, cache: Path | None
) -> Recipe:
    """`setup` has its final options, and `tokens` is the fingerprint of what is trained on."""
    (model, spec, reference), options = models, setup.options
    remat = options.remat == "always"
    if options.remat == "auto":
        remat = any(hosts.gather(needs_remat(spec, shape, device_bytes())))

    # Hashing trained weights takes time.
    is_kept = bool(cache) or jax.process_count() > 1 or reference not in (model, None)
    fingerprints = {
        "model": model.fingerprint if is_kept else None,
        "reference": reference.fingerprint if reference and is_kept else None,
        "tokens": tokens,
        "terms": setup.own.text and files.digest(setup.own.text),
    }
    programs = {term.name: traced_form(term) for term in setup.own.terms if term.is_used}
    hosts.require_alike(
        {"The config's hash": fingerprints["model"], "--dtype": spec.dtype}
        | {"The hash of --terms": fingerprints["terms"], "The terms": sorted(programs)}
    )
    for each in filter(None, (model, reference)):
        each.check_weights()
    record = Record(options, fingerprints, {}, None, programs, model.encoder.verbatim)
    setup, spec = dataclasses.replace(setup, model=model), dataclasses.replace(spec, remat=remat)
    return Recipe(setup, record, reference, schedule, spec, shape, cache)


def optimizer_signature(recipe: Recipe, steps: int) -> dict[str, Any] | None:
    """By which a resume knows an optimiser from Python."""
    if isinstance(optimizer := recipe.setup.optimizer, Custom):
        return optimizer.signature(trainable_shapes(recipe.spec), steps)
    return None
