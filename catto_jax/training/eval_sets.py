"""Held-out sets: their names, and their rows as examples."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from catto_jax.data import examples as prepare
from catto_jax.data.packing import Example, fingerprint
from catto_jax.data.readers.sources import Records
from catto_jax.data.records import Pair, Question
from catto_jax.data.tokens import Encoder
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

_NAME = r"\w[\w.-]*"  # It names a folder.


def check_set_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UserError(
            f"A held-out set cannot be called {name!r:.80}. Use letters, digits, _ and -."
        )
    return name


def named_sources(entries: Sequence[str]) -> dict[str, str]:
    """`--eval_data` by name. A set that is given no name takes its file's."""
    sources: dict[str, str] = {}
    for entry in entries:
        if match := re.fullmatch(rf"({_NAME})\s*=\s*(.+)", entry):
            name, source = match.groups()
        else:
            name, source = re.sub(r"[^\w-]+", "_", Path(entry).stem) or "eval", entry
        if not _same_place(sources.setdefault(name, source), source):
            raise UserError(
                f"--eval_data has two sets called {name!r}. Write NAME=SOURCE for each."
            )
    return sources


def _same_place(a: str, b: str) -> bool:
    return files.local_path(a).resolve() == files.local_path(b).resolve()


@dataclasses.dataclass(frozen=True)
class EvalSet:
    name: str
    examples: list[Example]
    questions: list[Question]  # One for each example; none if the examples are pairs.
    tally: prepare.Tally

    @property
    def fingerprint(self) -> str:
        return files.digest(fingerprint(self.examples), self.questions)


def prepare_set(
    name: str, source: str, records: Records, encoder: Encoder, limit: int, cache: Path | None
) -> EvalSet:
    if isinstance(records[0], Pair):
        examples, tally = prepare.usable_pairs(source, records, encoder, limit, cache, seed=0)
        return EvalSet(name, examples, [], tally)
    questions = cast(list[Question], records)
    kept = EvalSet(name, [], [], prepare.Tally(source, len(questions)))
    for question, example in zip(
        questions, prepare.option_examples(questions, encoder, cache), strict=True
    ):
        if prepare.truncate(example, limit) is example:
            kept.examples.append(example)
            kept.questions.append(question)
        else:
            kept.tally.note(prepare.LONG_PROMPT, question.where)
    kept.tally.require_rows()
    return kept
