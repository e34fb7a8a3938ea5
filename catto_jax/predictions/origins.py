"""What a line of predictions says of where it came from: which model, asked in which way."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from catto_jax.data.readers.cells import parse_cell
from catto_jax.data.records import OpenQuestion, Question, Request
from catto_jax.runtime.settings import Settings, declared

FIELD, ESTIMATOR = "made_by", "estimator"
# The settings that change a confidence. An origin holds those that are not at their defaults.
ASKING = (
    *("answer_by", "question_template", "plain", "answer_cue", "shots", "cape"),
    *("length_norm", "litcab"),
)
DECODING = (
    *("num_samples", "temperature", "top_k", "top_p", "num_beams", "contrastive"),
    *("max_new_tokens", "one_line", "stop", "answer_pattern"),
)

# `model` is its identity. Besides settings it may hold `grade`, the rule that read a generated
# answer; `lists_options`; `prompt`, the kind that a row brought along; `worked`, the shots;
# `calibrator`, the method that was applied; and the `estimator` names, with their `similarity` and
# `costs`.
Origin = dict[str, Any]


def asked_by(settings: Settings) -> Origin:
    """Those of the settings that change a confidence, and are not at their defaults."""
    given = {
        name: value
        for name, each in declared(type(settings)).items()
        if name in (*ASKING, *DECODING) and (value := getattr(settings, name)) != each.default
    }
    return given | ({"litcab": True} if "litcab" in given else {})


def of_questions(
    model: str, settings: Settings, questions: Sequence[Question | OpenQuestion]
) -> list[Origin]:
    """One for each question. Shots are long, so only the first origin spells them out."""
    shared = {"model": model} | asked_by(settings)
    found = [shared | _of_prompt(question) for question in questions]
    if shared.get("shots"):
        cue = settings.recorded()["answer_cue"].replace(r"\n", "\n")
        counts = collections.Counter(_worked(each, cue) for each in questions)
        ((worked, _),) = counts.most_common(1)
        found[0]["worked"] = worked if isinstance(worked, str) else list(map(list, worked))
    return found


def stamped(lines: Iterable[Mapping[str, Any]], origins: Iterable[Origin]) -> list[dict[str, Any]]:
    return [{**line, FIELD: origin} for line, origin in zip(lines, origins, strict=True)]


def parse(value: Any) -> Origin:
    """Empty for a field of that name which another tool wrote."""
    value = parse_cell(value)
    if not isinstance(value, Mapping) or not isinstance(value.get("model"), str):
        return {}
    return {name: each for name, each in value.items() if each is not None}


class Tally:
    """Counts the origins of a file's rows, which are mostly alike."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self.last: Origin = {}
        self._given: Any = None
        self._key = "{}"

    def add(self, value: Any) -> None:
        if value != self._given:
            self._given, self.last = value, parse(value)
            self._key = json.dumps(self.last, default=str)
        self._counts[self._key] += 1

    def summary(self) -> dict[str, Any]:
        """All the `models`, and how most rows were `asked`. Empty if no row says."""
        known = [json.loads(key) for key, _ in self._counts.most_common() if key != "{}"]
        if not known:
            return {}
        asked = {name: value for name, value in known[0].items() if name != "model"}
        if worked := next((origin["worked"] for origin in known if "worked" in origin), None):
            asked["worked"] = worked
        return {"models": sorted({origin["model"] for origin in known}), "asked": asked}


def differences(first: Origin, second: Origin) -> list[str]:
    """The settings that differ, unless only one of the two is of `generate`."""
    if ("grade" in first) != ("grade" in second):
        return ["command"]
    return [f"`{name}`" for name in (*ASKING, *DECODING) if first.get(name) != second.get(name)]


def estimators(origin: Origin) -> list[str]:
    """The first gave the confidence."""
    return str(origin.get(ESTIMATOR, "mean_token")).split(",")


def _of_prompt(question: Question | OpenQuestion) -> Origin:
    prompt, found = question.prompt, {}
    if isinstance(question, OpenQuestion):
        prompt = question.bare
        found = {"lists_options": True} if question.options else {}
    if isinstance(prompt, Request):
        return found
    return found | {"prompt": "text" if isinstance(prompt, str) else "messages"}


def _worked(question: Question | OpenQuestion, cue: str) -> str | tuple[tuple[str, str], ...]:
    """Each shot's request and reply; or of a prompt that is already plain, its opening."""
    if isinstance(question.prompt, Request):
        return question.prompt.shots
    assert isinstance(question, OpenQuestion) and isinstance(question.bare, Request)
    return str(question.prompt).removesuffix(question.bare.as_text(cue))
