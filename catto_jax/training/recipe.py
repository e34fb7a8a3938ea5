"""How a model is trained, whatever rows it is given: models, terms, optimiser and shapes."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax

from catto_jax.data.examples import answer_of
from catto_jax.data.packing import Batch, Example
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair, Question
from catto_jax.data.streaming import StreamedRecords
from catto_jax.inference.batching import choose_shape, device_batches
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.settings import ModelSettings
from catto_jax.inference.trunk import trunk_layers
from catto_jax.models.decoder import Model, Weights
from catto_jax.models.lora import new_adapters, trainable_shapes
from catto_jax.models.sharding import device_bytes
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import declared
from catto_jax.store import Store
from catto_jax.training.folder import Record, RunFolder, by_name
from catto_jax.training.memory import needs_remat
from catto_jax.training.objective import Objective
from catto_jax.training.optimizers import ADAMW_SETTINGS, AdamW, Custom, Optimizer
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.programs import traced_form
from catto_jax.training.settings import TrainSettings
from catto_jax.training.stages import Schedule
from catto_jax.training.term_checks import check_term
from catto_jax.training.unpacking import packed_sides

_log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Pairs that share a table. It has one size, so that the update compiles once."""

    pairs: list[Example]  # Filled up with repeats of the first, which no batch holds.
    examples: list[Example]  # The same, without the responses that the objective does not read.
    batches: list[Batch]


class Packed(NamedTuple):
    """One update's data."""

    step: int
    objective: Objective
    pairs: Sequence[Example]
    groups: list[Group]


class Recipe:
    """All that an update needs but its pairs. A subclass's constructor ends with `_complete`."""

    folder: RunFolder | None = None  # Without one, a stage of training keeps nothing on disk.

    def __init__(self, settings: TrainSettings, start: LanguageModel, schedule: Schedule) -> None:
        """Opens and checks the models. `start` has the encoder that it is trained with."""
        self.settings = dataclasses.replace(settings, dtype=start.spec.dtype)
        self.start, self.schedule = start, schedule
        self.spec = with_lora(start.limited_to(settings.max_length), settings)
        programs = (each for objective in schedule.objectives.values() for each in objective.used)
        for each in () if self.spec.architecture.experts else programs:
            if "imbalance" in each.fields:
                raise UserError(
                    f"The term {each.name!r} reads the router's balance, and {start.name} has no "
                    f"experts. Leave out `{each.name}_weight`, or set it to 0."
                )
        self.reference: LanguageModel | None = None  # Unless a term reads it.
        if schedule.reads_reference:
            other = settings.reference_model
            self.reference = start.partner(other, "reference_model") if other else start
        elif settings.reference_model:
            _log.warning("`reference_model` is not used: no term of this run reads a reference.")
        self.optimizer: Optimizer = Custom(settings.optimizer) if settings.optimizer else AdamW()
        if isinstance(self.optimizer, Custom):
            self.optimizer.check(trainable_shapes(self.spec))

    def _complete(
        self, groups: list[list[Example]], tokens: str, terms: dict[str, list[float]], store: Store
    ) -> None:
        """Once the settings are final, for updates like the `groups`.

        `tokens` is the fingerprint of what is trained on, and `terms` is from `check_terms`.
        """
        settings, start, reference = self.settings, self.start, self.reference
        self.store, self.shape = store, choose_shape(self.spec, groups, settings.row_length)
        remat, own = settings.remat == "always", OwnTerms.of(settings)
        if settings.remat == "auto":
            remat = any(hosts.gather(needs_remat(self.spec, self.shape, device_bytes())))
        self.spec = dataclasses.replace(self.spec, remat=remat)

        # Hashing trained weights takes time.
        is_kept = (
            store.keeps or self.folder or jax.process_count() > 1 or reference not in (start, None)
        )
        fingerprints = {
            "model": start.fingerprint if is_kept else None,
            "reference": reference.fingerprint if reference and is_kept else None,
            "tokens": tokens,
            "terms": own.text and files.digest(own.text),
        }
        programs = {term.name: traced_form(term) for term in own.terms if term.is_used}
        hosts.require_alike(
            {"The config's hash": fingerprints["model"], "`dtype`": self.spec.dtype}
            | {"The hash of `terms`": fingerprints["terms"], "The terms": sorted(programs)}
        )
        for each in filter(None, (start, reference)):
            each.check_weights()
        optimizer = self.optimizer_signature(settings.max_steps) if self.folder else None
        self.record = Record(
            by_name(settings), fingerprints, terms, optimizer, programs, start.encoder.verbatim
        )

    def optimizer_signature(self, steps: int) -> dict[str, Any] | None:
        """By which a resume knows an optimiser from Python."""
        if isinstance(self.optimizer, Custom):
            return self.optimizer.signature(trainable_shapes(self.spec), steps)
        return None

    @property
    def starts_as_reference(self) -> bool:
        hashes = self.record.fingerprints  # Both are None if the two are one model, unhashed.
        return self.reference is not None and hashes["model"] == hashes["reference"]

    @property
    def drifts_from_start(self) -> bool:
        """Where no term reads a reference, drift is measured from the starting model."""
        return not self.reference or self.starts_as_reference

    def with_ties(self, figures: dict[str, Any], done: int) -> dict[str, Any]:
        """Until an update moves the model from its reference, the monitor knows some figures."""
        has_rates = isinstance(self.optimizer, AdamW)
        rates = (self.schedule.learning_rate(n) if has_rates else 1 for n in range(1, done + 1))
        is_tied = self.starts_as_reference and not any(rates)
        return self.schedule.monitor.at_reference(figures) if is_tied else figures

    @property
    def longest_pair(self) -> int:
        """The length limit of all that the reference model reads."""
        return self.spec.max_length

    def starting_weights(self) -> Weights:
        if self.spec.lora_rank:
            return new_adapters(self.spec, self.settings.seed)
        return self.start.trainable_weights()

    def load_reference(self, frozen: Weights) -> Model:
        """The starting weights or another model's, never a checkpoint's."""
        reference, is_start = self.reference or self.start, self.drifts_from_start
        spec = dataclasses.replace(
            reference.spec,
            max_length=self.longest_pair,
            attention=self.spec.attention,
            trunk_layers=self.spec.trunk_layers if is_start else 0,
        )
        return Model(spec, frozen if is_start and frozen else reference.borrowed_weights())

    def pack(self, step: int, pairs: Sequence[Example]) -> Packed:
        objective = self.schedule.objectives[self.schedule.locate(step)[0]]
        size, groups = self.settings.batch_size, []
        for first in range(0, len(pairs), size):
            own = pairs[first : first + size]
            filled = [*own, *[own[0]] * (size - len(own))]
            examples = packed_sides(filled, objective.reads_rejected)
            batches = device_batches(self.spec, examples[: len(own)], self.shape)
            groups.append(Group(filled, examples, batches))
        return Packed(step, objective, pairs, groups)


