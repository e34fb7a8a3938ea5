"""Evaluation sets: what an entry of `eval_data` means, with settings of its own."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from catto_jax.data.examples import answer_of
from catto_jax.data.readers.open_questions import holds_open_questions, require_answers
from catto_jax.data.readers.storage import Source, absolute, as_source
from catto_jax.data.ready_made import with_ready_made_settings
from catto_jax.data.settings import as_rows
from catto_jax.inference.answering import ToAnswer
from catto_jax.inference.scoring import ToScore
from catto_jax.inference.set_names import Definition, named_entries
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.runtime import files, flag_files
from catto_jax.runtime.addresses import Address
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.settings import nearest

_OF_BOTH = {"columns", "choices", "question_template", "plain", "answer_cue", "shots", "shot_data"}
_OF_SCORE = {"answer_by", "as_chat", "length_norm", "max_length", "cape", "keep"}
_OF_GENERATE = {"grade", "answer_pattern", "max_new_tokens", "one_line", "stop", "num_samples"}
_OF_GENERATE |= {"temperature", "top_k", "top_p", "seed", "num_beams", "contrastive", "batch_size"}
_OF_GENERATE |= {"judge_model", "judge_base_url", "judge_temperature"}
_NOT_DECIDING = {"seed", "batch_size"}  # A user may take them for flags of scoring too.
_SETTINGS = {"data", *_OF_BOTH, *_OF_SCORE, *_OF_GENERATE}

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    """`catto.score(model, data, **keywords)` measures it, or `catto.generate` if it `generates`.

    Attributes:
        name: Suits a folder's name.
        data: With an absolute path, as is `shot_data` among the keywords.
        keywords: The settings that were given, or that its ready-made set has.
        content: The rows, as they are asked.
    """

    name: str
    data: Source
    keywords: Mapping[str, Any]
    content: ToScore | ToAnswer = dataclasses.field(repr=False, compare=False)

    @property
    def generates(self) -> bool:
        return isinstance(self.content, ToAnswer)

    @property
    def holds_pairs(self) -> bool:
        return isinstance(self.content, ToScore) and self.content.holds_pairs

    @property
    def fingerprint(self) -> str:
        """Changes with the rows and the settings, but not with where the files are."""
        settings = {k: v for k, v in self.keywords.items() if k != "shot_data"}
        content = self.content
        more = content.kept if isinstance(content, ToScore) else content.grader.identity
        return files.digest(content.records, more, settings)

    def as_flag_file(self) -> str:
        return flag_files.render_values({"data": str(self.data), **self.keywords})


def resolve_sets(
    entries: Sequence[str], defaults: Mapping[str, Any] = {}
) -> dict[str, EvaluationSet]:
    """Reads and checks every set. No model is needed.

    Args:
        entries: Each is `SOURCE`, `FILE.cfg` or `@READY_MADE`, after `NAME=` if it is to be named.
        defaults: Flags for the plain sources. A flag file or a ready-made set has only its own.
    """
    return {name: read_set(name, each, defaults) for name, each in named_entries(entries).items()}


def read_set(name: str, definition: Definition, defaults: Mapping[str, Any] = {}) -> EvaluationSet:
    with naming_set(name):
        given = _own_settings(definition)
        data = absolute(as_source(given.pop("data"), f"eval_data[{name!r}]"))
        is_ready_made = bool(Address.of(str(data)).ready_made)
        inherited = {} if is_ready_made or is_given_as_settings(definition) else defaults
        generates = _generates(data, given, inherited)
        kind = GenerateSettings if generates else ScoreSettings
        taken = _OF_BOTH | (_OF_GENERATE if generates else _OF_SCORE)
        keywords = {k: v for k, v in inherited.items() if k in taken} | given
        keywords = with_ready_made_settings(kind, keywords | {"data": data})
        if "shot_data" in keywords:
            keywords["shot_data"] = absolute(as_rows(keywords["shot_data"], "shot_data"))
        options = cast(ScoreSettings | GenerateSettings, kind.of(keywords))

        content: ToScore | ToAnswer
        if isinstance(options, GenerateSettings):
            content = ToAnswer.read(options)
            _check_open_questions(content, is_ready_made or bool(given.keys() & _OF_GENERATE))
        else:
            content = ToScore.read(options)
            for question in content.questions:
                answer_of(question)
    recorded, shots = options.recorded(), options.shot_data
    settings = {key: recorded[key] for key in keywords if key not in ("data", "shot_data")}
    if settings.get("grade", "").endswith(".py"):
        settings["grade"] = str(files.local_path(settings["grade"]).absolute())
    return EvaluationSet(name, data, settings | ({"shot_data": shots} if shots else {}), content)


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
    for name in sorted(given.keys() - _SETTINGS):
        hint = f"Did you mean `{near}`?" if (near := nearest(name, _SETTINGS)) else "Remove it."
        raise BadKeyword(f"`{name}` does not say how a set is read, asked or graded. {hint}")
    if "data" not in given:
        raise UserError("its settings name no `data`. Add that flag.")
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
    """Its own flags say so, or else its rows: questions with no options are generated."""
    scoring, generating = (sorted(given.keys() & own) for own in (_OF_SCORE, _OF_GENERATE))
    if scoring and generating:
        raise UserError(
            f"`{scoring[0]}` is for scoring options, and `{generating[0]}` for generating "
            "answers. Keep one kind."
        )
    if set(generating) - _NOT_DECIDING:
        return True
    reading = {k: v for k, v in {**inherited, **given}.items() if k in _OF_BOTH | _OF_SCORE}
    reading = {k: v for k, v in reading.items() if k not in ("shots", "shot_data", "answer_cue")}
    is_open = holds_open_questions(data, ScoreSettings.of(reading))
    if is_open and scoring:
        raise UserError(
            f"`{scoring[0]}` is for scoring options, and {data} lists none. Remove that flag to "
            "generate answers, or name the options with `columns` or `choices`."
        )
    if generating and not is_open:
        raise UserError(
            f"`{generating[0]}` is for generating answers, and {data} would be scored. Remove that "
            "flag or, to generate, add `max_new_tokens`."
        )
    return is_open


def _check_open_questions(content: ToAnswer, asked_for: bool) -> None:
    questions = content.records
    require_answers([q for q in questions if not content.grader.can_grade(q)], "evaluation")
    if asked_for:
        return
    # Else a file whose options went unread would get a figure that means nothing.
    if all(len(answer) == 1 for question in questions for answer in question.answers):
        raise UserError(
            f"{questions[0].where}: the answers look like labels, but there are no 'choices'. Name "
            "your fields with `columns`, or list the options with `choices`. To generate answers, "
            "give the set a flag file with `grade`."
        )
    _log.info("%s lists no options, so answers are generated and graded.", content.options.data)
