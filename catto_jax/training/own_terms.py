"""The user's own terms, from a list or a file, with the weights that flags give them."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from catto_jax.options import TrainOptions, flag_fields, flagfile
from catto_jax.options.training import TermWeights
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.training.terms import Term

MOST_BYTES = 2**20


class OwnTerms(NamedTuple):
    terms: tuple[Term, ...] = ()
    file: str = ""  # That they came from, if any.
    text: str | None = None  # Of that file.

    @classmethod
    def read(cls, name: str) -> "OwnTerms":
        """The file is run, so name only one that you trust. No name gives no terms."""
        if not name:
            return cls()
        if not (path := files.local_path(name)).is_file():
            raise UserError(f"--terms={name} is not a file. Name a Python file that sets TERMS.")
        text = files.read_text(path, MOST_BYTES)
        if (terms := files.run_python(path).get("TERMS")) is None:
            raise UserError(f"{path} does not set TERMS. Add TERMS = [catto.Term(NAME, FUNCTION)].")
        return cls(_checked(terms, f"{path}: TERMS"), name, text)

    @classmethod
    def of(cls, given: Any) -> "OwnTerms":
        """From what `train` takes as `terms`."""
        if isinstance(given, str | os.PathLike):
            return cls.read(os.fspath(given))
        return given if isinstance(given, OwnTerms) else cls(_checked(given or (), "terms"))

    def weighted(self, weights: TermWeights) -> "OwnTerms":
        """With those weights in place of the terms' own."""
        given, names = dict(weights), [term.name for term in self.terms]
        for name in sorted(given.keys() - {*names}):
            known = [*(f"{n}_weight" for n in names), *(f.name for f in flag_fields(TrainOptions))]
            raise flagfile.unknown_flag(f"{name}_weight", known)
        terms = (dataclasses.replace(t, weight=given.get(t.name, t.weight)) for t in self.terms)
        return self._replace(terms=tuple(terms))

    @property
    def constant_weights(self) -> TermWeights:
        """Those that are no schedule, and so can be written as flags."""
        return tuple(sorted((t.name, t.weight_at(0)) for t in self.terms if not callable(t.weight)))


def _checked(given: Any, called: str) -> tuple[Term, ...]:
    terms = tuple(given) if isinstance(given, Iterable) else (given,)
    flags = {field.name for field in flag_fields(TrainOptions)}
    for number, term in enumerate(terms):
        if not isinstance(term, Term):
            raise UserError(f"{called} holds {term!r:.80}. Make each a catto.Term(NAME, FUNCTION).")
        if any(term.name == earlier.name for earlier in terms[:number]):
            raise term.fault("is named twice. Give each term a name of its own.")
        if f"{term.name}_weight" in flags:
            raise term.fault("has the name of a built-in term. Give it another.")
    return terms
