"""Evaluation sets: what an entry of `eval_data` means, with settings of its own."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from catto_jax.data.examples import answer_of
from catto_jax.data.readers.open_questions import holds_open_questions, require_answers
from catto_jax.data.readers.storage import Source, absolute, as_source
from catto_jax.data.ready_made import with_ready_made_settings
from catto_jax.data.settings import DataSettings, as_rows
from catto_jax.inference.answering import QuestionsToAnswer
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.predict import generate, score
from catto_jax.inference.scoring import RowsToScore
from catto_jax.inference.set_names import Definition
from catto_jax.inference.settings import (
    AdjustedSettings,
    GenerateSettings,
    ModelSettings,
    ScoreSettings,
)
from catto_jax.predictions.returned import Lines
from catto_jax.runtime import files, flag_files
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import PathName, declared, nearest

# A set has the settings of `score` or `generate`, but for those of the model and of one call.
_OF_A_CALL = {*declared(ModelSettings), *declared(AdjustedSettings), "amateur_model", "output"}
_OF_A_CALL |= {
    "top_logprobs",
    "cache_states",
    "cache_dir",
    "lora_layers",
    "estimator",
    "similarity",
}
_OF_SCORE, _OF_GENERATE = (
    declared(kind).keys() - _OF_A_CALL for kind in (ScoreSettings, GenerateSettings)
)
_NOT_DECIDING = {"seed", "batch_size"}  # A user may take them for settings of scoring too.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    """Rows with the settings of `score`, or of `generate` if it `generates`.

    Attributes:
        name: Suits a folder's name.
        content: The rows as they are asked, with their settings.
        chosen: The settings that were given, or that its ready-made set has.
    """

    name: str
    content: RowsToScore | QuestionsToAnswer = dataclasses.field(repr=False)
    chosen: tuple[str, ...] = ()

    @property
    def settings(self) -> ScoreSettings | GenerateSettings:
        """Its `data` and `shot_data` work from any folder."""
        return self.content.settings

    @property
    def data(self) -> Source:
        return self.settings.data

    @property
    def generates(self) -> bool:
        return isinstance(self.content, QuestionsToAnswer)

    @property
    def holds_pairs(self) -> bool:
        return isinstance(self.content, RowsToScore) and self.content.holds_pairs

    @property
    def keywords(self) -> dict[str, Any]:
        """The `chosen` settings, as a file keeps them."""
        recorded = self.settings.recorded()
        values = {name: recorded[name] for name in self.chosen if name != "shot_data"}
        if values.get("grade", "").endswith(".py"):
            values["grade"] = str(files.local_path(values["grade"]).absolute())
        return values | ({"shot_data": shots} if (shots := self.settings.shot_data) else {})

    @property
    def content_key(self) -> str:
        """Changes with the rows and the settings, but not with where the files are."""
        settings = {k: v for k, v in self.keywords.items() if k != "shot_data"}
        content = self.content
        more = content.kept if isinstance(content, RowsToScore) else content.grader.identity
        return files.digest(content.records, more, settings)

    def as_flag_file(self) -> str:
        return flag_files.render_values({"data": str(self.data), **self.keywords})

    def with_settings(self, **changes: Any) -> "EvaluationSet":
        settings: Any = dataclasses.replace(self.settings, **changes)
        chosen = tuple(dict.fromkeys([*self.chosen, *changes]))
        with naming_set(self.name):
            return EvaluationSet(self.name, self.content.read(settings), chosen)

    def predict(self, model: LanguageModel, output: PathName | None = None) -> Lines:
        """`score` or `generate`, with its settings."""
        keywords = self.settings.keywords(type(self.settings))
        keywords.update(model.settings.keywords(ModelSettings), model=model, output=output)
        return generate(**keywords) if self.generates else score(**keywords)


def read_set(
    name: str,
    definition: Definition,
    defaults: Mapping[str, Any] = {},
    numbers: Collection[str] = (),
) -> EvaluationSet:
    """Reads and checks a set. No model is needed.

    `defaults` are for a plain source. A flag file, a mapping or a ready-made set has only its own.
    `numbers` names the numeric fields that a set of pairs must have.
    """
    with naming_set(name):
        given = _own_settings(definition)
        data = absolute(as_source(given.pop("data"), f"eval_data[{name!r}]"))
        is_ready_made = bool(Address.of(str(data)).ready_made)
        inherited = {} if is_ready_made or is_given_as_settings(definition) else defaults
        generates = _generates(data, given, inherited)
        taken = _OF_GENERATE if generates else _OF_SCORE
        keywords = {k: v for k, v in inherited.items() if k in taken} | given | {"data": data}
        keywords = with_ready_made_settings(
            GenerateSettings if generates else ScoreSettings, keywords
        )
        if "shot_data" in keywords:
            keywords["shot_data"] = absolute(as_rows(keywords["shot_data"], "shot_data"))

        content: RowsToScore | QuestionsToAnswer
        if generates:
            content = QuestionsToAnswer.read(GenerateSettings.of(keywords))
            _check_open_questions(content, is_ready_made or bool(given.keys() - _OF_SCORE))
        else:
            content = RowsToScore.read(ScoreSettings.of(keywords), numbers)
            for question in content.questions:
                answer_of(question)
    return EvaluationSet(name, content, tuple(key for key in keywords if key != "data"))


def is_given_as_settings(definition: Definition) -> bool:
    """Whether it is a flag file or a mapping, and not a source."""
    if isinstance(definition, str):
        return _is_flag_file(Address.of(definition))
    return isinstance(definition, Mapping)


@contextlib.contextmanager
def naming_set(name: str) -> Iterator[None]:
    """A mistake that is found in the block is reported with the set's name."""
    try:
        yield
    except UserError as error:
        error.args = (f"The set {name!r}: {error}",)
        raise


