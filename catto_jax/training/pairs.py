"""What a term sees: pairs of responses, each a row of per-token values."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

PerPair = Float[Array, " pairs"]
PerToken = Float[Array, "pairs tokens"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Responses:
    """The chosen, or the rejected, response of each pair.

    Per-token arrays are padded after a response's end, with copies of its first token's values.
    So a formula that is finite on the real tokens is finite everywhere. `sum` and `mean` leave the
    padding out.
    """

    token_logp: PerToken
    rival_logp: PerToken  # Of the likeliest token other than the response's own.
    sum_squared_probs: PerToken  # Over the vocabulary.
    mean_logp: PerToken  # Over the vocabulary.
    entropy: PerToken  # In nats.
    kl: PerToken  # KL(model ‖ reference), over the vocabulary.
    imbalance: PerToken  # The router's balance loss, over the prompt and the response so far.
    ref_token_logp: PerToken  # Each `ref_` value is the reference model's.
    ref_rival_logp: PerToken
    ref_entropy: PerToken
    token_ids: Int[Array, "pairs tokens"]
    mask: Bool[Array, "pairs tokens"]  # False for padding.
    counted: Bool[Array, "pairs tokens"]  # `mask`, less what `answer_tokens_only` skips.
    mean_count: PerPair  # Of `counted` tokens, over all the update's pairs. The same for each.

    @property
    def logp(self) -> PerPair:
        """The log-probability of the whole response."""
        return jnp.where(self.mask, self.token_logp, 0).sum(axis=1)

    @property
    def ref_logp(self) -> PerPair:
        """`logp` under the reference model."""
        return jnp.where(self.mask, self.ref_token_logp, 0).sum(axis=1)

    @property
    def length(self) -> PerPair:
        """The number of tokens, with the one that ends the turn."""
        return self.mask.sum(axis=1, dtype=jnp.float32)

    @property
    def confidence(self) -> PerToken:
        """The top probability over the vocabulary."""
        return jnp.maximum(jnp.exp(self.token_logp), jnp.exp(self.rival_logp))

    @property
    def correct(self) -> PerToken:
        """1 where the response's token is the top one, and otherwise 0. It has no gradient."""
        return (self.token_logp > self.rival_logp).astype(jnp.float32)

    @property
    def ref_confidence(self) -> PerToken:
        """`confidence` under the reference model."""
        return jnp.exp(jnp.maximum(self.ref_token_logp, self.ref_rival_logp))

    @property
    def ref_correct(self) -> PerToken:
        """`correct` under the reference model."""
        return (self.ref_token_logp > self.ref_rival_logp).astype(jnp.float32)

    def sum(self, values: ArrayLike) -> PerPair:
        """From a value for each token to each response's sum."""
        if jnp.shape(values) not in ((), self.mask.shape):
            raise ValueError(
                "sum() and mean() take a value for each token, such as token_logp, and not "
                f"an array of shape {jnp.shape(values)}"
            )
        return jnp.where(self.counted, values, 0).sum(axis=1)

    def mean(self, values: ArrayLike) -> PerPair:
        """From a value for each token to each response's mean."""
        return self.sum(values) / self.sum(1.0)

    def token_mean(self, values: ArrayLike) -> PerPair:
        """Each response's sum over the mean length, so the loss weighs an update's tokens equally.

        With `mean`, a short response's tokens weigh more, so a likelihood favours short responses.
        """
        return self.sum(values) / self.mean_count


class UnreadColumn(BaseException):
    """Tracing a term finds its columns by this. No `except Exception` in a term may stop it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Some of an update's pairs. Which ones come together depends on their packing."""

    chosen: Responses
    rejected: Responses
    # The rest is what a stage of training hands to its own terms.
    option_probs: Float[Array, "pairs options"] | None = None  # At one chosen token.
    option_mask: Bool[Array, "pairs options"] | None = None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: dict[str, PerPair] = dataclasses.field(default_factory=dict)

    def column(self, name: str) -> PerPair:
        """A numeric field of each pair's row. `outer.inner` names one inside another."""
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"column() takes the name of a field, and not {name!r:.40}")
        if name not in self.columns:
            raise UnreadColumn(name)
        return self.columns[name]
