"""Whether a user's term is sound: one that is not would give wrong numbers, and no error."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from catto_jax.training.pairs import Pairs, Responses
from catto_jax.training.programs import LEARNED, Program, made_up_pairs, program_of, with_gradient
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import OF_REFERENCE

_SIGNATURES: dict[object, list[float]] = {}  # So that a sweep checks each term once.


def check_term(term: Term, starts_as_reference: bool) -> list[float]:
    """Refuses a term that is not finite, or whose values would depend on the packing.

    Returns its values and slopes on some made-up pairs, by which a resumed run knows it again.
    """
    program = program_of(term)
    key = program, starts_as_reference, tuple(term.settings.items())
    if key not in _SIGNATURES:
        _SIGNATURES[key] = _check(term, program, starts_as_reference)
    return _SIGNATURES[key]


def _check(term: Term, program: Program, starts_as_reference: bool) -> list[float]:
    compiled = with_gradient(term, program.fields)
    made_up = functools.partial(made_up_pairs, columns=program.columns)

    def tried(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = compiled(pairs, {k: float(v) for k, v in term.settings.items()})
        return np.asarray(values), np.stack(jax.tree.leaves(slopes))

    pairs = made_up(0)
    trials = [pairs, made_up(0, drift=0.0)] if starts_as_reference else [pairs]
    # A formula may be finite on a column's real values alone. The first update shows that.
    for each in () if program.columns else trials:
        for what, found in zip(("is", "has a gradient that is"), tried(each), strict=True):
            if not np.isfinite(found).all():
                when = "" if each is pairs else " while the model equals its reference, as at first"
                raise term.fault(
                    f"{what} not finite{when}. Keep each log, root and division away from 0."
                )

    def gives_the_same(changed: Pairs) -> bool:
        return bool(np.isclose(tried(changed)[0][0], tried(pairs)[0][0], 1e-5, 1e-6, True))

    other = made_up(1)
    if not gives_the_same(jax.tree.map(lambda a, b: np.concatenate([a[:1], b[1:]]), pairs, other)):
        raise term.fault(
            "lets one pair's value depend on other pairs, and which pairs come together depends "
            "on their packing. Do not reduce or index along the first axis."
        )
    chosen, rejected = map(_other_padding, (pairs.chosen, pairs.rejected))
    if not gives_the_same(dataclasses.replace(pairs, chosen=chosen, rejected=rejected)):
        raise term.fault(
            "counts the padding after a response's end. Reduce with pairs.chosen.sum(x) or "
            ".mean(x), or leave it out with pairs.chosen.mask."
        )
    signature = []
    for each in (pairs, made_up(2, spread=8.0, drift=10.0)):
        values, slopes = tried(each)
        signature += [*values, *np.abs(slopes).sum(axis=(1, 2))]
    return np.nan_to_num(np.array(signature, np.float32)).tolist()


def _other_padding(responses: Responses) -> Responses:
    def changed(name: str) -> Float[Any, "pairs tokens"]:
        values = getattr(responses, name)
        return np.where(responses.mask, values, values[:, 1:2])

    names = (*LEARNED, *OF_REFERENCE.values())
    return dataclasses.replace(responses, **{name: changed(name) for name in names})