def resolved(settings: TrainSettings) -> TrainSettings:
    """With the terms read, once, and with a loaded model's own settings. It opens no model."""
    own, model = OwnTerms.of(settings), local_model(settings)
    changes: dict[str, Any] = model.settings.keywords(ModelSettings) | {"model": model}
    changed = (
        n for n in ADAMW_SETTINGS if getattr(settings, n) != declared(TrainSettings)[n].default
    )
    if settings.optimizer and (unused := [f"`{name}`" for name in changed]):
        _log.warning("Not used, since the optimizer has its own: %s.", ", ".join(unused))
    # A setting that was not given is not recorded, so that an edited file of terms can change it.
    values = {
        k: v for k, v in own.values.items() if k.endswith("_weight") or k in settings.term_settings
    }
    return dataclasses.replace(settings, **changes, terms=own, term_settings=values)


def check_terms(settings: TrainSettings, schedule: Schedule) -> dict[str, list[float]]:
    """Refuses a term of the user's that is unsound. Returns each one's signature."""
    if not any(objective.terms for objective in schedule.objectives.values()):
        _log.warning("Every term has the weight 0, so the model will learn nothing.")
    used = (term for term in schedule.own_terms if term.is_used)
    return {term.name: check_term(term, not settings.reference_model) for term in used}


def check_records(records: Records, objective: Objective) -> None:
    for record in _at_hand(records):
        if not isinstance(record, Pair):
            answer_of(cast(Question, record))
        elif record.rejected is None and objective.reads_rejected:
            raise UserError(
                f"{record.where}: no 'rejected' response, which the term "
                f"{objective.rejected_readers[0]!r} reads. Add it or name your field with "
                "`columns`, or train SFT alone: `dpo_weight=0`, `calibration='none'` and "
                "`sft_weight=1`."
            )


def _at_hand(records: Records) -> Records:
    return [records[0]] if isinstance(records, StreamedRecords) else records


def for_records(model: LanguageModel, records: Records, settings: TrainSettings) -> LanguageModel:
    """Training on chats makes a chat model of a base model."""
    has_chats = settings.as_chat or any(isinstance(each.prompt, list) for each in _at_hand(records))
    return model.with_encoder(model.encoder.taught_chats()) if has_chats else model


def with_lora(spec: ModelSpec, settings: TrainSettings) -> ModelSpec:
    return dataclasses.replace(
        spec,
        lora_rank=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        trunk_layers=trunk_layers(spec, settings.lora_layers),
    )
