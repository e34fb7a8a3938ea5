"""A run's held-out sets: split off its training data if need be, and tokenised."""

import dataclasses
import itertools
import os
from collections.abc import Sequence

import numpy as np

from catto_jax.data.examples import LONG_PROMPT, Tally, usable_pairs
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.readers.slices import shuffled
from catto_jax.data.readers.sources import Records, check_ids
from catto_jax.data.readers.storage import InMemory, Source
from catto_jax.data.records import OpenQuestion, Pair, Question, prompt_identity
from catto_jax.data.settings import DataSettings
from catto_jax.data.streaming import StreamedRecords
from catto_jax.inference.answering import QuestionsToAnswer
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.local_scoring import fitting_options
from catto_jax.inference.responses import prompt_tokens
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.sets import EvaluationSet, naming_set
from catto_jax.inference.settings import ScoreSettings
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.store import Store
from catto_jax.training.settings import TrainSettings

SHARE_NAME = "held_out"  # Of the set that `held_out_share` makes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalSet(EvaluationSet):
    """A set as one model reads it."""

    # The usable pairs; or one for each asking or open question, and None where that is too long.
    tokens: Sequence[Example | None]
    limit: int  # On a prompt with one response.
    tally: Tally

    @property
    def examples(self) -> list[Example]:
        return [example for example in self.tokens if example]

    @property
    def fingerprint(self) -> str:
        """Stored results carry it, so a setting counts only where it is not the default."""
        content, tokens = self.content, fingerprint(self.examples)
        if isinstance(content, QuestionsToAnswer):
            settings, grade = content.settings, content.settings.recorded()["grade"]
            grading = grade, settings.answer_pattern, settings.stop, settings.one_line
            asked = tokens, content.records, content.decodings, settings.seed
            return files.digest(*asked, grading, content.grader.identity)
        if not content.holds_pairs and any(map(_has_nested_options, self.examples)):
            tokens = files.digest(tokens, "an option without the longer ones that it begins")
        if content.holds_pairs or (
            content.settings.length_norm == "none" and not any(content.kept)
        ):
            return files.digest(tokens, content.questions)
        return files.digest(tokens, content.questions, content.settings.length_norm, content.kept)


def _has_nested_options(question: Example) -> bool:
    options = sorted({tokens.tobytes() for tokens in question.responses})
    return any(later.startswith(option) for option, later in itertools.pairwise(options))


def prepare_set(each: EvaluationSet, model: LanguageModel, run_limit: int, store: Store) -> EvalSet:
    """The run's length limit is for pairs alone. Questions have the model's context."""
    content, source = each.content, str(each.data)
    tally = Tally(source, len(content.records))
    tokens: Sequence[Example | None]
    with naming_set(each.name):
        if isinstance(content, QuestionsToAnswer):
            limit = model.spec.max_length
            room = limit - content.settings.max_new_tokens
            prompts = prompt_tokens(model, content.records)
            tokens = [Example(prompt, ()) if len(prompt) <= room else None for prompt in prompts]
            places = [question.where for question in content.records]
        elif content.holds_pairs:
            limit = model.limited_to(content.settings.max_length or run_limit).max_length
            tokens, tally = usable_pairs(
                source, content.records, model.encoder, limit, store, seed=0
            )
            return EvalSet(**vars(each), tokens=tokens, limit=limit, tally=tally)
        else:
            limit = model.limited_to(content.settings.max_length).max_length
            asked = content.askings()
            tokens = fitting_options(asked, model, limit, store)
            places = [question.where for question in asked]
        too_long = (where for where, own in zip(places, tokens, strict=True) if not own)
        for where in dict.fromkeys(too_long):
            tally.note(LONG_PROMPT, where)
        if not tally.used:
            raise UserError(
                f"{tally} The limit is {limit} tokens. Shorten the prompts, or change the set's "
                "own `max_length` or `max_new_tokens`."
            )
    return EvalSet(**vars(each), tokens=tokens, limit=limit, tally=tally)


def split_off_share(
    source: Source, records: Records, settings: TrainSettings
) -> tuple[Records, EvaluationSet]:
    """The rows to train on, and the set of the others. Rows with one prompt stay together.

    `seed` has no part in it, so that the runs of a sweep are measured on the same rows.
    """
    count = round(settings.held_out_share * len(records))
    drawn = {prompt_identity(records[i]) for i in shuffled(np.arange(len(records)))[:count]}
    held_out = [record for record in records if prompt_identity(record) in drawn]
    if not 0 < len(held_out) < len(records):
        raise UserError(
            f"`held_out_share={settings.held_out_share}` holds out {len(held_out)} of the "
            f"{len(records)} row(s) of {source}. Choose a share that leaves rows on both sides."
        )
    check_ids(record for record in held_out if isinstance(record, Question))
    data = InMemory(f"The held-out share of {source}", held_out)
    asked = settings.part(ScoreSettings, DataSettings, data=data)
    content = RowsToScore(asked, held_out, [{} for _ in held_out])
    kept = [record for record in records if prompt_identity(record) not in drawn]
    return kept, EvaluationSet(SHARE_NAME, content)


def overlap_warnings(trained: Records, sets: Sequence[EvaluationSet]) -> list[str]:
    """A row is known by its prompt or, since a set may word it otherwise, by its file and line."""
    if not sets:
        return []
    held = () if isinstance(trained, StreamedRecords) else trained
    prompts, places = set(map(prompt_identity, held)), {os.path.abspath(r.where) for r in held}

    def is_trained(record: Pair | Question | OpenQuestion) -> bool:
        if isinstance(trained, StreamedRecords):
            return trained.has_prompt_of(record)
        return prompt_identity(record) in prompts or os.path.abspath(record.where) in places

    warnings = []
    for each in sets:
        records = each.content.records
        if seen := [record for record in records if is_trained(record)]:
            warnings.append(
                f"The set {each.name!r}: {len(seen)} of its {len(records)} rows have a prompt that "
                f"is also trained on (first: {seen[0].where}), so its figures are not those of "
                "unseen data. Take slices that do not overlap, or use `held_out_share`."
            )
    return warnings
