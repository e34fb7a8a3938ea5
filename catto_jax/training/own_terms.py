"""The user's own terms, from a list or a file, with the weights and settings given for them."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import FOUND_NAMES, declared, of_type, unknown_keyword
from catto_jax.training.settings import ObjectiveSettings, TrainSettings
from catto_jax.training.terms import Term

MOST_BYTES = 2**20

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OwnTerms:
    terms: tuple[Term, ...] = ()
    file: str = ""  # That they came from, if any.
    text: str | None = None  # Of that file.

    def __str__(self) -> str:
        return self.file

    @classmethod
    def of(cls, settings: ObjectiveSettings) -> "OwnTerms":
        """Those that the settings name, with their `term_settings`."""
        own = cls.read(settings.terms) if isinstance(settings.terms, str) else settings.terms
        return own._with_values(settings.term_settings)

    @classmethod
    def read(cls, name: str) -> "OwnTerms":
        """The file is run, so name only one that you trust. No name gives no terms."""
        if not name:
            return cls()
        if not (path := files.local_path(name)).is_file():
            raise UserError(f"`terms={name!r}` is not a file. Name a Python file that sets TERMS.")
        text = files.read_text(path, MOST_BYTES)
        if (terms := files.run_python(path).get("TERMS")) is None:
            raise UserError(f"{path} does not set TERMS. Add TERMS = [catto.Term(NAME, FUNCTION)].")
        return cls(cls.checked(terms, f"{path}: TERMS").terms, name, text)

    @classmethod
    def checked(cls, given: Any, called: str) -> "OwnTerms":
        terms = tuple(given) if isinstance(given, Iterable) else (given,)
        for number, term in enumerate(terms):
            if not isinstance(term, Term):
                raise UserError(
                    f"{called} holds {term!r:.80}. Make each a catto.Term(NAME, FUNCTION)."
                )
            if any(term.name == earlier.name for earlier in terms[:number]):
                raise term.fault("is named twice. Give each term a name of its own.")
            if f"{term.name}_weight" in declared(TrainSettings):
                raise term.fault("has the name of a built-in term. Give it another.")
        own = cls(terms)
        for term, name in own._settings:
            if (term, name) not in own._keywords.values():
                message = "`%s` is taken, so it does not reach the setting %r of the term %r."
                _log.warning(message, _keyword(term, name), name, term.name)
        return own

    @property
    def values(self) -> dict[str, float]:
        """By keyword: each setting, and each weight that is no schedule."""
        return {
            keyword: float(term.settings[name]) if name else term.weight_at(0)
            for keyword, (term, name) in self._keywords.items()
            if name or not callable(term.weight)
        }

    @property
    def _settings(self) -> list[tuple[Term, str]]:
        return [(term, name) for term in self.terms for name in term.settings]

    @functools.cached_property
    def _keywords(self) -> dict[str, tuple[Term, str]]:
        """For each, the term and its setting's name, which is empty for the weight."""
        found = {f"{term.name}_weight": (term, "") for term in self.terms}
        for term, name in self._settings:
            if (keyword := _keyword(term, name)) not in declared(TrainSettings):
                found.setdefault(keyword, (term, name))
        FOUND_NAMES.update(found)
        return found

    def _with_values(self, values: Mapping[str, Any]) -> "OwnTerms":
        terms = {term.name: term for term in self.terms}
        for keyword, given in values.items():
            if keyword not in self._keywords:
                raise unknown_keyword(keyword, [*self._keywords, *declared(TrainSettings)])
            if given is None:
                continue
            term, name = self._keywords[keyword]
            term, value = terms[term.name], of_type(float, given, keyword)
            change: Any = (
                {"settings": {**term.settings, name: value}} if name else {"weight": value}
            )
            terms[term.name] = dataclasses.replace(term, **change)
        return dataclasses.replace(self, terms=tuple(terms.values()))


def _keyword(term: Term, setting: str) -> str:
    return f"{term.name}_{setting}".lower()