def _is_flag_file(address: Address) -> bool:
    return not address.ready_made and address.place.lower().endswith(".cfg")


def _own_settings(definition: Definition) -> dict[str, Any]:
    if isinstance(definition, Mapping):
        given = {name: value for name, value in definition.items() if value is not None}
    elif isinstance(definition, str) and _is_flag_file(address := Address.of(definition)):
        given = _read_flag_file(address)
    else:
        given = {"data": definition}
    known = _OF_SCORE | _OF_GENERATE
    for name in sorted(given.keys() - known):
        hint = f"Did you mean `{near}`?" if (near := nearest(name, known)) else "Remove it."
        raise BadKeyword(f"`{name}` does not say how a set is read, asked or graded. {hint}")
    if "data" not in given:
        raise UserError("its settings name no `data`. Add it.")
    return given


def _read_flag_file(address: Address) -> dict[str, Any]:
    """A slice of the file is one of its data. Paths start here, or else at the file's folder."""
    given = flag_files.keywords(
        flag_files.entries(address.place), [ScoreSettings, GenerateSettings]
    )
    for name in ("data", "shot_data"):
        if not given.get(name):
            continue
        source = Address.of(given[name])
        beside = source._replace(place=os.path.join(os.path.dirname(address.place), source.place))
        if source.place and not source.local() and beside.local():
            source = beside
        more = address.slices if name == "data" else ()
        given[name] = str(source._replace(slices=source.slices + more))
    if (grader := given.get("grade", "")).endswith(".py") and not os.path.exists(grader):
        given["grade"] = os.path.join(os.path.dirname(address.place), grader)
    return given


def _generates(data: Source, given: Mapping[str, Any], inherited: Mapping[str, Any]) -> bool:
    """Its own settings say so, or else its rows: questions with no options are generated."""
    scoring, generating = sorted(given.keys() - _OF_GENERATE), sorted(given.keys() - _OF_SCORE)
    if scoring and generating:
        raise UserError(
            f"`{scoring[0]}` is for scoring options, and `{generating[0]}` for generating "
            "answers. Keep one kind."
        )
    if set(generating) - _NOT_DECIDING:
        return True
    reading = {k: v for k, v in {**inherited, **given}.items() if k in declared(DataSettings)}
    is_open = holds_open_questions(data, DataSettings.of(reading))
    if is_open and scoring:
        raise UserError(
            f"`{scoring[0]}` is for scoring options, and {data} lists none. Remove it to "
            "generate answers, or name the options with `columns` or `choices`."
        )
    if generating and not is_open:
        raise UserError(
            f"`{generating[0]}` is for generating answers, and {data} would be scored. Remove it "
            "or, to generate, add `max_new_tokens`."
        )
    return is_open


def _check_open_questions(content: QuestionsToAnswer, asked_for: bool) -> None:
    questions = content.records
    require_answers([q for q in questions if not content.grader.can_grade(q)], "evaluation")
    if asked_for:
        return
    # Else a file whose options went unread would get a figure that means nothing.
    if all(len(answer) == 1 for question in questions for answer in question.answers):
        raise UserError(
            f"{questions[0].where}: the answers look like labels, but there are no 'choices'. Name "
            "your fields with `columns`, or list the options with `choices`. To generate answers, "
            "give the set its own `grade`, as in a flag file."
        )
    _log.info("%s lists no options, so answers are generated and graded.", content.settings.data)
