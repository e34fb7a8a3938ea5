"""From a packed batch's statistics to the `Pairs` that terms see."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from catto_jax.data.packing import Batch, Example, Shape, common_prefix
from catto_jax.models.decoder import Decoder
from catto_jax.models.experts import Routing
from catto_jax.models.precision import product, soft_cap
from catto_jax.models.sharding import constrain
from catto_jax.models.statistics import TokenStats
from catto_jax.training.pairs import Pairs, Responses

# What is kept of the reference's `TokenStats`, and the fields of `Responses` that they fill.
OF_REFERENCE = {
    "target_logp": "ref_token_logp",
    "rival_logp": "ref_rival_logp",
    "entropy": "ref_entropy",
}
Table = Float[Any, "stats pairs targets"]  # Those, of each chosen token and then each rejected one.


class StageInputs(NamedTuple):
    """What a stage hands to its terms in one update."""

    options: Int[Any, "pairs options"] | None = None  # Tokens for `Pairs.option_probs`, then -1.
    extra: dict[str, Any] = {}  # `Pairs.extra`.
    # More of it, with a row for each pair. "place" is the chosen token that `options` stand for.
    per_pair: dict[str, Any] = {}


NO_INPUTS = StageInputs()


class PairTable(NamedTuple):
    """What is known of an update's pairs before the policy runs."""

    sides: int  # Responses that are packed for each pair: 2, or the chosen one alone.
    reference: Table
    counted: Int[Any, "pairs 2 2"]  # For each response, the span of `Responses.counted`.
    mean_counts: Float[Any, " 2"]  # `Responses.mean_count`, of the chosen and the rejected.
    answers: Int[Any, "pairs 2"]  # The span of the chosen response in which the two differ.
    inputs: StageInputs
    columns: dict[str, Float[Any, " pairs"]]
    rows_per_pair: float = 1.0  # Its rows over the update's pairs, where those are not as many.


def packed_sides(pairs: Sequence[Example], with_rejected: bool) -> list[Example]:
    """The pairs as they are packed. A rejected response that no term reads takes no slots."""
    if with_rejected:
        return list(pairs)
    return [
        dataclasses.replace(pair, responses=pair.responses[:1], target_masks=pair.target_masks[:1])
        for pair in pairs
    ]


def as_table(values: Sequence[Float[np.ndarray, "stats tokens"] | None], width: int) -> Table:
    """Each pair's values, if it has any, and then zeros."""
    table = np.zeros((len(OF_REFERENCE), len(values), width), np.float32)
    for i, own in enumerate(values):
        if own is not None:
            table[:, i, : own.shape[1]] = own
    return table


def tabulate(
    pairs: Sequence[Example],
    shape: Shape,
    *,
    with_rejected: bool,
    answer_tokens_only: bool,
    means: Float[np.ndarray, " 2"] | None = None,
    reference: Table | None = None,
    inputs: StageInputs = NO_INPUTS,
) -> PairTable:
    """`means` are the `mean_counts` of the whole update or set, if these pairs are part of it."""
    table = as_table([None] * len(pairs), shape.targets) if reference is None else reference
    answers = _token_spans(pairs, answers_only=True)
    counted = answers if answer_tokens_only else _token_spans(pairs, answers_only=False)
    means = mean_counts(pairs, answer_tokens_only) if means is None else means
    numbers = [dict(pair.numbers) for pair in pairs]
    columns = {name: np.array([own[name] for own in numbers], np.float32) for name in numbers[0]}
    return PairTable(1 + with_rejected, table, counted, means, answers[:, 0], inputs, columns)


def mean_counts(pairs: Sequence[Example], answer_tokens_only: bool) -> Float[np.ndarray, " 2"]:
    """How many tokens count in a chosen response, and in a rejected one, on average."""
    return np.diff(_token_spans(pairs, answer_tokens_only)).mean(axis=(0, 2), dtype=np.float32)


def _token_spans(pairs: Sequence[Example], answers_only: bool) -> Int[np.ndarray, "pairs 2 2"]:
    """A pair with one response has its span twice."""

    def of_pair(pair: Example) -> list[tuple[int, int]]:
        if answers_only and len(pair.responses) == 2:
            return _differing(pair)
        return [(0, pair.target_counts[0]), (0, pair.target_counts[-1])]

    return np.array([of_pair(pair) for pair in pairs], np.int32)


def _differing(pair: Example) -> list[tuple[int, int]]:
    """Each response without the start and the end that the two share, but at least one token."""
    a, b = pair.responses
    if pair.target_masks:
        a, b = a[pair.target_masks[0]], b[pair.target_masks[1]]
    spare = min(len(a), len(b)) - 1
    start = min(common_prefix(a, b), spare)
    end = min(common_prefix(a[::-1], b[::-1]), spare - start)
    return [(start, len(a) - end), (start, len(b) - end)]


