"""The formulas, over a last axis of tokens or samples. `where` is false on padding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Score = Float[Array, "*answers"]
Tokens = Float[Array, "*answers tokens"]
Samples = Float[Array, "*answers samples"]
Classes = Int[Array, "*answers samples"]  # Samples that mean the same have one number.
Where = Bool[Array, "*answers _"] | None


def sequence(logps: Tokens, *, where: Where = None) -> Score:
    """The log-probability of the whole answer."""
    return jnp.sum(logps, axis=-1, where=where)


def mean_token(logps: Tokens, *, where: Where = None) -> Score:
    """The mean of its tokens' log-probabilities."""
    return jnp.mean(logps, axis=-1, where=where)


def similarity(similarities: Samples, *, where: Where = None) -> Score:
    """Its mean similarity to the samples. Of ones and zeros for equality, self-consistency."""
    return jnp.mean(jnp.asarray(similarities, float), axis=-1, where=where)


def cocoa(*, logp: Score, similarities: Samples, where: Where = None) -> Score:
    """Minus CoCoA's uncertainty (Vashurin and others, 2025)."""
    return logp * (1 - similarity(similarities, where=where))


def semantic_entropy(*, classes: Classes, logps: Samples, where: Where = None) -> Score:
    """In nats (Kuhn and others, 2023). A sample that repeats counts again in its class."""
    alike = classes[..., :, None] == classes[..., None, :]
    alike &= True if where is None else where[..., None, :]
    of_class = jax.nn.logsumexp(jnp.where(alike, logps[..., None, :], -jnp.inf), axis=-1)
    return -jnp.mean(of_class, axis=-1, where=where)


def discrete_entropy(classes: Classes, *, where: Where = None) -> Score:
    """The entropy of the classes' shares of the samples, which needs no probabilities."""
    count = jnp.sum(jnp.ones(classes.shape), axis=-1, where=where, keepdims=True)
    logps = jnp.broadcast_to(-jnp.log(count), classes.shape)
    return jnp.maximum(semantic_entropy(classes=classes, logps=logps, where=where), 0)


def p_true(*, no: Score, yes: Score) -> Score:
    """Yes's share of the two, from their log-probabilities."""
    return jax.nn.sigmoid(yes - no)
