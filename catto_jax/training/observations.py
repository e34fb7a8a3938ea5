"""All that a term of the objective may look at, gathered from one batch of an update's pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from catto_jax.data.packing import Batch, Example, Shape, common_prefix
from catto_jax.inference.forward import response_sums
from catto_jax.models.decoder import Decoder
from catto_jax.models.head import TokenStats
from catto_jax.models.precision import product, soft_cap
from catto_jax.training.reference import Value

PerToken = Float[Array, "rows targets"]
PerResponse = Float[Array, "pairs 2"]


class Pairs(NamedTuple):
    """What is known of an update's pairs beforehand. The arrays are NumPy's."""

    reference: Float[Any, "pairs 2"]  # Each response's log-probability.
    reference_tokens: Float[Any, "pairs targets"]  # Each chosen token's.
    prompt_lengths: Int[Any, " pairs"]
    answers: Int[Any, "responses 2"]  # The span in which a response differs from its partner.
    options: Int[Any, "pairs options"] | None  # For RCFT: each option's token, then -1.
    bin_accuracies: Float[Any, " bins"] | None  # For RCFT.


def tabulate(
    pairs: Sequence[Example],
    reference: Sequence[Value],
    shape: Shape,
    options: Int[np.ndarray, "pairs options"] | None = None,
    bin_accuracies: Float[np.ndarray, " bins"] | None = None,
) -> Pairs:
    table = np.zeros((len(pairs), 2 + shape.targets), np.float32)
    for row, values in zip(table, reference, strict=True):
        row[: len(values)] = values
    lengths = np.array([len(pair.prompt) for pair in pairs], np.int32)
    answers = np.array([span for pair in pairs for span in _answers(pair)], np.int32)
    return Pairs(table[:, :2], table[:, 2:], lengths, answers, options, bin_accuracies)


def _answers(pair: Example) -> list[tuple[int, int]]:
    """Each response without the start and the end that the two share, but at least one token."""
    a, b = pair.responses
    spare = min(len(a), len(b)) - 1
    start = min(common_prefix(a, b), spare)
    end = min(common_prefix(a[::-1], b[::-1]), spare - start)
    return [(start, len(a) - end), (start, len(b) - end)]


class Observations(NamedTuple):
    pairs: Pairs
    stats: TokenStats
    owners: Int[Array, "rows targets"]  # 2 × the pair, plus 1 if rejected; -1 for padding.
    counted: Bool[Array, "rows targets"]  # The tokens that `means` runs over.
    reference_logp: PerToken  # Of chosen tokens; the policy's own elsewhere.
    option_probs: Float[Array, "pairs options"] | None

    @property
    def chosen(self) -> Bool[Array, "rows targets"]:
        return self.owners % 2 == 0

    def sums(self, values: PerToken) -> PerResponse:
        """Over all of a response's tokens. A pair that is packed in another batch gets 0."""
        return response_sums(values, self.owners, self.pairs.reference.size).reshape(-1, 2)

    def means(self, values: PerToken) -> PerResponse:
        counts = self.sums(self.counted.astype(jnp.float32))
        return self.sums(jnp.where(self.counted, values, 0)) / jnp.maximum(counts, 1)


def observe(decoder: Decoder, batch: Batch, pairs: Pairs, answers_only: bool) -> Observations:
    hidden = decoder.target_states(batch)
    stats, pair = decoder.stats(hidden, batch), batch.owners // 2
    # Each target's place in its response.
    places = jnp.take_along_axis(batch.positions, batch.sources, 1) + 1 - pairs.prompt_lengths[pair]
    start, end = jnp.unstack(pairs.answers[batch.owners], axis=-1)
    counted = jnp.where(answers_only, (start <= places) & (places < end), True)
    chosen = batch.owners % 2 == 0
    reference = jnp.where(chosen, pairs.reference_tokens[pair, places], stats.target_logp)
    probs = None
    if pairs.options is not None:
        firsts = jnp.where(chosen & (places == 0), pair, -1)
        probs = _option_probs(decoder, hidden, firsts, pairs.options)
    return Observations(pairs, stats, batch.owners, counted, reference, probs)


def _option_probs(
    decoder: Decoder,
    hidden: Float[Array, "rows targets embed"],
    firsts: Int[Array, "rows targets"],
    options: Int[Array, "pairs options"],
) -> Float[Array, "pairs options"]:
    """The softmax over a question's options, at the target that `firsts` marks with its pair."""
    spec = decoder.spec
    states = product("rtp,rte->pe", jax.nn.one_hot(firsts, len(options)), hidden, "float32")
    logits = product("pe,poe->po", states, decoder.output_matrix()[options], spec.dtype)
    return jax.nn.softmax(soft_cap(logits, spec.architecture.logit_cap), where=options >= 0)
