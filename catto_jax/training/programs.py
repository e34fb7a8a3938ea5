"""A term as the compiler sees it: what it computes and what it reads, by tracing it."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array

from catto_jax.runtime import files
from catto_jax.runtime.errors import first_line
from catto_jax.training.pairs import Pairs, PerPair, Responses, UnreadColumn
from catto_jax.training.terms import Term
from catto_jax.training.unpacking import NO_INPUTS, StageInputs

_PAIRS, _TOKENS, _VOCAB = 12, 19, 23  # Unequal, so that a wrong axis shows in the shape.
_LONG = 4099  # Tokens in a program's pairs, so that a slice such as [:, :100] is part of it.
_MOST_COLUMNS = 256  # Of one term.
# Runs store a term's slopes along these. Along the rest of `LEARNED`, only if it reads them.
_ALWAYS_SLOPED = ("token_logp", "rival_logp", "sum_squared_probs", "mean_logp")
LEARNED = (*_ALWAYS_SLOPED, "entropy", "kl", "imbalance")


@dataclasses.dataclass(frozen=True)
class Program:
    """A term's function as the compiler sees it. Equal programs share compiled code.

    Two are equal when their traced values and gradients are, whatever Python made them. So a
    function whose global variable has changed is a new program, and a fresh lambda is not.
    """

    name: str
    digest: str
    function: Callable[..., PerPair] = dataclasses.field(compare=False)
    settings: Mapping[str, float] = dataclasses.field(compare=False)  # Of any run that uses it.
    fields: frozenset[str] = dataclasses.field(compare=False)  # Of `Responses`, that it reads.
    reads_rejected: bool = dataclasses.field(compare=False)
    columns: tuple[str, ...] = dataclasses.field(compare=False)

    @property
    def reads_reference(self) -> bool:
        return any(name == "kl" or name.startswith("ref_") for name in self.fields)


def program_of(term: Term, inputs: StageInputs = NO_INPUTS) -> Program:
    """Traces the term and compiles nothing. Refuses one that fails or gives the wrong shape."""
    settings = {name: float(value) for name, value in term.settings.items()}
    try:
        pairs, program, result = _traced(term, settings, inputs)
        _, is_read = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
        paths = (path for path, _ in jax.tree.leaves_with_path(pairs))
        read = list(itertools.compress(paths, is_read))
        fields = frozenset(path[1].name for path in read if path[0].name in ("chosen", "rejected"))
        if (shape := getattr(result, "shape", None)) == (_PAIRS,):
            long = with_gradient(term, fields).trace(_lengthened(pairs), settings)
            lowered = long.lower(lowering_platforms=("cpu",))
    except Exception as error:  # The user's code may raise anything.
        raise term.fault(
            f"raised {type(error).__name__}: {first_line(error).rstrip('.')}. Correct its "
            "function, which must be one that JAX can trace."
        ) from error
    if shape != (_PAIRS,):
        given = "no array" if shape is None else f"the shape {shape}"
        raise term.fault(
            f"returns {given} for {_PAIRS} pairs of up to {_TOKENS} tokens. Return one value for "
            "each pair: pairs.chosen.mean(x) and .sum(x) go from tokens to pairs."
        )
    columns = tuple(sorted(pairs.columns))
    # The text does not say which of several alike inputs it takes, so the digest names them.
    named = [*columns, *sorted(map(jax.tree_util.keystr, read))]
    return Program(
        term.name,
        files.digest(lowered.as_text(), sorted(settings), named),
        term.function,
        settings,
        fields,
        reads_rejected=any(path[0].name == "rejected" for path in read),
        columns=columns,
    )


def _traced(term: Term, settings: dict[str, float], inputs: StageInputs) -> tuple[Pairs, Any, Any]:
    """Pairs with the columns that the term asks for, its jaxpr, and the shape of its result."""
    columns: list[str] = []
    while len(columns) <= _MOST_COLUMNS:
        pairs = made_up_pairs(0, inputs=inputs, columns=columns)
        try:
            traced, result = jax.make_jaxpr(
                lambda pairs, settings: term.function(pairs, **settings), return_shape=True
            )(pairs, settings)
        except UnreadColumn as unread:
            columns += unread.args
        else:
            return pairs, traced.jaxpr, result
    raise ValueError(f"it reads more than {_MOST_COLUMNS} columns")


def _lengthened(pairs: Pairs) -> Pairs:
    def long(values: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_PAIRS, _LONG)[: values.ndim], values.dtype)

    chosen, rejected = jax.tree.map(long, (pairs.chosen, pairs.rejected))
    return dataclasses.replace(pairs, chosen=chosen, rejected=rejected)


def traced_form(term: Term) -> dict[str, Any]:
    """What a run stores of a term. `program` changes with any constant, but also with `tracer`."""
    program = program_of(term)
    config = jax.config.values
    tracer = _tracer(config["jax_enable_x64"], config["jax_default_matmul_precision"])
    return {"program": program.digest, "settings": dict(program.settings), "tracer": tracer}


@functools.cache
def _tracer(*config: object) -> str:
    """Changes with JAX, with its `config`, and with the code of `Responses`."""

    def uses_all(pairs: Pairs) -> PerPair:
        side = pairs.chosen
        means = side.mean(side.confidence) + side.token_mean(side.correct)
        return means + (side.logp - side.ref_logp) / side.length

    return files.digest(jax.__version__, config, program_of(Term("all", uses_all)).digest)


def with_gradient(term: Term, fields: frozenset[str]) -> jax.stages.Wrapped:
    """A new function each time, since JAX would answer an old one from its caches."""
    names = [name for name in LEARNED if name in _ALWAYS_SLOPED or name in fields]

    def both(pairs: Pairs, settings: dict[str, Array]) -> tuple[PerPair, Any]:
        def values(learned: list[dict[str, Array]]) -> PerPair:
            chosen, rejected = (
                dataclasses.replace(side, **own)
                for side, own in zip((pairs.chosen, pairs.rejected), learned, strict=True)
            )
            changed = dataclasses.replace(pairs, chosen=chosen, rejected=rejected)
            return term.function(changed, **settings).astype(jnp.float32)

        sides = (pairs.chosen, pairs.rejected)
        found, pull_back = jax.vjp(values, [{n: getattr(s, n) for n in names} for s in sides])
        return found, pull_back(jnp.ones_like(found))

    return jax.jit(both)


def made_up_pairs(
    seed: int,
    spread: float = 1.5,
    drift: float = 0.3,
    inputs: StageInputs = NO_INPUTS,
    columns: Iterable[str] = (),
) -> Pairs:
    """From random logits of that `spread`. The reference's are `drift` away from them.

    Runs store what their terms give on these, so the numbers must never change.
    """
    draw, place = np.random.RandomState(seed), np.arange(_TOKENS)[None]

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    def responses() -> Responses:
        ids = draw.randint(_VOCAB, size=(_PAIRS, _TOKENS))
        own = ids[..., None] == np.arange(_VOCAB)[None, None]
        logits = spread * (draw.randn(*own.shape) + 1.5 * own)
        logps, reference = map(log_softmax, (logits, logits + drift * draw.randn(*own.shape)))
        mask: Any = place < draw.randint(3, _TOKENS, (_PAIRS, 1))

        def padded(values: np.ndarray, dtype: type = np.float32) -> Any:
            return np.where(mask, values, values[:, :1]).astype(dtype)

        return Responses(
            token_logp=padded(logps.sum(axis=-1, where=own)),
            rival_logp=padded(np.where(own, -np.inf, logps).max(axis=-1)),
            sum_squared_probs=padded(np.exp(2 * logps).sum(axis=-1)),
            mean_logp=padded(logps.mean(axis=-1)),
            ref_token_logp=padded(reference.sum(axis=-1, where=own)),
            ref_rival_logp=padded(np.where(own, -np.inf, reference).max(axis=-1)),
            entropy=padded(-(np.exp(logps) * logps).sum(axis=-1)),
            ref_entropy=padded(-(np.exp(reference) * reference).sum(axis=-1)),
            kl=padded((np.exp(logps) * (logps - reference)).sum(axis=-1)),
            imbalance=padded(2 + np.exp(logps[..., 0])),
            token_ids=padded(ids, np.int32),
            mask=mask,
            counted=mask,
            mean_count=np.full(_PAIRS, _TOKENS / 2, np.float32),  # type: ignore[arg-type]
        )

    of_options: tuple[Any, Any] = (None, None)
    if inputs.options is not None:
        mask = np.ones((_PAIRS, inputs.options.shape[1]), bool)
        of_options = (mask / mask.shape[1]).astype(np.float32), mask
    own = {name: np.repeat(each[:1], _PAIRS, axis=0) for name, each in inputs.per_pair.items()}
    draws = {name: np.random.RandomState([seed, zlib.crc32(name.encode())]) for name in columns}
    numbers: Any = {k: v.uniform(0.1, 0.9, _PAIRS).astype(np.float32) for k, v in draws.items()}
    return Pairs(responses(), responses(), *of_options, inputs.extra | own, numbers)