def observe(
    decoder: Decoder, batch: Batch, table: PairTable
) -> tuple[Pairs, Bool[Array, " pairs"], Routing | None]:
    """Runs the model on the batch. Returns what `unpack` does, with any options' probabilities."""
    (hidden, routing), mesh = decoder.target_states(batch), decoder.spec.mesh
    stats = decoder.stats(hidden, routing, batch)
    stats = jax.tree.map(lambda x: constrain(x, mesh, None, None), stats)
    if (options := table.inputs.options) is None:
        return *unpack(stats, batch, table), routing
    # The targets of a response follow one another, so the first has another owner before it.
    firsts = jnp.diff(batch.owners, axis=1, prepend=-1) != 0
    target, pair = jnp.arange(firsts.shape[1])[None], batch.owners // table.sides
    place = target - jax.lax.cummax(jnp.where(firsts, target, 0), axis=1)
    wanted = jnp.asarray(table.inputs.per_pair.get("place", np.zeros(len(options), np.int32)))
    pair = jnp.where((place == wanted[pair]) & (batch.owners % table.sides == 0), pair, -1)
    states = product("rtp,rte->pe", jax.nn.one_hot(pair, len(options)), hidden, "float32")
    logits = product("pe,poe->po", states, decoder.output_matrix()[options], decoder.spec.dtype)
    logits = soft_cap(logits, decoder.spec.architecture.logit_cap)
    return *unpack(stats, batch, table, jax.nn.softmax(logits, where=options >= 0)), routing


def unpack(
    stats: TokenStats,
    batch: Batch,
    table: PairTable,
    option_probs: Float[Array, "pairs options"] | None = None,
) -> tuple[Pairs, Bool[Array, " pairs"]]:
    """A row for each of the update's pairs, and which of them this batch holds.

    The row of a pair that is in another batch repeats one that is here. Its value is not used, and
    being that of a real pair it cannot put a NaN into the gradient.
    """
    _, count, width = table.reference.shape
    starts, lengths = spans(batch.owners.ravel(), count)
    present = lengths[table.sides * jnp.arange(count)] > 0
    pair = jnp.where(present, jnp.arange(count), present.argmax())
    chosen, place = table.sides * pair, jnp.arange(width)[None]

    def responses(side: int) -> Responses:
        owner = chosen + side * (table.sides - 1)
        mask = place < lengths[owner][:, None]
        reference_starts = pair * width + jnp.where(owner == chosen, 0, lengths[chosen])
        first, last = jnp.unstack(jnp.asarray(table.counted)[pair, side][..., None], axis=1)
        own = TokenStats(*(_windows(values, starts[owner], mask) for values in stats))
        return Responses(
            token_logp=own.target_logp,
            rival_logp=own.rival_logp,
            sum_squared_probs=own.sum_squared_probs,
            mean_logp=own.mean_logp,
            entropy=own.entropy,
            kl=own.kl,
            imbalance=own.imbalance,
            **{
                name: _windows(table.reference[i], reference_starts, mask)
                for i, name in enumerate(OF_REFERENCE.values())
            },
            token_ids=_windows(batch.targets, starts[owner], mask),
            mask=mask,
            counted=mask & (first <= place) & (place < last),
            mean_count=jnp.full(count, table.mean_counts[side]),
        )

    of_options: tuple[Any, Any] = (None, None)
    if option_probs is not None:
        of_options = option_probs[pair], jnp.asarray(table.inputs.options)[pair] >= 0
    own, columns = jax.tree.map(
        lambda each: jnp.asarray(each)[pair], (table.inputs.per_pair, table.columns)
    )
    extra = table.inputs.extra | own
    return Pairs(responses(0), responses(1), *of_options, extra, columns), present


def spans(owners: Int[Array, " targets"], pairs: int) -> tuple[Array, Array]:
    """Where each response's targets start, and how many it has."""
    starts = jax.ops.segment_min(jnp.arange(len(owners)), owners, 2 * pairs)
    return starts, jax.ops.segment_sum(jnp.ones_like(owners), owners, 2 * pairs)


def _windows(
    values: Array, starts: Int[Array, " pairs"], mask: Bool[Array, "pairs tokens"]
) -> Float[Array, "pairs tokens"]:
    """Whole slices, which accelerators move far faster than single elements."""
    width = mask.shape[1]
    flat = jnp.pad(values.ravel(), (0, width))
    rows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(flat, start, width))(starts)
    return jnp.where(mask, rows, jax.lax.stop_gradient(rows[:, :1]))
